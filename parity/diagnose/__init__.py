"""Finds out, by experiment, why a kernel's bits are not llama.cpp's, and the smallest input that shows it."""
