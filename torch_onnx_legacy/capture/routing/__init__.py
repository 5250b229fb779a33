"""Mixtures of experts: Python code that skips an expert without tokens, or reads how many tokens each has."""
