"""Gives each unit its mode, and estimates what the modes cost in time."""
