"""Writes a report as text or as one self-contained HTML page."""
