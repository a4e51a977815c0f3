"""What the ops on GGUF blocks share, chiefly the experiments that show how a kernel reads a block."""
