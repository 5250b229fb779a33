"""From a model to a source graph. Every private name of torch, and every version difference, lives here."""

PROGRAM = "_torch_onnx_legacy_program"
"""The attribute by which the module that runs an exported program leads back to it."""
