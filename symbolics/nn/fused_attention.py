"""The fast paths of attention layers, which frozen and traced TorchScript modules have built in."""

import math
from typing import Any

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic

_SHARED_MASK = 0  # The other kinds are a mask of keys for each batch item, and one with all four axes.


@symbolic("aten::_native_multi_head_attention")
def multi_head_attention(
    g: GraphContext,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    weight: Value,
    bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_kind: int | None = None,
) -> tuple[Value, Value]:
    projections = zip((query, key, value), g.split(weight, [width] * 3, 0), g.split(bias, [width] * 3, 0))
    q, k, v = (
        g.swap_axes(g.reshape(g.call("aten::linear", x, w, b), [*x.shape[:2], heads, width // heads]), 1, 2)
        for x, w, b in projections
    )
    scores = g.op("MatMul", g.scale(q, (width // heads) ** -0.5), g.swap_axes(k, 2, 3))
    if mask is not None:
        hidden = g.unsqueeze(mask, [1, 2]) if mask.rank == 2 and mask_kind != _SHARED_MASK else mask
        scores = g.assume_shape(g.op("Where", g.cast(hidden, torch.bool), -math.inf, scores), scores.shape)
    weights = g.call("aten::softmax", scores, -1)
    mixed = g.reshape(g.swap_axes(g.op("MatMul", weights, v), 1, 2), query.shape)
    result = g.call("aten::linear", mixed, out_weight, out_bias)
    return result, g.reduce("ReduceMean", weights, [1]) if averages else weights


@symbolic("aten::_transformer_encoder_layer_fwd")
def encoder_layer(g: GraphContext, x: Value, width: int, heads: int, *rest: Any) -> Value:
    attention, (uses_gelu, is_norm_first, epsilon), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]

    def attend(y: Value) -> Value:
        mask, mask_kind = (*rest[15:], None, None)[:2]
        return g.call("aten::_native_multi_head_attention", y, y, y, width, heads, *attention, mask, 0, 0, mask_kind)[0]

    def feed_forward(y: Value) -> Value:
        hidden = g.call("aten::gelu" if uses_gelu else "aten::relu", g.call("aten::linear", y, *layers[:2]))
        return g.call("aten::linear", hidden, *layers[2:])

    for block, affine in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if is_norm_first:
            x = x + block(g.call("aten::layer_norm", x, [width], *affine, epsilon))
        else:
            x = g.call("aten::layer_norm", x + block(x), [width], *affine, epsilon)
    return x
