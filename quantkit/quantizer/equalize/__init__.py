"""Evens out channels before they are rounded: cross-layer equalization, SmoothQuant and outlier channel splitting."""
