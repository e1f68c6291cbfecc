"""Shows the prepared model to the engine as units."""
