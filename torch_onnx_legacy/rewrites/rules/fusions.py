"""From opset 23, the steps in which models spell out an RMS norm or a rotary embedding become ONNX's own operators.

Below it, an RMS norm takes the form that ONNX Runtime fuses.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Origin, Value, known_ints
from torch_onnx_legacy.options.settings import MAX_OPSET
from torch_onnx_legacy.rewrites.table import When, rule

_OPSETS = range(23, MAX_OPSET + 1)


def _inputs(x: Any, op_type: str) -> tuple[Any, ...]:
    """Empty unless a node of this type computes `x`."""
    return x.producer.inputs if x is not None and x.producer and x.producer.op_type == op_type else ()


def _either_way(x: Any, op_type: str) -> Iterator[tuple[Any, Any]]:
    if len(pair := _inputs(x, op_type)) == 2:
        yield from ((pair[0], pair[1]), (pair[1], pair[0]))


def _number(x: Value) -> Any:
    return x.const.item() if x.const is not None and x.const.dim() == 0 else None


def _can_fuse(g: Builder, op_type: str, x: Value) -> bool:
    """Not within another rule, which may be writing this very operator out."""
    if not x.has_rank or x.origin is not Origin.DATA or 0 in x.shape:
        return False
    return x.dtype == torch.float32 and not g.replacing and g.has(op_type)


def _root_mean_square(x: Value, root: Value) -> tuple[int, float] | None:
    """The first axis and `eps`, if `root` is sqrt(mean(x ** 2) + eps) over the last axes."""
    for total in _inputs(root, "Sqrt"):
        for mean, eps in _either_way(total, "Add"):
            if not (operands := _inputs(mean, "ReduceMean")) or _number(eps) is None:
                continue
            axes = tuple((known_ints(operands[1]) if operands[1:] else mean.producer.attributes.get("axes")) or ())
            power, first = _inputs(operands[0], "Pow"), x.rank - len(axes)
            is_square = _inputs(operands[0], "Mul") == (x, x) or (power[:1] == (x,) and _number(power[1]) == 2)
            is_last = axes and axes == tuple(range(first, x.rank)) and mean.rank == x.rank
            if is_square and is_last and dims.is_static(x.shape[first:]):
                return first, _number(eps)
    return None


@rule("Div", When.ALWAYS, opsets=_OPSETS)
def _rms_norm(g: Builder, x: Value, root: Value) -> Value | None:
    if not _can_fuse(g, "RMSNormalization", x) or (found := _root_mean_square(x, root)) is None:
        return None
    first, eps = found
    return g.op("RMSNormalization", x, g.full(x.shape[first:], 1, x.dtype), axis_i=first, epsilon_f=eps)


@rule("Mul", When.ALWAYS, opsets=range(11, _OPSETS.start))
def _rms_norm_that_fuses(g: Builder, a: Value, b: Value) -> Value | None:
    """x * rsqrt(...) * weight -> x / sqrt(...) * weight, of which ONNX Runtime makes one node.

    The axis is -1, since the runtime may not know the rank.
    """
    for normalized, weight in ((a, b), (b, a)) if not g.options.is_restricted else ():
        for x, factor in _either_way(normalized, "Mul"):
            if (root := _inputs(factor, "Reciprocal")) and _can_fuse(g, "Div", x) and weight.has_rank:
                found = _root_mean_square(x, root[0])
                if found and found[0] == x.rank - 1 and weight.shape == x.shape[-1:]:
                    mean = g.versioned("ReduceMean", g.op("Pow", x, 2), {"axes_i": [-1]}, keepdims_i=1)
                    return x / g.op("Sqrt", mean + found[1]) * weight
    return None


@rule("Mul", When.ALWAYS, opsets=_OPSETS)
def _rms_norm_or_its_weight(g: Builder, a: Value, b: Value) -> Value | None:
    """The same with `rsqrt`, and the product with a weight after either."""
    for x, other in ((a, b), (b, a)):
        if (root := _inputs(other, "Reciprocal")) and (result := _rms_norm(g, x, root[0])) is not None:
            return result
        scale = (_inputs(x, "RMSNormalization") or (None, None))[1]
        is_unscaled = scale is not None and scale.const is not None and bool((scale.const == 1).all())
        if x.producer and scale is not None and is_unscaled and other.has_rank and other.shape == scale.shape:
            return g.node("RMSNormalization", (x.producer.inputs[0], other), x.producer.attributes, 1)[0]
    return None


@rule("Add", When.ALWAYS, opsets=_OPSETS)
def _rotary_embedding(g: Builder, a: Value, b: Value) -> Value | None:
    """x * cos + cat(-x[..., half:], x[..., :half]) * sin, if `cos` and `sin` provably have two equal halves."""
    for first, second in ((a, b), (b, a)):
        for x, cos in _either_way(first, "Mul"):
            for turned, sin in _either_way(second, "Mul"):
                if _can_fuse(g, "RotaryEmbedding", x) and x.rank == 4 and _is_turned(turned, x):
                    tables = [_table(g, angles, x) for angles in (cos, sin)]
                    return None if None in tables else g.op("RotaryEmbedding", x, *tables)
    return None


@rule("Concat", When.ALWAYS, opsets=_OPSETS)
def _partial_rotary_embedding(g: Builder, *parts: Any, axis: int) -> Value | None:
    """cat(RotaryEmbedding(x[..., :n]), x[..., n:]) -> RotaryEmbedding(x, rotary_embedding_dim=n)."""
    if len(parts) != 2 or not (operands := _inputs(parts[0], "RotaryEmbedding")) or parts[0].producer.attributes:
        return None
    (front, *tables), back = operands, parts[1]
    x = (_inputs(back, "Slice") or _inputs(back, "Split") or [None])[0]
    if x is None or not _can_fuse(g, "RotaryEmbedding", x) or x.rank != 4 or axis not in (-1, 3):
        return None
    count, width = front.shape[-1], x.shape[-1]
    if not dims.is_static((count, width)) or width % 2 or (_start(front, x), _start(back, x)) != (0, count):
        return None
    is_whole = (front.shape, back.shape) == ((*x.shape[:-1], count), (*x.shape[:-1], width - count))
    return g.op("RotaryEmbedding", x, *tables, rotary_embedding_dim_i=count) if is_whole else None


def _is_turned(turned: Value, x: Value) -> bool:
    parts, width = _inputs(turned, "Concat"), x.shape[-1]
    if len(parts) != 2 or not isinstance(width, int) or not (negated := _inputs(parts[0], "Neg")):
        return False
    halves = all(part.has_rank and part.shape == (*x.shape[:-1], width / 2) for part in parts)
    return halves and _is_joined_last(turned) and (_start(parts[1], x), _start(negated[0], x)) == (0, width // 2)


def _is_joined_last(joined: Any) -> bool:
    return joined.has_rank and joined.producer.attributes["axis"] in (-1, joined.rank - 1)


def _start(half: Any, x: Value) -> Any:
    """Where on the last axis of `x` this half of it begins, or None."""
    if _inputs(half, "Split")[:1] == (x,) and half.producer.outputs == 2:
        return half.handle.index * (x.shape[-1] - half.shape[-1])
    if len(operands := _inputs(half, "Slice")) == 4 and operands[0] is x and known_ints(operands[3]) == (3,):
        return (known_ints(operands[1]) or [None])[0]
    return None


def _table(g: Builder, angles: Value, x: Value) -> Value | None:
    """[batch, length, half], if all heads share it."""
    if not angles.has_rank or not 2 <= angles.rank <= 4 or angles.shape[-3:-2] not in ((), (1,)):
        return None
    batch, _, length, width = x.shape
    if angles.shape[-1] != width or dims.broadcast_shapes(x.shape, angles.shape) != x.shape:
        return None
    if (half := _half(g, angles)) is None:
        return None
    return g.expand(g.squeeze(half, [1] if half.rank == 4 else []), [batch, length, width // 2])


def _half(g: Builder, x: Value) -> Value | None:
    """`h`, if `x` is `cat([h, h], -1)`."""
    if x.const is not None:
        first, *rest = x.const.chunk(2, -1)
        return g.constant(first) if rest and torch.equal(first, rest[0]) else None
    if (node := x.producer) is None or not node.inputs or not x.has_rank:
        return None
    if node.op_type == "Concat":
        return node.inputs[0] if node.inputs[1:] == node.inputs[:1] and _is_joined_last(x) else None
    inner, *others = node.inputs
    keeps_last = node.op_type == "Unsqueeze" and x.shape[-1] != 1
    is_elementwise = node.op_type in ("Cos", "Sin", "Cast") or (
        node.op_type == "Mul" and _number(others[0]) is not None
    )
    half = _half(g, inner) if keeps_last or is_elementwise else None
    return None if half is None else g.node(node.op_type, (half, *others), node.attributes, 1)[0]
