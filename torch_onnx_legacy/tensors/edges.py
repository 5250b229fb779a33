"""Tensors as a file's inputs and outputs have them: ONNX has no complex ones, and none that carry their scale."""

import torch

from torch_onnx_legacy.tensors.quantization import Grid


def to_edge(tensor: torch.Tensor) -> torch.Tensor:
    """As a file has it: a quantized tensor as its integers, a complex one in pairs."""
    if tensor.is_quantized:
        return tensor.int_repr()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def from_edge(tensor: torch.Tensor, is_complex: bool, grid: Grid | None) -> torch.Tensor:
    if is_complex:
        return torch.view_as_complex(tensor)
    return tensor if grid is None else grid.apply(tensor)
