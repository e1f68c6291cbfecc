"""Turns weights into integers: their scales, GPTQ, bias correction and the kernels' layouts."""
