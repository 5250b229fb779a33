"""Keeps a capture from changing the model, its inputs or torch, and lets it run without the weights' values."""
