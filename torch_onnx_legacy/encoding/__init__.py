"""From an ONNX graph to bytes and files, one weight at a time."""
