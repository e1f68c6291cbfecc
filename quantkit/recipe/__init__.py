"""The settings of a run: presets, recipe files and rules."""
