"""The changes to torch that both the tracer and `torch.export` need while they run a model."""

import functools
import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute, when_imported
from torch_onnx_legacy.capture.libraries.transformer_encoder import avoid_fast_paths

DATA: Any = releases.TensorBase.data
"""PyTorch's own descriptor for `Tensor.data`."""


def patch_modes(undo: ExitStack, is_capturing: Callable[[], bool]) -> None:
    """Where `is_capturing()`, models see that they are being exported, and attention takes its general path."""

    def is_causal(original: Callable[..., bool], mask: Any, is_causal: Any = None, size: Any = None) -> bool:
        """`nn.Transformer` would look at the example's mask and, if that is causal, ignore every other mask."""
        return is_causal is True if is_capturing() else original(mask, is_causal, size)

    announce_export(undo, is_capturing)
    for owner in (torch, torch.Tensor):
        set_attribute(undo, owner, "is_same_size", _is_same_size)
    for module in releases.COPIES_OF_INFER_SIZE:
        patched = functools.wraps(module._infer_size)(lambda *shapes: torch._C._infer_size(*shapes))
        set_attribute(undo, module, "_infer_size", patched)
    avoid_fast_paths(undo, is_capturing)
    replace_body(undo, torch.nn.modules.transformer._detect_is_causal_mask, is_causal)


def announce_export(undo: ExitStack, is_ours: Callable[[], bool]) -> None:
    """Where `is_ours()`, `torch.onnx.is_in_onnx_export()` is true."""
    when_imported(undo, "torch.onnx", lambda x: replace_body(undo, x.is_in_onnx_export, lambda own: is_ours() or own()))


def _is_same_size(input: torch.Tensor, other: torch.Tensor) -> Any:
    """PyTorch's own compares the sizes out of a capture's sight."""
    return functools.reduce(operator.and_, map(operator.eq, input.shape, other.shape), input.dim() == other.dim())


def patch_data(undo: ExitStack, is_recorded: Callable[[Any], Any], assign: Callable[[Any, Any], None]) -> None:
    """Both lose track of `x.data`, so it reads as `x.detach()`, and `x.data = y` calls `assign(x, y)`."""
    data = property(lambda x: x.detach() if is_recorded(x) else DATA.__get__(x), assign)
    set_attribute(undo, torch.Tensor, "data", data)
