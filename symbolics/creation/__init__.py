"""Operators that make new tensors, filled or random."""
