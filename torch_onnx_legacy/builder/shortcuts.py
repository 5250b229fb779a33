"""Optimizations that apply as a node is built, such as Reshape(Reshape(x)) -> Reshape(x). Each gives the same bits.

The name of a node that a shortcut removes stays taken, so that the other nodes keep theirs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.folding import folds
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.shape_inference import infer_shapes
from torch_onnx_legacy.builder.values import NodeSpec, Origin, Value, known_ints
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, is_plain
from torch_onnx_legacy.tensors.evaluation import SMALL_BYTES, without_repeats

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": 1, "Or": 0}


def _behind(g: NodeBuilder, x: Value, *op_types: str) -> Any:
    """The first input of the node that makes `x`, if that is of one of these types and may be passed over."""
    if x.producer is None or x.producer.op_type not in op_types or x in g.store.pinned:
        return None
    source = x.producer.inputs[0]
    return source if source is not None and source.has_rank and x.has_rank else None


def _pass_over(*values: Any) -> None:
    for value in values:
        value.handle.producer.meta["keeps_name"] = True


def _leave_out(g: NodeBuilder, op_type: str, result: Value) -> Value:
    g.take_name(op_type)
    return result


def _merge_reshapes(op_type: str, g: NodeBuilder, x: Value, *operands: Value, **attributes: Any) -> Value | None:
    if _behind(g, x, *_RESHAPES) is None or (schema := schema_at(op_type, g.opset)) is None:
        return None
    [target] = infer_shapes(schema, NodeSpec(op_type, (x, *operands), attributes))
    if target is None or None in target or 0 in target:
        return None
    return merged_reshape(g, op_type, x, target, (known_ints(operands[0]) or ()) if op_type == "Reshape" else ())


def merged_reshape(g: NodeBuilder, op_type: str, x: Value, target: Any, given: Any) -> Value | None:
    """A chain of reshapes that ends in the shape `target` -> one Reshape with a fixed input, or none."""
    passed, source = [], x
    while (earlier := _behind(g, source, *_RESHAPES)) is not None:
        passed.append(source)
        source = earlier
    if not passed or not g.takes_shortcuts:
        return None
    if tuple(target) == source.shape:
        _pass_over(*passed)
        return _leave_out(g, op_type, source)
    if op_type != "Reshape" and not any(value.producer and value.producer.op_type == "Reshape" for value in passed):
        return None
    if (spelled := _fixed_spelling(source.shape, target, tuple(given))) is None:
        return None
    _pass_over(*passed)
    result = g.store.assume_shape(g.op("Reshape", source, spelled), target)
    return result if op_type == "Reshape" else _leave_out(g, op_type, result)


def _fixed_spelling(have: dims.Shape, target: Any, given: dims.Shape) -> list[int] | None:
    """Reshape's input, with 0 for an axis that stays and one -1, where those are safe and suffice."""
    spelled = [size if isinstance(size, int) else 0 if have[i:][:1] == (size,) else -1 for i, size in enumerate(target)]
    if -1 not in spelled:
        return spelled
    axis = spelled.index(-1)
    others_are_filled = all(dims.at_least(size, 1) for index, size in enumerate(target) if index != axis)
    return spelled if spelled.count(-1) == 1 and (others_are_filled or given[axis:][:1] == (-1,)) else None


def _cast_back(g: NodeBuilder, x: Value, to: int, **_: Any) -> Value | None:
    """A Cast that loses nothing, and the Cast back -> neither."""
    source = _behind(g, x, "Cast")
    if source is None or source.dtype != FROM_ONNX.get(to) or not (is_plain(source.dtype) and is_plain(x.dtype)):
        return None
    if torch.promote_types(source.dtype, x.dtype) != x.dtype:
        return None
    if source.dtype != torch.bool and source.is_floating != x.is_floating:
        return None
    _pass_over(x)
    return _leave_out(g, "Cast", source)


def _pad_in_convolution(g: NodeBuilder, x: Value, *operands: Value | None, **attributes: Any) -> Value | None:
    """Conv(Pad(x)) with zeros round the spatial axes -> Conv(x) with larger pads."""
    if (source := _behind(g, x, "Pad")) is None or "auto_pad" in attributes or g.options.has_faulty_target:
        return None
    assert x.producer is not None
    _, inputs, own = x.producer[:3]
    amounts = own.get("pads") or known_ints(inputs[1])
    fill = inputs[2] if len(inputs) > 2 else None
    is_zero = not own.get("value") and (fill is None or (fill.const is not None and not fill.const.any()))
    if own.get("mode", "constant") != "constant" or not is_zero or len(inputs) > 3:
        return None
    if amounts is None or not dims.is_static(amounts) or min(amounts) < 0:
        return None
    before, after = amounts[: x.rank], amounts[x.rank :]
    if any((*before[:2], *after[:2])) or 0 in source.shape:
        return None
    if x.rank == 3 and before != after:  # OpenCV gives such a convolution the first amount at both ends.
        return None
    added = (*before[2:], *after[2:])
    pads = tuple(a + b for a, b in zip(added, attributes.get("pads") or [0] * len(added)))
    _pass_over(x)
    return g.node("Conv", [source, *operands], {**attributes, "pads": pads}, 1)[0]


