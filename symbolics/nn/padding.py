"""`F.pad` in all its modes."""

import functools
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic


def _by_axis(x: Value, amounts: list[Size]) -> tuple[list[Size], list[Size]]:
    """PyTorch lists the last axis first."""
    unpadded: list[Size] = [0] * (x.rank - len(amounts) // 2)
    return unpadded + amounts[0::2][::-1], unpadded + amounts[1::2][::-1]


def _crop(g: GraphContext, x: Value, before: list[Size], after: list[Size]) -> Value:
    """Apply the negative amounts."""
    for axis, amounts in enumerate(zip(before, after)):
        head, tail = (dims.maximum(-amount, 0) for amount in amounts)
        x = g.narrow(x, axis, head, x.shape[axis] - head - tail)
    return x


def _pad(mode: str, g: GraphContext, x: Value, amounts: list[Size], fill: Any = 0) -> Value:
    before, after = _by_axis(x, amounts)
    shape = [size + head + tail for size, head, tail in zip(x.shape, before, after)]
    heads, tails = ([dims.maximum(amount, 0) for amount in side] for side in (before, after))
    padded = g.pad(x, heads, tails, mode, 0 if fill is None else fill)
    return g.assume_shape(_crop(g, padded, before, after), shape)


def _wrapped(g: GraphContext, size: Size, amount: Size, opposite: Size) -> Size:
    """How many elements wrap round to one end, of the `size` that is left after the opposite end has been cropped."""
    amount = dims.maximum(amount, 0)
    if dims.at_least(opposite, 0):
        return amount
    if not g.decide(dims.maximum(amount - size, 0), 0, "pads in a circle with what is left after cropping"):
        refuse("It pads in a circle with more than is left after cropping, which PyTorch leaves uninitialized.")
    return dims.minimum(amount, size)


def _pad_circular(g: GraphContext, x: Value, amounts: list[Size]) -> Value:
    before, after = _by_axis(x, amounts)
    x = _crop(g, x, before, after)
    for axis, both in enumerate(zip(before, after)):
        head, tail = (_wrapped(g, x.shape[axis], *amounts) for amounts in (both, both[::-1]))
        x = g.concat([g.narrow(x, axis, x.shape[axis] - head, head), x, g.narrow(x, axis, 0, tail)], axis)
    return x


@symbolic("aten::pad")
def pad(g: GraphContext, x: Value, amounts: list[Size], mode: str = "constant", fill: Any = None) -> Value:
    if mode == "circular":
        return _pad_circular(g, x, amounts)
    return _pad("edge" if mode == "replicate" else mode, g, x, amounts, fill)


symbolic("aten::constant_pad_nd")(functools.partial(_pad, "constant"))
symbolic(*(f"aten::reflection_pad{count}d" for count in (1, 2, 3)))(functools.partial(_pad, "reflect"))
symbolic(*(f"aten::replication_pad{count}d" for count in (1, 2, 3)))(functools.partial(_pad, "edge"))
