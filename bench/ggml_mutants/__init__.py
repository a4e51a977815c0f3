"""Measures `parity compare` and llama.cpp's `test-backend-ops` on mechanical mutants of the pin's CPU backend."""
