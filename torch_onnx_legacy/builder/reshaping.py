"""Builds PyTorch's `reshape` from ONNX's `Reshape`, whose shape input reads differently.

To `Reshape` a 0 means "copy this axis", also when a dynamic size happens to be 0, and it cannot work out a -1 beside
an empty axis. Only opset 14 brings `allowzero`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.shape_inference import reshaped
from torch_onnx_legacy.builder.shortcuts import merged_reshape
from torch_onnx_legacy.builder.values import Origin, Value, origin_of


def reshape(g: NodeBuilder, x: Value, shape: Sequence[Size]) -> Value:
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
    if g.opset < 14 and not signed and -1 not in shape and _has_several_counts(x.shape, target):
        return _reshape_maybe_empty(g, x, target)
    spelled, allow_zero = _spell_shape(g, x.shape, target, shape)
    result = g.op("Reshape", x, spelled, allowzero_i=1 if allow_zero else None)
    return g.store.assume_shape(result, [None if size in signed else size for size in target])


def _reshape_maybe_empty(g: NodeBuilder, x: Value, target: dims.Shape) -> Value:
    """Reshape can make one new empty axis, from a -1. Any further one is made with size 1, and expanded to 0."""
    spelled: list[Size] = []
    is_first: Size = 1
    for size in target:
        is_filled = 1 if dims.at_least(size, 1) else dims.minimum(size, 1)
        spelled.append(size + (1 - is_filled) * (1 - 2 * is_first))
        is_first = is_first * is_filled
    result = g.store.assume_shape(g.op("Reshape", x, spelled), [None] * len(target))
    return g.store.assume_shape(g.op("Expand", result, list(target)), target)


def _spell_shape(g: NodeBuilder, have: dims.Shape, target: dims.Shape, given: Sequence[Size]) -> tuple[Any, bool]:
    """Reshape's shape input, and whether it needs `allowzero`."""
    spelled: list[Any] = [
        0 if isinstance(size, Dim) and axis < len(have) and have[axis] == size else size
        for axis, size in enumerate(target)
    ]
    dynamic = [axis for axis, size in enumerate(spelled) if isinstance(size, Dim)]
    if -1 in given and (axis := list(given).index(-1)) in dynamic:
        spelled[axis] = -1  # Eager PyTorch too rejects a -1 beside an empty axis.
        dynamic.remove(axis)
    elif len(dynamic) == 1 and all(dims.at_least(s, 1) for i, s in enumerate(target) if i != dynamic[0]):
        spelled[dynamic.pop()] = -1
    # A 0 at run time does no harm if the axis that it would copy is empty too.
    risky = [i for i in dynamic if not dims.at_least(target[i], 1) and not _empty_together(target[i], have[i:][:1])]
    if risky and -1 not in spelled:
        if g.opset >= 14:
            return list(target), True
        # A risky 0 becomes -1, in the whole vector at once: ONNX Runtime's optimizer would replace a single
        # computed piece of a Concat with -1, which fails beside an empty axis.
        vector, marks = g.tensor(spelled), [0 if axis in risky else -1 for axis in range(len(spelled))]
        return vector - g.tensor(g.op("Equal", vector, marks), torch.int64), False
    return spelled, False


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
