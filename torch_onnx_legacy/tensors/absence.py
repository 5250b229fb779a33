"""Tensors that have a dtype and a shape, but not the model's values."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

_MARK = "_absent_at_version"
LOAD_FIRST = "Load that tensor into the model before the export."


def is_absent(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    if value.is_meta or isinstance(value, FakeTensor):
        return True
    return hasattr(value, _MARK) and getattr(value, _MARK) == _version(value)


def mark_absent(tensor: torch.Tensor) -> None:
    """Until the next write to it, a real tensor counts as absent: its true values are in a checkpoint."""
    setattr(tensor, _MARK, _version(tensor))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
