"""Float-to-float rewrites that keep the model's function. `passes` has their order."""
