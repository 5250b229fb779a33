"""Builds PyTorch's `reshape` from ONNX's `Reshape`, whose shape input reads differently.

To `Reshape` a 0 means "copy this axis", also when a dynamic size happens to be 0, and it cannot work out a -1 beside
an empty axis. Only opset 14 brings `allowzero`.
"""

from collections.abc import Sequence

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.shape_inference import reshaped
from torch_onnx_legacy.builder.shortcuts import merged_reshape
from torch_onnx_legacy.builder.values import Origin, Value, origin_of


def reshape(g: NodeBuilder, x: Value, shape: Sequence[Size], is_lean: bool = False) -> Value:
    """One size may be -1, and a 0 is an empty axis.

    If `is_lean`, the file may stop with an error where two axes that follow the inputs' are empty at once.
    """
    # A number from a tensor or an argument might itself be -1.
    signed = [
        size
        for size in shape
        if isinstance(size, Dim) and origin_of(size) is Origin.DATA and not dims.at_least(size, 0)
    ]
    for size in shape:
        if size not in signed:
            dims.assume_at_least(size, 0)
    target = reshaped(x.shape, shape)
    if target == x.shape:
        return x
    if 0 in target:
        return g.full(target, 0, x.dtype)
    if not signed and (merged := merged_reshape(g, "Reshape", x, target, shape)) is not None:
        return merged
    if dims.is_static(target):
        return g.store.assume_shape(g.op("Reshape", x, list(target)), target)
    spelled, risky = _spell_shape(x.shape, target, shape)
    if not risky:
        result = g.op("Reshape", x, spelled)
    elif g.opset >= 14:
        result = g.op("Reshape", x, list(target), allowzero_i=1)
    elif signed or -1 in shape or sum(not dims.at_least(size, 1) for size in target) < 2:
        result = _reshape_with_one_empty(g, x, spelled, risky)
    elif (result := _without_reshape(g, x, target)) is None:
        is_short = is_lean and not _has_several_counts(x.shape, target)
        result = _reshape_with_one_empty(g, x, spelled, risky) if is_short else _reshape_maybe_empty(g, x, target)
    return g.store.assume_shape(result, [None if size in signed else size for size in target])


def _without_reshape(g: NodeBuilder, x: Value, target: dims.Shape) -> Value | None:
    """Flatten, Squeeze and Unsqueeze read no sizes, so empty axes do not trouble them."""
    if not g.takes_shortcuts or not all(map(g.has, ("Flatten", "Squeeze", "Unsqueeze"))):
        return None
    for axis in range(x.rank + 1):
        if target == (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])):
            return g.op("Flatten", x, axis_i=axis)
    if [size for size in x.shape if size != 1] != [size for size in target if size != 1]:
        return None
    dropped, added = ([axis for axis, size in enumerate(sizes) if size == 1] for sizes in (x.shape, target))
    return g.unsqueeze(g.squeeze(x, dropped), added)


def _reshape_with_one_empty(g: NodeBuilder, x: Value, spelled: list[Size], risky: list[int]) -> Value:
    """A risky 0 becomes -1, in the whole vector at once, so that ONNX Runtime's optimizer leaves that alone."""
    vector, marks = g.tensor(spelled), [0 if axis in risky else -1 for axis in range(len(spelled))]
    return g.op("Reshape", x, vector - g.tensor(g.op("Equal", vector, marks), torch.int64))


def _reshape_maybe_empty(g: NodeBuilder, x: Value, target: dims.Shape) -> Value:
    """Empty axes are made with size 1, beside a spare last axis that is empty for them, and then expanded to 0."""
    vector = g.tensor(list(target))
    filled = vector + g.tensor(g.op("Equal", vector, 0), torch.int64)
    spare = g.op("Reshape", x, g.op("Concat", filled, [-1], axis_i=0))
    return g.op("Reshape", g.op("Expand", spare, [*target, 1]), vector)


def _spell_shape(have: dims.Shape, target: dims.Shape, given: Sequence[Size]) -> tuple[list[Size], list[int]]:
    """Reshape's shape input, and the axes where it is risky: a 0 at run time would copy an axis that is not empty."""
    spelled: list[Size] = [
        0 if isinstance(size, Dim) and axis < len(have) and have[axis] == size else size
        for axis, size in enumerate(target)
    ]
    dynamic = [axis for axis, size in enumerate(spelled) if isinstance(size, Dim)]
    may_be_empty = [axis for axis, size in enumerate(target) if not dims.at_least(size, 1)]
    if -1 in given and (axis := list(given).index(-1)) in dynamic:
        spelled[axis] = -1  # Eager PyTorch too rejects a -1 beside an empty axis.
        return spelled, []
    if len(dynamic) == 1 and set(may_be_empty) <= set(dynamic):
        spelled[dynamic[0]] = -1
        return spelled, []
    risky = [axis for axis in dynamic if axis in may_be_empty and not _empty_together(target[axis], have[axis:][:1])]
    if len(dynamic) == 1 and not risky and -1 not in given:
        # ONNX Runtime's optimizer makes -1 of a lone computed size, which fails beside an empty axis. So compute two.
        axis = next(axis for axis in may_be_empty if axis not in dynamic)
        spelled[axis] = target[axis]
    return spelled, risky


def _has_several_counts(have: dims.Shape, target: dims.Shape) -> bool:
    """Whether several sizes count something in the data, which may be nothing, and one cannot be copied from `have`."""
    counts = [
        axis
        for axis, size in enumerate(target)
        if not dims.at_least(size, 1) and any(not symbol.axes for symbol in dims.symbols_of(size))
    ]
    return len(counts) > 1 and not all(_empty_together(target[i], have[i:][:1]) for i in counts)


def _empty_together(size: Size, copied: Sequence[Size]) -> bool:
    """Whether `size` is 0 only when the size in `copied` is."""
    if not copied or not isinstance(size, Dim) or not isinstance(copied[0], Dim):
        return False
    if len(size.terms) > 1 or len(copied[0].terms) > 1:
        return False
    return {symbol for symbol in dims.symbols_of(size) if symbol.low < 1} <= set(dims.symbols_of(copied[0]))
