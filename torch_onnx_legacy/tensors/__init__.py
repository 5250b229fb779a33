"""Tensors outside the graph: element types, weights as recipes, and ONNX operators evaluated on them."""
