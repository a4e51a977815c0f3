"""Records every node of a real llama.cpp run, reads such traces, and finds where two runs part."""
