"""Runs the model untraced, and its source graph in PyTorch, to check that the two give the same results."""
