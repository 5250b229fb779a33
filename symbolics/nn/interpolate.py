"""`F.interpolate`: as ONNX's Resize where that samples at PyTorch's positions, otherwise axis by axis with Gather."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.lowering.compound import INTEGER_DTYPES
from torch_onnx_legacy.rewrites.algorithms.sampling import cubic, sampled
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import gather_or_fill
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype

_SMALL_IMAGE = 128  # The result's height plus its width.


@dataclasses.dataclass(frozen=True)
class _Axis:
    index: int
    before: Size
    after: Size
    factor: float | None
    """The caller's scale factor, which then sets the sampling positions in place of the sizes' ratio."""
    own_step: Value | None = None

    @property
    def whole_factor(self) -> int | None:
        ratio = self.after // self.before
        return ratio if isinstance(ratio, int) and self.before * ratio == self.after and self.follows_sizes else None

    @property
    def follows_sizes(self) -> bool:
        if self.factor is None or (self.factor == int(self.factor)):
            return True
        return isinstance(self.before, int) and self.before * self.factor == self.after

    def step(self, g: GraphContext, dtype: torch.dtype) -> Value:
        """The distance in the input between two outputs."""
        if self.own_step is not None:
            return self.own_step
        if self.factor is not None:
            return g.constant(1 / self.factor, dtype)
        return g.tensor(self.before, dtype) / g.tensor(self.after, dtype)

    def aligned_step(self, g: GraphContext, dtype: torch.dtype) -> Value:
        """The same with `align_corners`."""
        span = g.tensor(self.after - 1, dtype)
        return g.op("Where", span > 0, g.tensor(self.before - 1, dtype) / span, 0)


def _axes(g: GraphContext, x: Value, sizes: list[Size] | None, factors: tuple[Any, ...]) -> list[_Axis]:
    """`factors` is one list, or one optional number for each axis, by overload."""
    given = factors[0] if factors and isinstance(factors[0], list) else factors
    scales = g.require_constant([*given, None, None, None][: x.rank - 2])
    if sizes is None:
        sizes = [_scaled(g, size, scale) for size, scale in zip(x.shape[2:], scales)]
    return [_Axis(axis, x.shape[axis], size, scale) for axis, (size, scale) in enumerate(zip(sizes, scales), 2)]


def _scaled(g: GraphContext, size: Size, scale: float) -> Size:
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator <= 1024:
        return size * numerator // denominator
    return g.call("number::trunc", g.call("number::mul", size, scale))


def _given_scales(g: GraphContext, axes: list[_Axis]) -> list[Any] | None:
    """The caller's scale factors, if Resize gets PyTorch's sizes from them, in float32 and in float64.

    Not for a target: many runtimes work the scales out anew from the sizes.
    """
    if g.options.target or g.opset < 11 or not all(a.factor and isinstance(a.before, int) for a in axes):
        return None
    scales = [np.float32(axis.factor) for axis in axes]
    for axis, scale in zip(axes, scales):
        sizes = {int(float(scale) * int(axis.before)), int(scale * np.float32(int(axis.before)))}
        if sizes != {axis.after} or (axis.after == axis.before and scale != 1):  # PyTorch copies such an axis.
            return None
    return scales


def _resize(g: GraphContext, x: Value, axes: list[_Axis], given: list[Any] | None = None, **attributes: Any) -> Value:
    factors, shape = [axis.whole_factor for axis in axes], [*x.shape[:2], *(axis.after for axis in axes)]
    nothing = g.constant([], torch.float32) if g.opset < 13 else None
    are_exact = all(a.follows_sizes and a.factor and float(np.float32(a.factor)) == a.factor for a in axes)
    if None in factors and are_exact and not isinstance(x.shape[0], int):  # The sizes would take nodes to compute.
        given = _given_scales(g, axes)
    if given is not None:
        scales = g.constant([1, 1, *map(float, given)], torch.float32)
        return g.assume_shape(g.op("Resize", x, nothing, scales, **attributes), shape)
    if None in factors:
        return g.op("Resize", x, nothing, nothing, shape, **attributes)
    scales = g.constant([1, 1, *factors], torch.float32)
    if g.opset >= 11:
        return g.op("Resize", x, nothing, scales, **attributes)
    return g.op("Resize" if g.opset == 10 else "Upsample", x, scales, mode_s="nearest")


def _nearest(offset: float, g: GraphContext, x: Value, sizes: list[Size] | None, *factors: Any) -> Value:
    axes = _axes(g, x, sizes, factors)
    if all(axis.whole_factor == 1 for axis in axes):
        return x
    if g.example and g.example.dtype in INTEGER_DTYPES:
        axes = [_with_copy_rule(g, axis, axes) for axis in axes]
    elif not offset:
        axes = [_with_whole_factor_rule(g, axis, axes) for axis in axes]
    is_native = g.has("Resize" if g.opset >= 10 else "Upsample") and x.dtype != torch.float64
    attributes = {"mode_s": "nearest", "coordinate_transformation_mode_s": "asymmetric", "nearest_mode_s": "floor"}
    if is_native and all(_resize_picks_alike(g, axis, offset) for axis in axes):
        return _resize(g, x, axes, None, **attributes)
    given = _given_scales(g, axes) if is_native else None
    if given and all(_resize_picks_alike(g, axis, offset, scale) for axis, scale in zip(axes, given)):
        return _resize(g, x, axes, given, **attributes)
    for axis in axes:
        if axis.whole_factor != 1:
            x = g.op("Gather", x, _nearest_positions(g, axis, offset), axis_i=axis.index)
    return x


def _with_whole_factor_rule(g: GraphContext, axis: _Axis, axes: list[_Axis]) -> _Axis:
    """PyTorch's kernel for channels-last and small images ignores the scale factor if a size stays or doubles."""
    if len(axes) == 1 or axis.factor is None or axis.follows_sizes or not 1 < axis.factor < 3:
        return axis
    whole = int(axis.factor)
    applies = g.tensor(g.call("number::eq", axis.after, axis.before * whole))
    if not _has_many_channels_last(g):
        if len(axes) == 3:
            return axis
        applies &= g.tensor(g.call("number::le", axes[0].after + axes[1].after, _SMALL_IMAGE))
    return dataclasses.replace(axis, own_step=g.op("Where", applies, g.constant(1 / whole), 1 / axis.factor))


