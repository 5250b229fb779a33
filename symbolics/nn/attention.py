"""Scaled dot-product attention, and the rotary embedding of `torch.onnx.ops`."""

import math
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.folding import FOLD_LIMIT, folds, recipes_of
from torch_onnx_legacy.builder.shape_inference import matmul_shape
from torch_onnx_legacy.builder.values import Origin
from torch_onnx_legacy.rewrites.operands import is_all
from torch_onnx_legacy.rewrites.rules.grouped_queries import shared_heads
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype
from torch_onnx_legacy.tensors.weights import absent_names, model_weights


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
    mask = _built_in(g, mask) if mask is not None and g.options.assume_finite else mask
    if is_causal and mask is None:
        scores = scores + _as_bias(g, _causal(g, query, key, None), scores.dtype)
    elif is_causal:
        mask = _causal(g, query, key, mask)
    if mask is not None:
        bias, sees_any = _bias_and_live_rows(g, mask, scores.dtype)
        scores = scores + bias
    weights = g.call("aten::softmax", g.assume_shape(scores, shape), -1)
    result = g.op("MatMul", g.call("aten::dropout", weights, dropout_p, True), value)
    if sees_any is not None:
        result = g.assume_shape(result * sees_any, matmul_shape(shape, value.shape))
    return g.cast(result, dtype)


