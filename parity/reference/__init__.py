"""Where expected bits come from: a live llama.cpp, its dumps, or a proved order."""