def _with_copy_rule(g: GraphContext, axis: _Axis, axes: list[_Axis]) -> _Axis:
    """PyTorch's kernel for quantized tensors ignores the scale factors if all sizes stay."""
    if axis.factor is None or axis.follows_sizes or not 1 < axis.factor < 2:
        return axis
    stays = functools.reduce(Value.__and__, (g.tensor(g.call("number::eq", a.after, a.before)) for a in axes))
    return dataclasses.replace(axis, own_step=g.op("Where", stays, g.constant(1.0), 1 / axis.factor))


def _has_many_channels_last(g: GraphContext) -> bool:
    if g.example is None or len(g.example.sizes) < 4 or g.example.sizes[1] <= 3:
        return False
    return torch.empty_strided(g.example.sizes, g.example.strides, device="meta").movedim(1, -1).is_contiguous()


def _nearest_positions(g: GraphContext, axis: _Axis, offset: float) -> Value:
    outputs = g.cast(g.arange(axis.after), torch.float32)
    positions = g.cast((outputs + offset if offset else outputs) * axis.step(g, torch.float32), torch.int64)
    return g.op("Min", positions, axis.before - 1)


def _resize_picks_alike(g: GraphContext, axis: _Axis, offset: float, scale: Any = None) -> bool:
    """PyTorch multiplies by a float32 step and runtimes divide by its inverse, which can round to other elements."""
    if not isinstance(axis.before, int) or not isinstance(axis.after, int):
        return axis.whole_factor in range(1, 33)
    if axis.whole_factor is None and g.opset < 11:
        return False
    wanted, outputs = _nearest_positions(g, axis, offset).const, np.arange(axis.after)
    rounded = outputs.astype(np.float32) / (scale or np.float32(axis.after) / np.float32(axis.before))
    exact = (outputs / float(scale)).astype(np.int64) if scale else outputs * axis.before // axis.after
    picks = (rounded.astype(np.int64), exact)
    return wanted is not None and all(wanted.tolist() == pick.tolist() for pick in picks)


def _smooth(
    mode: str, g: GraphContext, x: Value, sizes: list[Size] | None, align_corners: bool, *factors: Any
) -> Value:
    """Floating types only."""
    axes = _axes(g, x, sizes, factors)
    if all(axis.whole_factor == 1 for axis in axes):
        return x
    is_plain = align_corners or all(axis.follows_sizes for axis in axes)
    given = None if is_plain else _given_scales(g, axes)
    is_plain = (is_plain or given is not None) and (x.rank == 4 or "resize-of-images-only" not in g.options.faults)
    if is_plain and g.opset >= 11 and g.has("Resize") and compute_dtype(x.dtype) == torch.float32:
        coordinates = "align_corners" if align_corners else "half_pixel"
        return _resize(g, x, axes, given, mode_s=mode, coordinate_transformation_mode_s=coordinates)
    result = _as_floats(g, x)
    for axis in reversed(axes):
        result = result if axis.whole_factor == 1 else _interpolate_axis(g, result, axis, mode, align_corners)
    return g.cast(result, x.dtype)


