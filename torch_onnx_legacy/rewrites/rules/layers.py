"""Rules for matrix products, convolutions, normalizations, pools and resizing."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.folding import folds
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.operands import hidden, inputs_of
from torch_onnx_legacy.rewrites.table import When, rule


@rule("Gemm", rounds=True)
def _gemm(g: Builder, a: Value, b: Value, c: Any = None, alpha: float = 1, beta: float = 1, **flips: int) -> Value:
    a, b = (g.swap_axes(x, 0, 1) if flips.get(flip) else x for x, flip in ((a, "transA"), (b, "transB")))
    alpha, beta = (alpha, beta) if a.is_floating else (int(alpha), int(beta))
    product = g.scale(g.op("MatMul", a, b), alpha)
    return product if c is None else product + g.scale(c, beta)


@rule("MatMul")
def _matmul(g: Builder, a: Value, b: Value) -> Value | None:
    if b.rank != 2 or not a.is_floating:
        return None
    rows = g.reshape(a, [dims.product(a.shape[:-1]), a.shape[-1]])
    product = g.op("Gemm", rows, g.swap_axes(b, 0, 1), g.full([b.shape[1]], 0, a.dtype), transB_i=1)
    return g.reshape(product, [*a.shape[:-1], b.shape[1]])


@rule("MatMul", When.ALWAYS)
def _times_a_column(g: Builder, a: Value, b: Value) -> Value | None:
    """ONNX Runtime fuses a Transpose, even from several nodes before, into a product that is wrong for a vector `b`."""
    if a.producer is None or not (a.has_rank and b.has_rank) or a.rank < 2 or b.rank != 1 or not a.is_floating:
        return None
    return g.squeeze(g.op("MatMul", a, g.unsqueeze(b, [1])), [-1])


@rule("MatMul", fault="float64-matmul-fusion")
def _unfused_matmul(g: Builder, a: Value, b: Value) -> Value | None:
    return hidden(g, g.plain("MatMul", hidden(g, a), hidden(g, b))) if a.dtype == torch.float64 else None


@rule("Conv ConvTranspose Gemm Add", When.ALWAYS, opsets=(10,))
def _bias_after_dequantize(g: Builder, *inputs: Value, node: NodeSpec, **attributes: Any) -> Value | None:
    """ONNX Runtime would quantize such a bias vector, with a Round node that this opset does not have."""
    op_type, product = node.op_type, inputs_of(inputs[0], "MatMul")
    if inputs[-1].rank != 1 or (op_type == "Add" and product is None):
        return None
    x = product[0] if op_type == "Add" else inputs[0]
    if inputs_of(x, "DequantizeLinear") is None or x.rank < 2:
        return None
    if op_type in ("Gemm", "Add"):
        return g.node(op_type, [*inputs[:-1], g.unsqueeze(inputs[-1], [0])], attributes, 1)[0]
    return g.node(op_type, inputs[:2], attributes, 1)[0] + g.along(inputs[2], 1, x.rank)


def _standardized(g: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centred = x - g.reduce("ReduceMean", x, axes, keepdim=True)
    return centred / g.op("Sqrt", g.reduce("ReduceMean", centred * centred, axes, keepdim=True) + epsilon)


@rule("LayerNormalization", rounds=True)
def _layer_norm(g: Builder, x: Value, gain: Value, bias: Any = None, axis: int = -1, epsilon: float = 1e-5) -> Value:
    scaled = _standardized(g, x, range(axis % x.rank, x.rank), epsilon) * gain
    return scaled if bias is None else scaled + bias


@rule("InstanceNormalization", rounds=True)
def _instance_norm(g: Builder, x: Value, gain: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    return _standardized(g, x, range(2, x.rank), epsilon) * g.along(gain, 1, x.rank) + g.along(bias, 1, x.rank)


@rule("BatchNormalization", rounds=True)
def _batch_norm(g: Builder, x: Value, *vectors: Value, epsilon: float = 1e-5) -> Value:
    gain, bias, mean, variance = vectors
    gain, layer = gain / g.op("Sqrt", variance + epsilon), x.producer
    if layer and layer.op_type == "Conv" and folds(g.options, [*layer.inputs[1:], *vectors]):
        image, weight, *own_bias = layer.inputs
        shift = bias + gain * (own_bias[0] - mean if own_bias and own_bias[0] is not None else -mean)
        return g.node("Conv", [image, weight * g.along(gain, 0, x.rank), shift], layer.attributes, 1)[0]
    return (x - g.along(mean, 1, x.rank)) * g.along(gain, 1, x.rank) + g.along(bias, 1, x.rank)


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool_by_reduction(g: Builder, x: Value, node: NodeSpec) -> Value:
    return g.reduce("ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean", x, range(2, x.rank), True)


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool_by_window(g: Builder, x: Value, node: NodeSpec) -> Value:
    return g.op(node.op_type.removeprefix("Global"), x, kernel_shape_i=g.require_constant(x.shape[2:]))


@rule("AveragePool", fault="ignored-attributes")
def _average_pool(g: Builder, x: Value, count_include_pad: int = 0, **attributes: Any) -> Value | None:
    if not count_include_pad or not any(pads := attributes.pop("pads", ())):
        return None
    return g.plain("AveragePool", g.pad(x, [0, 0, *pads[: x.rank - 2]], [0, 0, *pads[x.rank - 2 :]]), **attributes)


@rule("MaxPool Resize", fault="ignored-attributes")
def _unread_attribute(g: Builder, *inputs: Any, node: NodeSpec, **attributes: Any) -> None:
    if "dilations" in attributes or attributes.get("mode") == "cubic":
        refuse(f"The target has no {'dilated' if node.op_type == 'MaxPool' else 'cubic'} {node.op_type}.")


@rule("Upsample", When.ALWAYS, opsets=(7, 8))
def _upsample_with_attributes(
    g: Builder, x: Value, factors: Value | None = None, mode: str = "nearest", **_: Any
) -> Value | None:
    return None if factors is None else g.op("Upsample", x, scales_f=g.require_constant(factors), mode_s=mode)
