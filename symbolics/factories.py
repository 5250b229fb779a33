"""Operators that make a tensor from sizes and numbers."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.lowering import dims
from torch_onnx_legacy.lowering.dims import Size
from torch_onnx_legacy.lowering.promotion import result_type
from torch_onnx_legacy.lowering.values import Scalar, python_type
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic


@symbolic("aten::full")
def full(g: GraphContext, shape: list[Size], fill: Scalar, *, dtype: torch.dtype | None = None) -> Value:
    for size in shape:
        dims.assume_at_least(size, 0)
    return g.full(shape, fill, dtype or result_type([fill]))


@symbolic("aten::full_like", "aten::fill")
def full_like(g: GraphContext, x: Value, fill: Any, *, dtype: torch.dtype | None = None) -> Value:
    return g.full(x.shape, fill, dtype or x.dtype)


@symbolic("aten::new_full")
def new_full(g: GraphContext, x: Value, shape: list[Size], fill: Scalar, *, dtype: torch.dtype | None = None) -> Value:
    return full(g, shape, fill, dtype=dtype or x.dtype)


def _register_filled(name: str, fill: float) -> None:
    symbolic(f"aten::{name}")(lambda g, shape, *, dtype=None: full(g, shape, fill, dtype=dtype))
    symbolic(f"aten::{name}_like")(functools.partial(full_like, fill=fill))
    symbolic(f"aten::new_{name}")(functools.partial(new_full, fill=fill))


_register_filled("ones", 1.0)
_register_filled("zeros", 0.0)
_register_filled("empty", 0.0)
symbolic("aten::zero")(functools.partial(full_like, fill=0))


@symbolic("aten::scalar_tensor")
def scalar_tensor(g: GraphContext, number: Scalar, *, dtype: torch.dtype | None = None) -> Value:
    return g.tensor(number, dtype or torch.get_default_dtype())


@symbolic("aten::arange")
def arange(g: GraphContext, *bounds: Any, step: Any = 1, dtype: torch.dtype | None = None) -> Value:
    start, end, step = (0, *bounds, step) if len(bounds) == 1 else (*bounds, step)[:3]
    if all(python_type(bound) is not float for bound in (start, end, step)):
        count = -((start - end) // step)
        dims.assume_at_least(count, 0)
        steps = g.scale(g.arange(count), step)
        return g.cast(steps if start == 0 else steps + start, dtype)
    # PyTorch finds the count and each element in float64, where ONNX's Range adds up rounded steps.
    count = g.call("number::ceil", g.call("number::truediv", g.call("number::sub", end, start), step))
    steps = g.scale(g.cast(g.arange(count), torch.float64), step)
    return g.cast(steps + g.tensor(start, torch.float64), dtype or torch.get_default_dtype())
