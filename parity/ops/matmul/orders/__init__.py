"""NumPy restatements of the float orders in which llama.cpp's builds sum a matmul."""
