"""Judges each tensor of a run by that run's own earlier tensors."""
