"""State: what one call of a model leaves behind for the next. Start with `capturing.py`."""
