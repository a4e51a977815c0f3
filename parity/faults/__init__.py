"""What can be wrong in a node of any op."""
