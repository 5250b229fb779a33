"""Operators on quantized tensors, quantized layers and fake quantization."""
