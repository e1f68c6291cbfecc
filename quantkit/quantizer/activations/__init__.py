"""Chooses the scales and zero points of activations."""
