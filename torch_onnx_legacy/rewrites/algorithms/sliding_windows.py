"""What convolution, pooling and Fold share: window attributes, and windows read by Gather where no ONNX layer fits."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.accumulation import total
from torch_onnx_legacy.tensors.dtypes import compute_dtype

T = TypeVar("T")


def per_axis(values: Sequence[T], count: int) -> list[T]:
    """PyTorch takes one number for all spatial axes."""
    return list(values) * count if len(values) == 1 else list(values)


def has_native_layers(x: Value) -> bool:
    """Runtimes have ONNX's convolutions, pools and samplers for float32 and narrower floats only."""
    return compute_dtype(x.dtype) == torch.float32


def with_batch_axis(function: Callable[..., Any], rank: int, g: Builder, x: Value, *args: Any) -> Any:
    # The layer needs `x` to have `rank` axes, of which PyTorch lets it lack the first. A global average pool takes any
    # number of axes before the pooled ones.
    if x.rank == rank:
        return function(g, x, *args)
    if (spare := x.rank - rank) > 0:
        result = function(g, g.flatten(x, 0, spare), *args)
        return g.reshape(result, [*x.shape[: spare + 1], *result.shape[1:]])
    added = range(-spare)
    result = function(g, g.unsqueeze(x, added), *args)
    return g.squeeze(result, added) if isinstance(result, Value) else [g.squeeze(item, added) for item in result]


@dataclasses.dataclass(frozen=True)
class Slide:
    """A window's way along one axis."""

    size: Size
    width: Size
    stride: Size
    before: Size
    after: Size
    dilation: Size

    @property
    def reach(self) -> Size:
        return (self.width - 1) * self.dilation + 1

    @property
    def count(self) -> Size:
        return (self.size + self.before + self.after - self.reach) // self.stride + 1

    def in_ceil_mode(self) -> "Slide":
        """With the further padding at the end with which rounding down gives the windows of `ceil_mode`."""
        more = dims.minimum(self.stride - 1, self.reach - 1 - self.before)  # A window may not start in the padding.
        if dims.is_static(vars(self).values()):
            needed = -(self.size + self.before + self.after - self.reach) % self.stride
            more = needed if needed <= more else 0
        return dataclasses.replace(self, after=self.after + more)

    def positions(self, g: Builder) -> Value:
        """[width, count]: where each tap of each window lies. Those in the padding are out of range."""
        dims.assume_at_least(self.count, 1)
        taps = g.scale(g.arange(self.width), self.dilation) - self.before
        return g.unsqueeze(taps, [1]) + g.scale(g.arange(self.count), self.stride)


def slides(sizes: Sequence[Size], kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Slide]:
    columns = (per_axis(values, len(sizes)) for values in (kernel, stride or kernel, padding, dilation))
    return [Slide(size, width, step, pad, pad, gap) for size, width, step, pad, gap in zip(sizes, *columns)]


def window_attributes(axes: Sequence[Slide]) -> dict[str, Any]:
    return {
        "kernel_shape_i": [axis.width for axis in axes],
        "strides_i": [axis.stride for axis in axes],
        "pads_i": [axis.before for axis in axes] + [axis.after for axis in axes],
    }


def is_within(positions: Value, size: Size) -> Value:
    return (positions > -1) & (positions < size)


def gather_or_fill(g: Builder, x: Value, axis: int, positions: Value, is_valid: Value, fill: Any = 0) -> Value:
    """`x` at `positions` along `axis`, and `fill` where they are not valid.

    Those read a slot behind the end: a weight of zero would let an infinity in `x` turn into NaN.
    """
    if is_valid.const is None or not bool(is_valid.const.all()):
        positions = g.op("Where", is_valid, positions, x.shape[axis])
        x = g.concat([x, g.full([*x.shape[:axis], 1, *x.shape[axis + 1 :]], fill, x.dtype)], axis)
    return g.op("Gather", x, positions, axis_i=axis)


def sum_along(g: Builder, x: Value, axis: int) -> Value:
    return g.squeeze(x, [axis]) if x.shape[axis] == 1 else g.cast(total(g, x, [axis]), x.dtype)


def outer(g: Builder, op_type: str, factors: Sequence[Value]) -> Value:
    """Combine tensors so that each keeps its own axes, in order."""
    return functools.reduce(lambda a, b: g.op(op_type, g.unsqueeze(a, range(a.rank, a.rank + b.rank)), b), factors)


def patches(g: Builder, x: Value, axes: Sequence[Slide]) -> Value:
    """[N, C, *sizes] -> [N, C, *widths, *counts], with zeros in the padding."""
    for index, axis in enumerate(axes):
        positions = axis.positions(g)
        is_valid = g.constant(True) if axis.before == axis.after == 0 else is_within(positions, axis.size)
        x = gather_or_fill(g, x, 2 + 2 * index, positions, is_valid)
    return g.transpose(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])


def overlap_add(g: Builder, x: Value, axes: Sequence[Slide]) -> Value:
    """[N, C, *widths, *counts] -> [N, C, *sizes]: the sum of all taps that fall on each position."""
    x = g.transpose(x, [0, 1, *(2 + index + half for index in range(len(axes)) for half in (0, len(axes)))])
    for index, axis in enumerate(axes, 2):
        sources = _sources(g, axis, x.shape[index + 1])
        x = sum_along(g, gather_or_fill(g, g.flatten(x, index, index + 1), index, *sources), index)
    return x


def _sources(g: Builder, axis: Slide, count: Size) -> tuple[Value, Value]:
    """For each position, the taps that may fall on it as indices into [width * count], and which of them do."""
    places = g.arange(axis.size) + axis.before
    overlaps = int(dims.ceil_divide(axis.reach, axis.stride))
    if overlaps < axis.width:  # Try each window that covers the position, or each tap: whichever are fewer.
        offsets = g.unsqueeze(g.arange(overlaps) * axis.stride, [1]) + g.op("Mod", places, axis.stride)
    else:
        offsets = g.unsqueeze(g.arange(axis.width) * axis.dilation, [1])
    taps, windows = offsets / axis.dilation, (places - offsets) / axis.stride
    hits = g.op("Equal", windows * axis.stride + taps * axis.dilation, places)
    return taps * count + windows, hits & (taps < axis.width) & is_within(windows, count)