def _as_floats(g: GraphContext, x: Value) -> Value:
    if not x.is_floating:
        refuse("PyTorch interpolates integers in fixed point, which ONNX has no form for. Cast to float32 first.")
    return g.cast(x, compute_dtype(x.dtype))


def _interpolate_axis(g: GraphContext, x: Value, axis: _Axis, mode: str, align_corners: bool) -> Value:
    outputs = g.cast(g.arange(axis.after), x.dtype)
    if align_corners:
        positions = outputs * axis.aligned_step(g, x.dtype)
    else:
        positions = (outputs + 0.5) * axis.step(g, x.dtype) - 0.5
    if mode == "linear":
        if not axis.follows_sizes:  # PyTorch copies an axis whose size stays the same.
            positions = g.op("Where", g.tensor(g.call("number::eq", axis.before, axis.after)), outputs, positions)
        positions = g.op("Max", positions, 0)
    return sampled(g, x, axis.index, positions, mode)


def _sinc(g: GraphContext, t: Value) -> Value:
    return g.op("Where", t > 0, g.op("Sin", t * math.pi) / (t * math.pi), 1)


# Each filter's radius, and its value at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[GraphContext, Value], Value]]] = {
    "bilinear": (1, lambda g, t: 1 - t),
    "bicubic": (2, lambda g, t: cubic(g, t, -0.5)),
    "lanczos": (3, lambda g, t: _sinc(g, t) * _sinc(g, t / 3)),
}


def _antialiased(
    mode: str, g: GraphContext, x: Value, sizes: list[Size] | None, align_corners: bool, *factors: Any
) -> Value:
    """`F.interpolate` with `antialias=True`. Floating types only. Built from Gather at every opset, never Resize."""
    result = _as_floats(g, x)
    for axis in reversed(_axes(g, x, sizes, factors)):
        result = result if axis.before == axis.after else _filter_axis(g, result, axis, mode, align_corners)
    return g.cast(result, x.dtype)


def _filter_axis(g: GraphContext, x: Value, axis: _Axis, mode: str, align_corners: bool) -> Value:
    radius, kernel = _FILTERS[mode]
    step = axis.aligned_step(g, x.dtype) if align_corners else axis.step(g, x.dtype)
    stretch = g.op("Max", step, 1)
    centres, support = (g.cast(g.arange(axis.after), x.dtype) + 0.5) * step, stretch * radius
    first = g.op("Max", g.cast(centres - support + 0.5, torch.int64), 0)
    end = g.op("Min", g.cast(centres + support + 0.5, torch.int64), axis.before)
    if not axis.follows_sizes and not align_corners:  # PyTorch copies an axis whose size stays the same.
        is_same = g.tensor(g.call("number::eq", axis.before, axis.after))
        outputs = g.arange(axis.after)
        first, end = g.op("Where", is_same, outputs, first), g.op("Where", is_same, outputs + 1, end)
        centres = g.op("Where", is_same, g.cast(outputs, x.dtype) + 0.5, centres)
    positions = g.unsqueeze(g.arange(g.as_size(g.reduce("ReduceMax", end - first))), [1]) + first
    inside = positions < end
    distances = g.op("Abs", (g.cast(positions, x.dtype) - centres + 0.5) / stretch)
    weights = g.op("Where", inside & (distances < radius), kernel(g, distances), 0)
    weights = g.unsqueeze(weights / g.reduce("ReduceSum", weights, [0]), range(2, x.rank + 1 - axis.index))
    return g.reduce("ReduceSum", gather_or_fill(g, x, axis.index, positions, inside) * weights, [axis.index])


for _mode in _FILTERS:
    symbolic(f"aten::_upsample_{_mode}2d_aa")(functools.partial(_antialiased, _mode))
for _count in (1, 2, 3):
    symbolic(f"aten::upsample_nearest{_count}d")(functools.partial(_nearest, 0.0))
    symbolic(f"aten::_upsample_nearest_exact{_count}d")(functools.partial(_nearest, 0.5))
symbolic("aten::upsample_linear1d", "aten::upsample_bilinear2d", "aten::upsample_trilinear3d")(
    functools.partial(_smooth, "linear")
)
symbolic("aten::upsample_bicubic2d")(functools.partial(_smooth, "cubic"))
