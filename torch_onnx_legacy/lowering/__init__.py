"""From the source graph to ONNX: the registry of symbolics, and the graph context that they build with."""
