"""Other ways to write an ONNX node, in ONNX's own operators: one table (`table.py`), filled by `rules/`."""
