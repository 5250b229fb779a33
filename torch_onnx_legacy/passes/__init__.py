"""ONNX to ONNX clean-ups, one a file.

Until `place_fixed_values`, a weight or a constant is a value with no producer whose `const_value` is a `Weight`.
"""
