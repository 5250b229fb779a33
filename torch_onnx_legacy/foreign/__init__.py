"""Runs symbolics and ONNX functions that were written for `torch.onnx` ("foreign" ones) on our builder."""
