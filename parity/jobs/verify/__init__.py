"""Compares a GGUF file, as llama.cpp runs it, with the checkpoint that it was converted from."""