@symbolic("aten::scaled_dot_product_attention", since=23)
@parse_args("v", "v", "v", "v", "f", "b", "none", "b")
def scaled_dot_product_attention_23(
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
    dtype, added = query.dtype, [1] if query.rank == 3 and not enable_gqa else range(4 - query.rank)
    q, k, v = (g.unsqueeze(g.cast(x, compute_dtype(dtype)), added) for x in (query, key, value))
    if dropout_p or not g.has("Attention") or not _is_one_node(q, k, v, scale):
        return scaled_dot_product_attention(g, query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)
    keys, values = shared_heads(g, k), shared_heads(g, v)
    if keys is not None and values is not None and _is_one_node(q, keys, values, scale):
        k, v = keys, values
    bias, sees_any = None, None
    if mask is not None:
        mask = _built_in(g, mask) if g.options.assume_finite else mask
        mask = g.unsqueeze(mask, added) if mask.rank + len(added) == 4 else mask
        mask = _causal(g, q, k, mask) if is_causal else mask
        if mask.dtype == torch.bool and not g.options.is_restricted and releases.HAS_SAFE_SOFTMAX:
            bias, sees_any = _mask_and_live_rows(g, mask)
        else:
            bias, sees_any = _bias_and_live_rows(g, mask, torch.float32)
        # ONNX Runtime takes the least float for -inf, and so gives zeros for a row of it. One step up it does not.
        bias = bias * (1 - 2**-24) if mask.is_floating else bias
        bias = g.expand(bias, [*(1, 1, *bias.shape[:-2])[-2:], q.shape[2], k.shape[2]])
    attributes = {"is_causal_i": (is_causal and mask is None) or None, "scale_f": scale}
    return g.cast(g.squeeze(_attention_node(g, q, k, v, bias, sees_any, attributes), added), dtype)


def _attention_node(
    g: GraphContext, query: Value, key: Value, value: Value, bias: Any, sees_any: Any, attributes: dict[str, Any]
) -> Value:
    """Where the heads were cut from the last axis, the node cuts them itself, which saves four transposes."""

    def live(x: Value, factor: Value | None) -> Value:
        return x if factor is None else g.assume_shape(x * factor, x.shape)

    (_, heads, length, _), width, operands = query.shape, value.shape[3], [query, key, value]
    [batch] = dims.broadcast_shapes(*(x.shape[:1] for x in operands))
    if all(map(_has_cut_heads, operands)):
        operands = [_joined_heads(g, x) for x in operands]
        attributes = {**attributes, "q_num_heads_i": heads, "kv_num_heads_i": key.shape[1]}
    result = g.op("Attention", *(g.expand(x, [batch, *x.shape[1:]]) for x in operands), bias, **attributes)
    if operands[0].rank == 4:
        return live(g.assume_shape(result, [batch, heads, length, width]), sees_any)
    result = g.assume_shape(result, [batch, length, heads * width])
    if sees_any is not None:
        sees_any = g.unsqueeze(sees_any, range(4 - sees_any.rank))
        if sees_any.shape[1] == 1:
            result, sees_any = live(result, g.squeeze(sees_any, [1])), None
        else:
            sees_any = g.swap_axes(sees_any, 1, 2)
    return g.swap_axes(live(g.reshape(result, [batch, length, heads, width]), sees_any), 1, 2)


def _has_cut_heads(x: Value) -> bool:
    """Whether `x` is `y.transpose(1, 2)`, or a rotary embedding of that, with a fixed number of heads of one size."""
    if x.producer is None or not x.has_rank or x.rank != 4 or not dims.is_static(x.shape[1::2]):
        return False
    if x.producer.op_type == "RotaryEmbedding":
        return _has_cut_heads(x.producer.inputs[0])
    return x.producer.op_type == "Transpose" and tuple(x.producer.attributes.get("perm", ())) == (0, 2, 1, 3)


def _joined_heads(g: GraphContext, x: Value) -> Value:
    """[batch, heads, length, width] as [batch, length, heads * width]."""
    if x.producer and x.producer.op_type == "RotaryEmbedding":
        inner, *tables = x.producer.inputs
        attributes = {**x.producer.attributes, "num_heads": x.shape[1]}
        return g.node("RotaryEmbedding", [_joined_heads(g, inner), *tables], attributes, 1)[0]
    return g.flatten(g.swap_axes(x, 1, 2), 2, 3)


@symbolic("aten::_scaled_dot_product_flash_attention_for_cpu")
def attention_with_logsumexp(
    g: GraphContext,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value]:
    result = g.call(
        "aten::scaled_dot_product_attention", query, key, value, attn_mask, dropout_p, is_causal, scale, True
    )
    query, key = (g.cast(x, compute_dtype(query.dtype)) for x in (query, _repeat_heads(g, key, query)))
    scale = g.call("number::pow", query.shape[-1], -0.5) if scale is None else scale
    scores = g.scale(g.op("MatMul", query, g.swap_axes(key, -1, -2)), scale)
    if (mask := _causal(g, query, key, attn_mask) if is_causal else attn_mask) is not None:
        scores = scores + (g.cast(mask, scores.dtype) if mask.is_floating else _as_bias(g, mask, scores.dtype))
    total = g.call("aten::logsumexp", scores, [-1])
    return result, g.op("Where", total < torch.finfo(total.dtype).min, 0, total)  # A query that sees no key gets 0.


def _is_one_node(query: Value, key: Value, value: Value, scale: Any) -> bool:
    """ONNX Runtime's `Attention` takes no empty tensors, so it gets no size that depends on data."""
    sizes = [*query.shape, *key.shape, *value.shape]
    if 0 in sizes or not all(symbol.axes for size in sizes for symbol in dims.symbols_of(size)):
        return False
    if query.dtype != torch.float32 or not query.rank == key.rank == value.rank == 4:
        return False
    ours, keys, values = (x.shape[1] for x in (query, key, value))  # The heads.
    is_grouped = keys == ours or (isinstance(ours, int) and isinstance(keys, int) and ours % keys == 0)
    return keys == values and is_grouped and (scale is None or (isinstance(scale, (int, float)) and scale > 0))


def _causal(g: GraphContext, query: Value, key: Value, mask: Value | None) -> Value:
    """The mask, which then also hides the keys after each query's own place."""
    past = g.arange(key.shape[-2]) <= g.unsqueeze(g.arange(query.shape[-2]), [1])
    if mask is None:
        return past
    return mask & past if mask.dtype == torch.bool else g.op("Where", past, mask, -math.inf)


@symbolic("onnx::RotaryEmbedding", since=23)
def rotary_embedding(
    g: GraphContext, x: Value, cos: Value, sin: Value, positions: Value | None, *options: int
) -> Value:
    """Below opset 23 it exports as plain arithmetic."""
    attributes: Any = dict(zip(("interleaved_i", "num_heads_i", "rotary_embedding_dim_i"), options))
    return g.op("RotaryEmbedding", x, cos, sin, positions, **attributes)


def _built_in(g: GraphContext, mask: Value) -> Value:
    """A mask that comes from buffers as a constant, so that the export can see which queries it leaves no key."""
    if mask.origin is not Origin.BUFFER or not folds(g.options, [mask]) or not dims.at_least(FOLD_LIMIT, mask.numel):
        return mask
    weight = recipes_of([mask])[0].weight
    if absent_names([weight]) or (mask.is_floating and not g.may_be_infinite(mask)):
        return mask
    g.store.built_in.update(own.state_name for own in model_weights([weight]))
    return g.constant(weight.evaluate())


def _as_bias(g: GraphContext, allowed: Value, dtype: torch.dtype) -> Value:
    if g.options.assume_finite:
        return _far_if_negative(g, g.cast(allowed, dtype) - 0.5)
    return g.op("Where", allowed, g.constant(0, dtype), -math.inf)


def _far_if_negative(g: GraphContext, halves: Value) -> Value:
    """0 for 0.5, and for -0.5 a bias that leaves a key no weight.

    No factor is 0, which would give NaN where a runtime computes in float16 and so reads the other as infinity.
    """
    is_in_half = g.options.target is not None and g.options.target.precision == "float16"
    return g.op("Min", halves * (2.0**15 if is_in_half else torch.finfo(halves.dtype).max), 0)


def _bias_and_live_rows(g: GraphContext, mask: Value, dtype: torch.dtype) -> tuple[Value, Value | None]:
    """The mask as a term of the scores, and a factor that is 0 for each query that may see nothing.

    PyTorch gives such a query zeros, where a softmax would give NaN. Both results come from the mask alone, so
    layers with the same mask share them.
    """
    if mask.dtype == torch.bool and g.options.assume_finite:
        allowed = g.cast(mask, dtype)
        sees_any = g.reduce("ReduceMax", allowed, [-1], keepdim=True)
        sees_any = sees_any if not mask.rank or dims.at_least(mask.shape[-1], 1) else g.op("Relu", sees_any)
        return _far_if_negative(g, allowed - (sees_any - 0.5)), None if is_all(sees_any, 1) else sees_any
    bias = _as_bias(g, mask, dtype) if mask.dtype == torch.bool else g.cast(mask, dtype)
    if not g.may_be_infinite(bias) or not releases.HAS_SAFE_SOFTMAX:
        return bias, None
    is_blind = g.reduce("ReduceMax", bias, [-1], keepdim=True) < torch.finfo(dtype).min
    if is_all(is_blind, False):
        return bias, None
    return g.op("Where", is_blind, 0, bias), g.cast(~is_blind, dtype)


def _mask_and_live_rows(g: GraphContext, mask: Value) -> tuple[Value, Value | None]:
    """The same for `Attention`, which takes bools. Not every runtime's gives zeros for a row without a True."""
    sees_any = g.reduce("ReduceMax", mask, [-1], keepdim=True)
    return (mask, None) if is_all(sees_any, True) else (g.op("Equal", mask, sees_any), g.cast(sees_any, torch.float32))


def _repeat_heads(g: GraphContext, x: Value, query: Value) -> Value:
    *batch, heads, length, width = x.shape
    if heads in (1, query.shape[-3]):
        return x
    copies = g.expand(g.unsqueeze(x, [-3]), [*batch, heads, query.shape[-3] // heads, length, width])
    return g.reshape(copies, [*batch, query.shape[-3], length, width])
