"""Runs a trace through a kernel library."""
