"""Runs a model through libllama by several routes that must give the same logits."""
