"""Fits each layer again, in running order, from the inputs that the quantized network really gives it."""