def _gather_once(g: NodeBuilder, x: Value, indices: Value, axis: int) -> Value | None:
    """Many copies of a weight's row, as for token types that are all 0 -> one copy, expanded."""
    if indices.const is None or axis or x.const is not None or x.origin > Origin.PARAMETER or not folds(g.options, [x]):
        return None
    shape = (*indices.shape, *x.shape[1:])
    if not dims.is_static(shape) or math.prod(shape) * x.dtype.itemsize <= SMALL_BYTES or not g.has("Expand"):
        return None
    if g.options.has_faulty_target or (compact := without_repeats(indices.const)).shape == indices.shape:
        return None
    return g.expand(g.op("Gather", x, g.constant(compact), axis_i=0), shape)


def _gather_all(g: NodeBuilder, x: Value, indices: Value, axis: int) -> Value | None:
    """Every element in its order, as transformers read their masks -> Reshape."""
    if indices.const is None or not x.has_rank or not g.has("Reshape"):
        return None
    axis = dims.axis_of(x.rank, axis)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.rank < 2 or indices.numel != x.shape[axis] or not dims.is_static(shape) or 0 in shape:
        return None
    is_in_order = indices.const.flatten().tolist() == list(range(indices.const.numel()))
    return _leave_out(g, "Gather", g.op("Reshape", x, list(shape))) if is_in_order else None


def _gather(g: NodeBuilder, x: Value, indices: Value, axis: int = 0) -> Value | None:
    return (_gather_all if x.origin is Origin.DATA else _gather_once)(g, x, indices, axis)


def joined_piece(g: NodeBuilder, x: Value, axis: int, start: dims.Size, end: dims.Size) -> Value | None:
    """A cut of a Concat that is just one of its inputs -> that input. A write to one piece of a split leaves such."""
    if not g.takes_shortcuts or _behind(g, x, "Concat") is None or x.contents is not None:
        return None
    assert x.producer is not None
    place: dims.Size = 0
    for piece in x.producer.inputs if x.producer.attributes["axis"] == axis else ():
        if not piece.has_rank:
            return None
        if (place, place := place + piece.shape[axis]) == (start, end):
            return piece
    return None


def before_cutting(g: NodeBuilder, x: Value, axis: int) -> Value | None:
    """y[n, 6], if `x` is y reshaped to [n, 2, 3] with its leading axes up to `axis` kept, and the others static."""
    if not g.takes_shortcuts or (source := _behind(g, x, "Reshape")) is None or source.rank != axis + 1:
        return None
    if source.shape[:axis] != x.shape[:axis] or not dims.is_static(x.shape[axis:]) or 0 in x.shape:
        return None
    if source.shape[axis] != dims.product(x.shape[axis:]):
        return None
    _pass_over(x)
    return source


def _elementwise(op_type: str, g: NodeBuilder, a: Value, b: Value) -> Value | None:
    for x, other in ((a, b), (b, a)):
        if other.const is None and (other.producer is None or other.producer.op_type != "Expand"):
            continue
        if x.const is not None or x.dtype != other.dtype or not x.has_rank:
            return None
        if _is_neutral(op_type, other, other is b) and other.rank <= x.rank:
            return _leave_out(g, op_type, x)
        if not g.options.has_faulty_target and (narrow := _unexpanded(g, other, x)) is not None:
            return g.op(op_type, *((x, narrow) if other is b else (narrow, x)))
    return None


def _is_neutral(op_type: str, value: Value, is_second: bool) -> bool:
    """As 1 is in a product. In a sum of floats 0 is not, since it turns -0.0 into 0.0."""
    if value.const is None or value.const.numel() != 1 or (op_type in ("Sub", "Div") and not is_second):
        return False
    return value.const.item() == _NEUTRAL[op_type] and not (value.is_floating and op_type in ("Add", "Sub"))


def _unexpanded(g: NodeBuilder, value: Value, beside: Value) -> Value | None:
    """What `value` has been expanded from, if broadcasting against `beside` expands it just so."""
    if value.const is None:
        source = _behind(g, value, "Expand")
    elif value.const.numel() * value.dtype.itemsize > SMALL_BYTES:
        source = g.constant(without_repeats(value.const))
    else:
        return None
    if source is None or source.shape == value.shape or max(source.rank, beside.rank) < value.rank:
        return None
    narrow, other = (((1,) * value.rank + x.shape)[-value.rank :] for x in (source, beside))
    if not all(size in own for size, *own in zip(value.shape, narrow, other)):
        return None
    if value.const is None:
        _pass_over(value)
    return source


SHORTCUTS: dict[str, Callable[..., Value | None]] = {
    **{name: functools.partial(_merge_reshapes, name) for name in _RESHAPES},
    **{name: functools.partial(_elementwise, name) for name in _NEUTRAL},
    "Cast": _cast_back,
    "Conv": _pad_in_convolution,
    "Gather": _gather,
}
"""By operator type. Each takes `g` and the node's inputs and attributes, and gives None if it has no shorter form."""
