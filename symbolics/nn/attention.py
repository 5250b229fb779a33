"""Scaled dot-product attention."""

import math

import torch

from torch_onnx_legacy.builder.shape_inference import matmul_shape
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype


@symbolic("aten::scaled_dot_product_attention")
@parse_args("v", "v", "v", "v", "f", "b", "none", "b")
def scaled_dot_product_attention(
    g: GraphContext,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    dtype = query.dtype
    query, key, value = (g.cast(x, compute_dtype(dtype)) for x in (query, key, value))
    if enable_gqa:
        key, value = (_repeat_heads(g, x, query) for x in (key, value))
    scale = g.call("number::pow", query.shape[-1], -0.5) if scale is None else scale
    scores = g.scale(g.op("MatMul", query, g.swap_axes(key, -1, -2)), scale)
    shape, sees_any = scores.shape, None
    if is_causal:
        past = g.arange(key.shape[-2]) <= g.unsqueeze(g.arange(query.shape[-2]), [1])
        if mask is None:
            scores = scores + _as_bias(g, past, scores.dtype)
        else:
            mask = mask & past if mask.dtype == torch.bool else g.op("Where", past, mask, -math.inf)
    if mask is not None:
        bias, sees_any = _bias_and_live_rows(g, mask, scores.dtype)
        scores = scores + bias
    weights = g.call("aten::softmax", g.assume_shape(scores, shape), -1)
    result = g.op("MatMul", g.call("aten::dropout", weights, dropout_p, True), value)
    if sees_any is not None:
        result = g.assume_shape(result * sees_any, matmul_shape(shape, value.shape))
    return g.cast(result, dtype)


def _as_bias(g: GraphContext, allowed: Value, dtype: torch.dtype) -> Value:
    return g.op("Where", allowed, g.constant(0, dtype), -math.inf)


def _bias_and_live_rows(g: GraphContext, mask: Value, dtype: torch.dtype) -> tuple[Value, Value | None]:
    """The mask as a term of the scores, and a factor that is 0 for each query that may see nothing.

    PyTorch gives such a query zeros, where a softmax would give NaN. Both results come from the mask alone, so
    layers with the same mask share them.
    """
    bias = _as_bias(g, mask, dtype) if mask.dtype == torch.bool else g.cast(mask, dtype)
    is_blind = g.reduce("ReduceMax", bias, [-1], keepdim=True) < torch.finfo(dtype).min
    if is_blind.const is not None and not bool(is_blind.const.any()):
        return bias, None
    return g.op("Where", is_blind, 0, bias), g.cast(~is_blind, dtype)


def _repeat_heads(g: GraphContext, x: Value, query: Value) -> Value:
    *batch, heads, length, width = x.shape
    if heads in (1, query.shape[-3]):
        return x
    copies = g.expand(g.unsqueeze(x, [-3]), [*batch, heads, query.shape[-3] // heads, length, width])
    return g.reshape(copies, [*batch, query.shape[-3], length, width])
