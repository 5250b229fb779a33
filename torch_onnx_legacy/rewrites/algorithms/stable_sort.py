"""Stable sorting, and the runs of equal elements that it brings together."""

import math

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.accumulation import running_sum, total
from torch_onnx_legacy.rewrites.algorithms.coordinates import gather_elements, true_positions


def first_in_order(g: Builder, x: Value, axis: int, count: Size, descending: bool = False) -> tuple[Value, Value]:
    """The first `count` values and indices of a stable sort, in which NaN is the largest value."""
    if count == 0:
        return g.narrow(x, axis, 0, 0), g.full([0 if i == axis else n for i, n in enumerate(x.shape)], 0, torch.int64)
    if g.opset >= 11 or (x.is_floating and descending):
        return g.top_k(x, count, axis, descending)
    *minor, major = _float_keys(g, x)
    if minor:
        order = g.top_k(minor[0], x.shape[axis], axis, descending)[1]
        order = gather_elements(
            g, order, axis, g.top_k(gather_elements(g, major, axis, order), count, axis, descending)[1]
        )
    else:
        order = g.top_k(major, count, axis, descending)[1]
    return gather_elements(g, x, axis, order), order


def _float_keys(g: Builder, x: Value) -> list[Value]:
    """Floating keys without NaN that sort as `x` does, the least significant first."""
    if x.is_floating and not g.may_be_nan(x):
        return [x]
    if x.dtype == torch.float64:
        is_nan = g.op("IsNaN", x)
        return [g.cast(is_nan, torch.float32), g.op("Where", is_nan, math.inf, x)]
    if x.is_floating:
        return [g.op("Where", g.op("IsNaN", x), math.inf, g.op("Min", g.cast(x, torch.float64), 1e300))]
    if x.dtype.itemsize < 8:
        return [g.cast(x, torch.float64)]
    high = x / 2**32
    return [g.cast(x - high * 2**32, torch.float64), g.cast(high, torch.float64)]


def sort_indices(g: Builder, indices: Value) -> tuple[Value, Value]:
    """A stable sort of a vector of indices, which float64 holds exactly."""
    if indices.const is not None:
        fixed = indices.const.sort(stable=True)
        return g.constant(fixed.values), g.constant(fixed.indices)
    keys = g.cast(indices, torch.int64 if g.opset >= 11 else torch.float64)
    ordered, order = g.top_k(keys, indices.numel, 0, largest=False)
    return g.cast(ordered, torch.int64), order


def starts_run(g: Builder, x: Value, axis: int = 0, whole_rows: bool = False) -> Value:
    """Whether each element, or each row of a matrix, differs from the one before it. The first always does."""
    same = g.op("Equal", g.slice(x, axis, 1, None), g.slice(x, axis, None, -1))
    differs = total(g, ~same, [1]) > 0 if whole_rows else ~same
    shape = x.shape[:1] if whole_rows else x.shape
    first = g.full([dims.minimum(n, 1) if i == axis else n for i, n in enumerate(shape)], True, torch.bool)
    return g.assume_shape(g.concat([first, differs], axis), shape)


def run_bounds(g: Builder, is_start: Value) -> tuple[Value, Value]:
    """For each run in a vector, the position of its first element and the one after its last."""
    starts = true_positions(g, is_start)
    ends = g.slice(g.concat([starts, g.tensor([is_start.numel])], 0), 0, 1, None)
    return starts, g.assume_shape(ends, starts.shape)


def owners(g: Builder, lengths: Value, count: Size | None = None) -> Value:
    """For runs of these lengths, laid end to end, the number of the run to which each element belongs."""
    lengths = g.cast(lengths, torch.int64)
    if count is None:
        count = g.as_size(total(g, lengths))
    dims.assume_at_least(count, 0)
    filled = true_positions(g, lengths > 0)
    starts = g.op("Gather", running_sum(g, lengths, 0) - lengths, filled)
    jumps = filled - g.slice(g.concat([g.constant([0]), filled], 0), 0, None, -1)
    return running_sum(g, g.op("ScatterElements", g.full([count], 0, torch.int64), starts, jumps), 0)
