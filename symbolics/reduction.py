"""Reductions along axes."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.lowering.versioned import axis_of
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic


def _accumulated(g: GraphContext, x: Value, dtype: torch.dtype | None) -> Value:
    """PyTorch sums integers and bools in int64."""
    return g.cast(x, dtype or (None if x.is_floating else torch.int64))


@symbolic("aten::sum")
@parse_args("v", "is", "b")
def sum_(
    g: GraphContext, x: Value, axes: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return g.reduce("ReduceSum", _accumulated(g, x, dtype), axes or None, keepdim)


@symbolic("aten::mean")
@parse_args("v", "is", "b")
def mean(
    g: GraphContext, x: Value, axes: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return g.reduce("ReduceMean", g.cast(x, dtype), axes or None, keepdim)


@parse_args("v", "is", "b", "none")
def _extreme(g: GraphContext, x: Value, axes: Any = None, keepdim: bool = False, *, op_type: str) -> Value:
    return g.reduce(op_type, x, axes or None, keepdim)


symbolic("aten::amax", "aten::max.default")(functools.partial(_extreme, op_type="ReduceMax"))
symbolic("aten::amin", "aten::min.default")(functools.partial(_extreme, op_type="ReduceMin"))


@parse_args("v", "i", "b", "none")
def _position(g: GraphContext, x: Value, dim: int | None = None, keepdim: bool = False, *, op_type: str) -> Value:
    if dim is None or not x.rank:
        return g.reshape(g.op(op_type, g.reshape(x, [-1]), axis_i=0, keepdims_i=0), [1] * x.rank * keepdim)
    return g.op(op_type, x, axis_i=axis_of(x.rank, dim), keepdims_i=keepdim)


def _extreme_and_position(
    which: str, g: GraphContext, x: Value, dim: int, keepdim: bool = False
) -> tuple[Value, Value]:
    return g.call(f"aten::a{which}", x, [dim], keepdim), g.call(f"aten::arg{which}", x, dim, keepdim)


for _which in ("max", "min"):
    symbolic(f"aten::arg{_which}")(functools.partial(_position, op_type=f"Arg{_which.capitalize()}"))
    symbolic(f"aten::{_which}.dim")(functools.partial(_extreme_and_position, _which))


@symbolic("aten::any")
@parse_args("v", "is", "b")
def any_(g: GraphContext, x: Value, axes: list[int] | None = None, keepdim: bool = False) -> Value:
    found = g.reduce("ReduceSum", g.cast(g.cast(x, torch.bool), torch.int64), axes, keepdim) > 0
    return g.cast(found, torch.uint8 if x.dtype == torch.uint8 else None)


@symbolic("aten::all")
def all_(g: GraphContext, x: Value, axes: Any = None, keepdim: bool = False) -> Value:
    return g.cast(~any_(g, ~g.cast(x, torch.bool), axes, keepdim), torch.uint8 if x.dtype == torch.uint8 else None)


@symbolic("aten::cumsum", since=11)
@parse_args("v", "i")
def cumsum(g: GraphContext, x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    x = _accumulated(g, x, dtype)
    return g.op("CumSum", x, g.constant(axis_of(x.rank, dim), torch.int32)) if x.rank else x
