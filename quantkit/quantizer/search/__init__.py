"""Tries plans in the real runtime, and keeps the one that best trades time for fidelity."""
