"""Writes a plan into a copy of the prepared model."""
