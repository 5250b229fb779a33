"""From a model to a source graph, by tracing (`trace/`, with `script/` for TorchScript) or `torch.export` (`fx/`)."""

PROGRAM = "_torch_onnx_legacy_program"
"""The attribute by which the module that runs an exported program leads back to it."""
