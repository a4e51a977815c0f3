"""Checks quantized kernels against llama.cpp bit for bit."""
