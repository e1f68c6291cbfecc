"""Judges a quantized model in its stock runtime, and tells what was found. It knows no model format."""
