"""Index tensors for Gather and Scatter: coordinates along an axis, flat offsets, and the positions of a mask."""

from collections.abc import Sequence

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.values import Value


def along(g: Builder, shape: Sequence[Size], dim: int) -> Value:
    """Each element's coordinate on one axis, in a tensor that broadcasts to `shape`."""
    axis = axis_of(len(shape), dim)
    return lined_up(g, g.arange(shape[axis]), len(shape), axis)


def lined_up(g: Builder, vector: Value, rank: int, axis: int) -> Value:
    """`vector`, ready to broadcast along `axis` of a tensor of that rank."""
    return g.unsqueeze(vector, range(1, rank - axis))


def true_positions(g: Builder, mask: Value) -> Value:
    """Where the flattened `mask` is true, as a vector."""
    if mask.const is not None:
        return g.constant(mask.const.flatten().nonzero()[:, 0])
    return g.squeeze(g.op("NonZero", g.flatten(mask)), [0])


def flat_positions(g: Builder, shape: Sequence[Size], axis: int, index: Value) -> Value:
    """Where the elements that `torch.gather` reads with `index` lie in a flattened tensor of `shape`."""
    strides = [dims.product(shape[other + 1 :]) for other in range(len(shape))]
    positions = g.scale(g.cast(index, torch.int64), strides[axis])
    for other, stride in enumerate(strides):
        if other != axis and index.shape[other] != 1:
            positions = positions + g.scale(along(g, index.shape, other), stride)
    return g.assume_shape(positions, index.shape)


def gather_elements(g: Builder, x: Value, axis: int, index: Value) -> Value:
    """`torch.gather` for tensors of at least one axis."""
    if g.has("GatherElements"):
        return g.op("GatherElements", x, index, axis_i=axis)
    return g.op("Gather", g.flatten(x), flat_positions(g, x.shape, axis, index))


def with_axis(g: Builder, x: Value) -> Value:
    """PyTorch lets most operators with a `dim` treat a 0-d tensor as a vector of one."""
    return x if x.rank else g.unsqueeze(x, [0])
