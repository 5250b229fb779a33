"""Computations of many ONNX nodes, which both a rule and a symbolic need. They call no ATen operator."""
