"""What computes nodes."""
