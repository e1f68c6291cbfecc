"""Writes an emitted graph as StableHLO text."""
