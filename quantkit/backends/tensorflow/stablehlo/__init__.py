"""Writes, reads and runs StableHLO text."""
