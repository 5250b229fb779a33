"""Operators that make a tensor from sizes and numbers."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import Origin, Scalar, python_type
from torch_onnx_legacy.lowering.promotion import result_type
from torch_onnx_legacy.rewrites.algorithms.primitives import equal, maximum, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype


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
symbolic("aten::empty_strided", "aten::empty_permuted")(
    lambda g, shape, order, *, dtype=None: full(g, shape, 0.0, dtype=dtype)
)
symbolic("aten::new_empty_strided")(lambda g, x, shape, strides, *, dtype=None: new_full(g, x, shape, 0, dtype=dtype))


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
    if dtype is not None and not dtype.is_floating_point:
        start, step = (g.call("number::trunc", bound) for bound in (start, step))
    steps = g.scale(g.cast(g.arange(count), torch.float64), step)
    return g.cast(steps + g.tensor(start, torch.float64), dtype or torch.get_default_dtype())


def _evenly_spaced(g: GraphContext, ends: tuple[Any, Any], count: Size, dtype: torch.dtype, wide: torch.dtype) -> Value:
    """PyTorch rounds the ends to `dtype` first, and counts each half from its own end."""
    dims.assume_at_least(count, 0)
    start, end = (g.cast(g.cast(bound, dtype), wide) for bound in ends)
    index, last = g.arange(count), g.tensor(count - 1)
    step = (end - start) / g.cast(maximum(last, 1), wide)
    upward, downward = start + step * g.cast(index, wide), end - step * g.cast(last - index, wide)
    return where(index < dims.maximum(count // 2, 1), upward, downward)


@symbolic("aten::linspace")
def linspace(g: GraphContext, start: Any, end: Any, count: Size, *, dtype: torch.dtype | None = None) -> Value:
    dtype = dtype or torch.get_default_dtype()
    wide = compute_dtype(dtype) if dtype.is_floating_point else torch.float64
    return g.cast(_evenly_spaced(g, (start, end), count, dtype, wide), dtype)


@symbolic("aten::logspace")
def logspace(
    g: GraphContext, start: Any, end: Any, count: Size, base: Scalar = 10.0, *, dtype: torch.dtype | None = None
) -> Value:
    dtype = dtype or torch.get_default_dtype()
    exponents = _evenly_spaced(g, (start, end), count, dtype, torch.float64)
    return g.cast(g.op("Pow", g.tensor(base, torch.float64), exponents), dtype)


def _diagonals(g: GraphContext, rows: Size, columns: Size) -> Value:
    """For each place of a matrix, the number of the diagonal that it is on."""
    for size in (rows, columns):
        dims.assume_at_least(size, 0)
    return g.arange(columns) - g.unsqueeze(g.arange(rows), [1])


@symbolic("aten::eye")
def eye(g: GraphContext, rows: Size, columns: Size | None = None, *, dtype: torch.dtype | None = None) -> Value:
    on_diagonal = equal(_diagonals(g, rows, rows if columns is None else columns), 0)
    return g.cast(on_diagonal, dtype or torch.get_default_dtype())


def _triangle_indices(
    comparison: str, g: GraphContext, rows: Size, columns: Size, offset: Size = 0, *, dtype: torch.dtype | None = None
) -> Value:
    return g.cast(g.op("NonZero", g.op(comparison, _diagonals(g, rows, columns), offset)), dtype)


symbolic("aten::tril_indices")(functools.partial(_triangle_indices, "LessOrEqual"))
symbolic("aten::triu_indices")(functools.partial(_triangle_indices, "GreaterOrEqual"))


@symbolic("aten::one_hot")
def one_hot(g: GraphContext, labels: Value, classes: Size = -1) -> Value:
    if classes == -1:
        classes = g.as_size(g.call("aten::amax", labels, list(range(labels.rank)))) + 1
    dims.assume_at_least(classes, 1)
    if g.has("OneHot") and not g.options.is_restricted and labels.rank and labels.origin > Origin.PARAMETER:
        return g.assume_shape(g.op("OneHot", labels, g.tensor([classes]), g.constant([0, 1])), [*labels.shape, classes])
    return g.cast(equal(g.unsqueeze(labels, [-1]), g.arange(classes)), torch.int64)
