"""Runs the float and the quantized model, and measures their errors and times."""
