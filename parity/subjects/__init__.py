"""Whatever computes an op: a function of a C library, a Python callable, or a path through ggml."""
