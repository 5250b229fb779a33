"""Rules for the `Reduce*` operators, `ArgMax` and `ArgMin`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value, known_ints
from torch_onnx_legacy.rewrites.operands import fixed_ints, inputs_of, ints
from torch_onnx_legacy.rewrites.table import When, rule


@rule(
    " ".join(f"Reduce{x}" for x in "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split()), When.OTHER_VERSION
)
def _of_any_version(g: Builder, x: Value, axes: Any = None, *, node: NodeSpec, **flags: int) -> Value | None:
    is_empty = isinstance(axes, Value) and axes.has_rank and axes.numel == 0
    chosen = [] if is_empty else g.require_constant(fixed_ints(axes) or ())
    if not chosen and flags.get("noop_with_empty_axes"):
        return g.reduce(node.op_type, x, [])
    if not x.has_rank and (g.opset >= 11 or min(chosen, default=0) >= 0):
        return g.versioned(node.op_type, x, {"axes_i": chosen or None}, keepdims_i=flags["keepdims"])
    if x.dtype == torch.bool:  # Of no elements, the maximum is false and the minimum true.
        flip = (lambda x: ~x) if node.op_type == "ReduceMin" else (lambda x: x)
        return flip(g.reduce("ReduceSum", g.cast(flip(x), torch.int64), chosen or None, bool(flags["keepdims"])) > 0)
    return g.reduce(node.op_type, x, chosen or None, bool(flags["keepdims"]))


@rule("ArgMax ArgMin", When.OTHER_VERSION)
def _position_of_any_version(
    g: Builder, x: Value, axis: int, keepdims: int, select_last_index: int = 0, *, node: NodeSpec
) -> Value | None:
    if not select_last_index or g.opset >= 12:
        return None
    first = g.op(node.op_type, g.slice(x, axis, step=-1), axis_i=axis % x.rank, keepdims_i=keepdims)
    return g.tensor(x.shape[axis] - 1) - first


def _reduction(op_type: str, when: When = When.LACKING, *, rounds: bool = False) -> Callable[[Any], Any]:
    """Registers a function that takes a list of axes, and keeps them in its result."""

    def register(function: Any) -> Any:
        @rule(op_type, when, rounds=rounds)
        def reduce(g: Builder, x: Value, axes: Any = None, keepdims: int = 1, **flags: int) -> Value | None:
            chosen = known_ints(axes) if isinstance(axes, Value) else axes or ()
            if chosen is None or not x.has_rank or not dims.is_static(chosen) or any(flags.values()):
                return None
            result = function(g, x, axes := sorted(axis % x.rank for axis in chosen or range(x.rank)))
            return result if keepdims or result is None else g.squeeze(result, axes)

        return function

    return register


def _sum(g: Builder, x: Value, axes: list[int]) -> Value:
    return g.reduce("ReduceSum", x, axes, keepdim=True)


@_reduction("ReduceMean", rounds=True)
def _mean_by_sum(g: Builder, x: Value, axes: list[int]) -> Value | None:
    return _sum(g, x, axes) / dims.product(x.shape[axis] for axis in axes) if x.is_floating else None


@_reduction("ReduceMean")
def _mean_by_pool(g: Builder, x: Value, axes: list[int]) -> Value | None:
    return g.op("GlobalAveragePool", x) if axes == list(range(2, x.rank)) else None


@_reduction("ReduceSum", rounds=True)
def _sum_by_product(g: Builder, x: Value, axes: list[int]) -> Value:
    for axis in axes:
        x = g.swap_axes(g.op("MatMul", g.swap_axes(x, axis, -1), g.full([x.shape[axis], 1], 1, x.dtype)), axis, -1)
    return x


def _by_opposite(opposite: str, g: Builder, x: Value, axes: list[int]) -> Value | None:
    return -g.reduce(opposite, -x, axes, keepdim=True) if x.is_floating else None


_reduction("ReduceMin")(functools.partial(_by_opposite, "ReduceMax"))
_reduction("ReduceMax")(functools.partial(_by_opposite, "ReduceMin"))
_reduction("ReduceL1", rounds=True)(lambda g, x, axes: _sum(g, g.op("Abs", x), axes))
_reduction("ReduceL2", rounds=True)(lambda g, x, axes: g.op("Sqrt", _sum(g, x * x, axes)))
_reduction("ReduceSumSquare", rounds=True)(lambda g, x, axes: _sum(g, x * x, axes))


@_reduction("ReduceSum", When.ALWAYS)
def _sum_of_integers(g: Builder, x: Value, axes: list[int]) -> Value | None:
    """ONNX Runtime adds integers up in float64, and saturates. Its MatMul is exact, and wraps around."""
    source = inputs_of(x, "Cast")
    is_small = x.dtype == torch.int64 and source is not None and source[0].dtype.itemsize <= 2
    return None if x.is_floating or is_small else _sum_by_product(g, x, axes)


def _may_be_emptied(size: dims.Size) -> bool:
    if isinstance(size, int):
        return size == 0
    return any(
        not symbol.axes if symbol.kind == "leaf" else any(map(_may_be_emptied, symbol.operands))
        for symbol in dims.symbols_of(size)
    )


@rule("ReduceSum", fault="empty-sum")
def _sum_of_nothing(g: Builder, x: Value, *operands: Value, **attributes: Any) -> Value | None:
    """Only where the data decides the size, as after a mask. Padding every dynamic axis would cost too much."""
    axes = ints(g, operands[0] if operands else attributes.get("axes")) or range(x.rank)
    risky = [axis % x.rank for axis in axes if _may_be_emptied(x.shape[axis])]
    for axis in risky:
        x = g.concat([x, g.full([1 if other == axis else n for other, n in enumerate(x.shape)], 0, x.dtype)], axis)
    return g.plain("ReduceSum", x, *operands, **attributes) if risky else None


@rule("ArgMin")
def _arg_min(g: Builder, x: Value, **attributes: Any) -> Value | None:
    if not x.dtype.is_signed:
        return None
    return g.node("ArgMax", [-x if x.is_floating else -1 - x], attributes, 1)[0]  # The least integer has no negative.


@rule("ArgMax")
def _arg_max_of_int64(g: Builder, x: Value, **attributes: Any) -> Value | None:
    if x.dtype != torch.int64:
        return None
    peak = g.reduce("ReduceMax", x, [attributes.get("axis", 0)], True)
    return g.node("ArgMax", [g.cast(g.op("Equal", x, peak), torch.float32)], attributes, 1)[0]
