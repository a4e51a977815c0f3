"""Floating-point arithmetic and its errors."""
