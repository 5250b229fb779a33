"""Stand-ins for what opsets 7 and 8 lack, so that they can share opset 9's symbolics."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.values import Value, known_ints

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext


def adapt(g: Any, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Value | None:
    """The node's output, built in another way. None if the node can stay as it is."""
    return _ADAPTERS[op_type](g, *inputs, **attributes) if op_type in _ADAPTERS else None


def _expand(g: "GraphContext", x: Value, shape: Value) -> Value | None:
    if g.opset >= 8 or (sizes := known_ints(shape)) is None:
        return None
    target = dims.broadcast_shapes(x.shape, sizes)
    x = g.unsqueeze(x, range(len(target) - x.rank))
    # Past folding, which would spell a large constant out.
    return g.unfolded("Tile", x, g.tensor([size if own == 1 else 1 for own, size in zip(x.shape, target)]))


def constant_of_shape(g: "GraphContext", shape: Value, value: torch.Tensor | None = None) -> Value:
    return g.op("Expand", g.constant(0.0 if value is None else value.reshape(())), shape)


def where(g: "GraphContext", condition: Value, a: Value, b: Value) -> Value | None:
    """Picked by Gather, since a product with the condition would turn an infinity on the other side into NaN."""
    if a.dtype == torch.bool:
        return None
    shape = dims.broadcast_shapes(condition.shape, a.shape, b.shape)
    first, second = (g.reshape(g.arange(x.numel), x.shape) for x in (b, a))
    picks = first + g.cast(condition, torch.int64) * (second + b.numel - first)
    both = g.concat([g.reshape(x, [x.numel]) for x in (b, a)], 0)
    return g.assume_shape(g.op("Gather", both, picks), shape)


def is_nan(g: "GraphContext", x: Value) -> Value:
    return ~((x < math.inf) | (x > -math.inf))


def sign(g: "GraphContext", x: Value) -> Value:
    return g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype)


def _order(swapped: bool, g: "GraphContext", a: Value, b: Value) -> Value | None:
    """int64 fits into no float, but its two halves do."""
    if a.dtype != torch.int64:
        return None
    a, b = (b, a) if swapped else (a, b)
    high_a, high_b = a / 2**32, b / 2**32
    low = (a - high_a * 2**32) - (b - high_b * 2**32)
    return g.cast(high_a - high_b, torch.float64) * 2**32 + g.cast(low, torch.float64) < 0


def _extreme(op_type: str, g: "GraphContext", *values: Value) -> Value | None:
    """They broadcast from opset 8."""
    if g.opset >= 8 or not values[0].is_floating or len({value.shape for value in values}) == 1:
        return None
    return g.op(op_type, *g.broadcast(*values))


def _flatten(g: "GraphContext", x: Value, axis: int = 1) -> Value | None:
    return None if x.is_floating else g.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


def _upsample(
    g: "GraphContext", x: Value, factors: Value | None = None, mode: str = "nearest", **_: Any
) -> Value | None:
    return None if factors is None else g.op("Upsample", x, scales_f=g.require_constant(factors), mode_s=mode)


_ADAPTERS: dict[str, Callable[..., Value | None]] = {
    "Expand": _expand,
    "ConstantOfShape": constant_of_shape,
    "Where": where,
    "IsNaN": is_nan,
    "Sign": sign,
    "Less": functools.partial(_order, False),
    "Greater": functools.partial(_order, True),
    "Flatten": _flatten,
    "Upsample": _upsample,
    **{op_type: functools.partial(_extreme, op_type) for op_type in ("Max", "Min", "Sum", "Mean")},
}
