"""Faults as rewrites of a call, and the rewrites that suit any op. They serve C kernels and nodes alike."""
