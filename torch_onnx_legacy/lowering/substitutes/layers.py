"""Products, normalizations, pools and reductions."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering.substitutes.table import instead_of, ints

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext


@instead_of("Gemm", rounds=True)
def _gemm(
    g: "GraphContext", a: Value, b: Value, c: Any = None, alpha: float = 1, beta: float = 1, **flips: int
) -> Value:
    a, b = (g.swap_axes(x, 0, 1) if flips.get(flip) else x for x, flip in ((a, "transA"), (b, "transB")))
    product = g.scale(g.op("MatMul", a, b), alpha)
    return product if c is None else product + g.scale(c, beta)


@instead_of("MatMul")
def _matmul(g: "GraphContext", a: Value, b: Value) -> Value | None:
    if b.rank != 2 or not a.is_floating:
        return None
    rows = g.reshape(a, [dims.product(a.shape[:-1]), a.shape[-1]])
    product = g.op("Gemm", rows, g.swap_axes(b, 0, 1), g.full([b.shape[1]], 0, a.dtype), transB_i=1)
    return g.reshape(product, [*a.shape[:-1], b.shape[1]])


def _standardized(g: "GraphContext", x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centred = x - g.reduce("ReduceMean", x, axes, keepdim=True)
    return centred / g.op("Sqrt", g.reduce("ReduceMean", centred * centred, axes, keepdim=True) + epsilon)


@instead_of("LayerNormalization", rounds=True)
def _layer_norm(
    g: "GraphContext", x: Value, gain: Value, bias: Any = None, axis: int = -1, epsilon: float = 1e-5
) -> Value:
    scaled = _standardized(g, x, range(axis % x.rank, x.rank), epsilon) * gain
    return scaled if bias is None else scaled + bias


@instead_of("InstanceNormalization", rounds=True)
def _instance_norm(g: "GraphContext", x: Value, gain: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    return _standardized(g, x, range(2, x.rank), epsilon) * g.along(gain, 1, x.rank) + g.along(bias, 1, x.rank)


@instead_of("BatchNormalization", rounds=True)
def _batch_norm(g: "GraphContext", x: Value, *vectors: Value, epsilon: float = 1e-5) -> Value:
    gain, bias, mean, variance = vectors
    gain, layer = gain / g.op("Sqrt", variance + epsilon), x.producer
    if layer and layer.op_type == "Conv" and g.folds([*layer.inputs[1:], *vectors]):
        image, weight, *own_bias = layer.inputs
        shift = bias + gain * (own_bias[0] - mean if own_bias and own_bias[0] is not None else -mean)
        return g.node("Conv", [image, weight * g.along(gain, 0, x.rank), shift], layer.attributes, 1)[0]
    return (x - g.along(mean, 1, x.rank)) * g.along(gain, 1, x.rank) + g.along(bias, 1, x.rank)


def _whole_window(op_type: str, g: "GraphContext", x: Value) -> Value:
    return g.op(op_type, x, kernel_shape_i=g.require_constant(x.shape[2:]))


for _pool, _reduction in (("AveragePool", "ReduceMean"), ("MaxPool", "ReduceMax")):
    instead_of(f"Global{_pool}")(lambda g, x, reduction=_reduction: g.reduce(reduction, x, range(2, x.rank), True))
    instead_of(f"Global{_pool}")(functools.partial(_whole_window, _pool))


def _instead_of_reduction(op_type: str, *, rounds: bool = False) -> Any:
    """The function gets a list of axes, and keeps them."""

    def register(function: Any) -> None:
        @instead_of(op_type, rounds=rounds)
        def reduce(g: "GraphContext", x: Value, axes: Any = None, keepdims: int = 1) -> Value | None:
            axes = sorted(axis % x.rank for axis in g.require_constant(ints(g, axes)) or range(x.rank))
            result = function(g, x, axes)
            return result if keepdims or result is None else g.squeeze(result, axes)

    return register


def _sum(g: "GraphContext", x: Value, axes: list[int]) -> Value:
    return g.reduce("ReduceSum", x, axes, keepdim=True)


@_instead_of_reduction("ReduceMean", rounds=True)
def _mean_by_sum(g: "GraphContext", x: Value, axes: list[int]) -> Value | None:
    return _sum(g, x, axes) / dims.product(x.shape[axis] for axis in axes) if x.is_floating else None


@_instead_of_reduction("ReduceMean")
def _mean_by_pool(g: "GraphContext", x: Value, axes: list[int]) -> Value | None:
    return g.op("GlobalAveragePool", x) if axes == list(range(2, x.rank)) else None


@_instead_of_reduction("ReduceSum", rounds=True)
def _sum_by_product(g: "GraphContext", x: Value, axes: list[int]) -> Value:
    for axis in axes:
        x = g.swap_axes(g.op("MatMul", g.swap_axes(x, axis, -1), g.full([x.shape[axis], 1], 1, x.dtype)), axis, -1)
    return x


def _by_opposite(opposite: str, g: "GraphContext", x: Value, axes: list[int]) -> Value | None:
    return -g.reduce(opposite, -x, axes, keepdim=True) if x.is_floating else None


_instead_of_reduction("ReduceMin")(functools.partial(_by_opposite, "ReduceMax"))
_instead_of_reduction("ReduceMax")(functools.partial(_by_opposite, "ReduceMin"))
_instead_of_reduction("ReduceL1", rounds=True)(lambda g, x, axes: _sum(g, g.op("Abs", x), axes))
_instead_of_reduction("ReduceL2", rounds=True)(lambda g, x, axes: g.op("Sqrt", _sum(g, x * x, axes)))
_instead_of_reduction("ReduceSumSquare", rounds=True)(lambda g, x, axes: _sum(g, x * x, axes))


@instead_of("ArgMin")
def _arg_min(g: "GraphContext", x: Value, **attributes: Any) -> Value | None:
    if not x.dtype.is_signed:
        return None
    return g.node("ArgMax", [-x if x.is_floating else -1 - x], attributes, 1)[0]  # The least integer has no negative.


@instead_of("ArgMax")
def _arg_max_of_int64(g: "GraphContext", x: Value, **attributes: Any) -> Value | None:
    if x.dtype != torch.int64:
        return None
    peak = g.call("aten::amax", x, [attributes.get("axis", 0)], True)
    return g.node("ArgMax", [g.cast(g.op("Equal", x, peak), torch.float32)], attributes, 1)[0]
