"""Window functions, for lengths that are known only at run time. PyTorch itself computes the fixed ones."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, cos, equal, sqrt, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype


def _register(name: str, profile: Callable[..., Value]) -> None:
    """`profile` takes positions from -1 to 1."""

    @symbolic(f"aten::{name}_window")
    def window(
        g: GraphContext, length: Size, periodic: bool = True, *options: Any, dtype: torch.dtype | None = None
    ) -> Value:
        dtype = dtype or torch.get_default_dtype()
        dims.assume_at_least(length, 0)
        span = length if g.require_constant(periodic) else length - 1
        position = g.cast(g.arange(length) * 2 - span, compute_dtype(dtype)) / span
        return g.cast(where(equal(g.tensor(length), 1), 1, profile(g, position, *options)), dtype)


def _kaiser(g: GraphContext, position: Value, beta: Any = 12.0) -> Value:
    peak = g.tensor(beta, position.dtype)
    return g.call("aten::i0", sqrt((1 - position) * (1 + position)) * peak) / g.call("aten::i0", peak)


_register("hann", lambda g, x: cos(x * math.pi) * 0.5 + 0.5)
_register("hamming", lambda g, x, alpha=0.54, beta=0.46: cos(x * math.pi) * beta + alpha)
_register("blackman", lambda g, x: cos(x * math.pi) * 0.5 + cos(x * math.tau) * 0.08 + 0.42)
_register("bartlett", lambda g, x: 1 - absolute(x))
_register("kaiser", _kaiser)
