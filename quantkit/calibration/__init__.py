"""Streams samples through a float model and keeps statistics that merge."""
