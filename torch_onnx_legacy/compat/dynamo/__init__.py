"""The interface of `torch.onnx.dynamo_export`, which PyTorch has removed, as thin wrappers over `export`."""
