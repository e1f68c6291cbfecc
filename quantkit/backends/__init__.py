"""One package for each model format: load, prepare, lift, aggregate, emit and run."""
