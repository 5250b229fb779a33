"""Exports many operators or models, and compares each file with eager PyTorch."""
