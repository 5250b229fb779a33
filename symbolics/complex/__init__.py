"""Operators on complex tensors, which a file holds as pairs of real numbers."""
