"""Tensors that have a dtype and a shape, but not the model's values."""

from typing import Any

import torch

from torch_onnx_legacy import releases

_MARK = "_absent_at_version"
LOAD_FIRST = "Load that tensor into the model before the export."


def is_absent(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    if value.is_meta or isinstance(value, releases.FakeTensor):
        return True
    return hasattr(value, _MARK) and getattr(value, _MARK) == releases.write_count(value)


def mark_absent(tensor: torch.Tensor) -> None:
    """Until the next write to it, a real tensor counts as absent: its true values are in a checkpoint."""
    setattr(tensor, _MARK, releases.write_count(tensor))


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
