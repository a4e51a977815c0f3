"""Cases that are made from an op's axes. They need no dump, and show whether a kernel works at real sizes."""
