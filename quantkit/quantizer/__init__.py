"""Decides every number and every mode. It imports no framework."""
