"""Runs a model in its stock runtime: for calibration, for answers and for inspection."""
