"""Readers for the files that users hold."""
