"""Reads the attention operators of ONNX Runtime's own domain, and its rotary embedding, as its CPU kernels run them.

Between `_heads` and `_attend`, a tensor is [batch, heads, tokens, size of a head].
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.rules.onnxruntime_layers import fused, plus


def _filled(inputs: Sequence[Any], count: int) -> list[Any]:
    return [*inputs, *[None] * count][:count]


def _heads(g: Builder, x: Value, count: int) -> Value:
    return g.swap_axes(g.reshape(x, [*x.shape[:2], count, x.shape[2] // count]), 1, 2)


def _joined(g: Builder, x: Value) -> Value:
    return g.reshape(g.swap_axes(x, 1, 2), [x.shape[0], x.shape[2], x.shape[1] * x.shape[3]])


def _scores(g: Builder, query: Value, key: Value, scale: float) -> Value:
    products = g.op("MatMul", query, g.swap_axes(key, 2, 3))
    return products * scale if scale else products / g.op("Sqrt", g.tensor(query.shape[3], query.dtype))


def _attend(g: Builder, scores: Value, value: Value, is_seen: Value | None) -> Value:
    scores = scores if is_seen is None else g.op("Where", is_seen, scores, torch.finfo(scores.dtype).min)
    return _joined(g, g.op("MatMul", g.softmax("Softmax", scores, 3), value))


def _only_earlier(g: Builder, queries: Size, keys: Size, past: Size) -> Value:
    return g.arange(keys) < g.unsqueeze(g.arange(queries) + (past + 1), [1])


def _padding(g: Builder, mask: Value | None, batch: Size, keys: Size, fill: Value) -> Value | None:
    """What a mask adds to the scores. A vector has each row's end, and then perhaps each row's start."""
    if mask is None:
        return None
    if mask.rank > 3:
        refuse("Its mask has four axes, which only ONNX Runtime's GPU kernels take.")
    if mask.rank > 1:
        return g.op("Where", g.unsqueeze(mask, range(1, 5 - mask.rank)) > 0, 0, fill)
    bounds, places = g.cast(mask, torch.int64), g.arange(keys)
    # With zeros behind it, a vector without starts has those of 0.
    bounds = g.concat([bounds, g.full([batch], 0, torch.int64)], 0)
    ends, starts = (g.unsqueeze(g.narrow(bounds, 0, first, batch), [1, 2, 3]) for first in (0, batch))
    return g.op("Where", (places < ends) & ~(places < starts), 0, fill)


def _multi_head(
    g: Builder, query: Value, key: Value, value: Value, mask: Any, bias: Any, past: Size, **given: Any
) -> Value:
    fill = g.constant(given.get("mask_filter_value", -10000.0), query.dtype)
    scores = plus(_scores(g, query, key, given.get("scale", 0)), bias)
    scores = plus(scores, _padding(g, mask, query.shape[0], key.shape[2], fill))
    is_causal = given.get("unidirectional") and query.shape[2] != 1
    return _attend(g, scores, value, _only_earlier(g, query.shape[2], key.shape[2], past) if is_causal else None)


@fused("Attention")
def _attention(g: Builder, *_: Any, node: NodeSpec, num_heads: int, qkv_hidden_sizes: Any = None, **given: Any) -> Any:
    x, weight, bias, mask, past, score_bias = _filled(node.inputs, 6)
    if given.get("do_rotary") or given.get("past_present_share_buffer"):
        refuse("It has a rotary embedding or a shared cache, which only ONNX Runtime's GPU kernels take.")
    sizes = qkv_hidden_sizes or [weight.shape[1] // 3] * 3
    query, key, value = (
        _heads(g, part, num_heads) for part in g.split(plus(g.op("MatMul", x, weight), bias), sizes, 2)
    )
    if past is not None:
        key, value = (g.concat([g.gather(past, 0, index), new], 2) for index, new in enumerate((key, value)))
    result = _multi_head(g, query, key, value, mask, score_bias, 0 if past is None else past.shape[3], **given)
    return result if node.outputs == 1 else (result, g.stack([key, value], 0))


@fused("MultiHeadAttention")
def _multi_head_attention(g: Builder, *inputs: Any, num_heads: int, **given: Any) -> Sequence[Value]:
    if len(inputs) > 8:
        refuse("It writes into a cache that it shares with its caller, which ONNX has no form for.")
    query, key, value, bias, mask, score_bias, past_key, past_value = _filled(inputs, 8)
    if key is None:
        query, key, value = (g.flatten(g.gather(query, 3, index), 2, 3) for index in range(3))
    elif value is None:
        key, value = (g.flatten(g.gather(key, 3, index), 2, 3) for index in range(2))
    width = query.shape[2]
    biases: Any = [None] * 3 if bias is None else g.split(bias, [width, width, bias.shape[0] - 2 * width], 0)
    # Keys and values of four axes come from a cache, and have their bias already.
    query, key, value = (
        x if x.rank == 4 else _heads(g, plus(x, own), num_heads) for x, own in zip((query, key, value), biases)
    )
    if past_key is not None:
        key, value = g.concat([past_key, key], 2), g.concat([past_value, value], 2)
    past = 0 if past_key is None else past_key.shape[2]
    return _multi_head(g, query, key, value, mask, score_bias, past, **given), key, value


def _rotated(
    g: Builder, x: Value, positions: Value, cos: Value, sin: Value, interleaved: int, width: Size = 0
) -> Value:
    """`positions` is [batch or 1, tokens]. The first `width` elements of each head turn, in pairs."""
    half = width // 2 if width else cos.shape[1]
    cos, sin = (g.unsqueeze(g.gather(g.narrow(table, 1, 0, half), 0, positions), [1]) for table in (cos, sin))
    if interleaved:
        first, second = (g.slice(x, 3, start, 2 * half, 2) for start in (0, 1))
    else:
        first, second = (g.narrow(x, 3, start, half) for start in (0, half))
    pair = [first * cos - second * sin, second * cos + first * sin]
    turned = [g.flatten(g.stack(pair, 4), 3, 4)] if interleaved else pair
    return g.assume_shape(g.concat([*turned, g.slice(x, 3, 2 * half)], 3), x.shape)


@fused("RotaryEmbedding")
def _rotary_embedding(
    g: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value | None:
    if scale != 1 or is_packed_batching:
        return None
    heads = x if x.rank == 4 else _heads(g, x, num_heads or int(x.shape[2] // (2 * cos.shape[1])))
    if positions.rank < 2:  # The first token's position.
        positions = g.unsqueeze(g.arange(heads.shape[2]), [0]) + positions
    result = _rotated(g, heads, positions, cos, sin, interleaved, rotary_embedding_dim)
    return result if x.rank == 4 else _joined(g, result)


_UNUSED = {"smooth_softmax": (0, -1), "qk_output": (0,), "sliding_window_cache": (0,), "causal": (1,)}
_UNUSED |= dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",))  # type: ignore[arg-type]


@fused("GroupQueryAttention")
def _group_query_attention(
    g: Builder, *inputs: Any, num_heads: int, kv_num_heads: int, **given: Any
) -> Sequence[Value]:
    """Each row has its own number of cached tokens, and the cache may have room behind them."""
    if len(inputs) > 11 or any(given.get(name, unused[0]) not in unused for name, unused in _UNUSED.items()):
        refuse("It has sinks, norms, a quantized or sliding cache, or no causal mask, none of which is converted.")
    query, key, value, past_key, past_value, lasts, total, cos, sin, own_positions, bias = _filled(inputs, 11)
    if key is None:
        size = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = g.split(query, [size * num_heads, size * kv_num_heads, size * kv_num_heads], 2)
    query, key, value = _heads(g, query, num_heads), _heads(g, key, kv_num_heads), _heads(g, value, kv_num_heads)
    (batch, _, tokens, _), longest = query.shape, g.as_size(total)
    dims.assume_at_least(longest, 1)
    lengths = g.reshape(g.cast(lasts, torch.int64), [batch, 1]) + 1
    is_prompt = g.op("Equal", g.tensor(longest), g.tensor(tokens))  # Then shorter rows are padded, and have no past.
    cached = g.op("Where", is_prompt, 0, lengths - tokens)
    positions = cached + g.arange(tokens)
    if given.get("do_rotary"):
        turns = positions
        if own_positions is not None:
            first = g.narrow(g.flatten(own_positions), 0, 0, 1)
            turns = g.op("Where", is_prompt, positions + first, own_positions)
        query, key = (_rotated(g, x, turns, cos, sin, given.get("rotary_interleaved", 0)) for x in (query, key))
    room = longest if past_key is None else dims.maximum(longest, past_key.shape[2])
    key, value = (_appended(g, old, new, cached, room) for old, new in ((past_key, key), (past_value, value)))
    places, positions = g.arange(room), g.unsqueeze(positions, [1, 3])
    is_seen = (places < positions + 1) & (places < g.unsqueeze(lengths, [2, 3]))
    if (window := given.get("local_window_size", -1)) > 0:
        is_seen &= places > positions - window
    owners = g.arange(num_heads) / (num_heads // kv_num_heads)
    keys, values = (x if num_heads == kv_num_heads else g.gather(x, 1, owners) for x in (key, value))
    scores = _scores(g, query, keys, given.get("scale", 0))
    if cap := given.get("softcap"):
        scores = g.op("Tanh", scores / cap) * cap
    if bias is not None:
        scores = scores + g.pad(bias, [0] * 4, [0, 0, 0, dims.maximum(room - bias.shape[3], 0)])
    return _attend(g, scores, values, is_seen), key, value


def _appended(g: Builder, old: Value | None, new: Value, cached: Value, room: Size) -> Value:
    """In each row of the batch, the first `cached` tokens of `old`, then those of `new`, and zeros up to `room`."""
    batch, heads, tokens, size = new.shape
    kept, places = 0 if old is None else old.shape[2], g.arange(room)
    reads = g.op("Where", places < cached, places, g.op("Min", places - cached, tokens) + kept)
    parts = [*([] if old is None else [old]), new, g.full([batch, heads, 1, size], 0, new.dtype)]
    length = kept + tokens + 1
    firsts = g.reshape(g.arange(batch * heads) * length, [batch, heads, 1])
    rows = g.reshape(g.concat(parts, 2), [batch * heads * length, size])
    return g.assume_shape(g.op("Gather", rows, firsts + g.unsqueeze(reads, [1])), [batch, heads, room, size])
