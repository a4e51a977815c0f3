"""Times kernels beside llama.cpp."""
