"""Lets a model run so that afterwards it, its inputs and torch are as they were, and without its weights."""
