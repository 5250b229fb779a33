"""Holds an exported file against eager PyTorch, and reports what an export found."""
