"""Explains the measurements: where the error comes from, and what would help."""
