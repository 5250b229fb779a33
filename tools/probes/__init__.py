"""Finds what old runtimes can run, by running files in them."""
