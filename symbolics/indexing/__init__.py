"""Reading and writing elements by indices and masks."""
