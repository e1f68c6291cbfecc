"""Post-training quantization in one call."""
