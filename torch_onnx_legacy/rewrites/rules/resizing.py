"""Rules for the operators that read an image between its pixels: `Resize`, `GridSample` and `RoiAlign`."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.algorithms.roi_alignment import align, align_half_pixel
from torch_onnx_legacy.rewrites.algorithms.sampling import cubic, grid_samples, sampled
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import is_within
from torch_onnx_legacy.rewrites.operands import ints, with_shortcuts
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import compute_dtype


@dataclasses.dataclass(frozen=True)
class _Sampling:
    """The attributes of the newest `Resize`."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0
    axes: Sequence[int] | None = None
    keep_aspect_ratio_policy: str = "stretch"

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"


_BEFORE_OPSET_11 = _Sampling(coordinate_transformation_mode="asymmetric", nearest_mode="as_before_opset_11")


@dataclasses.dataclass(frozen=True)
class _Axis:
    before: Size
    after: Size
    scale: Value
    region: tuple[Value, Value] | None


def _in_newest_form(g: Builder, node: NodeSpec) -> tuple[Value, Any, Any, Any, _Sampling]:
    """The image, the region, the scales and the sizes, with None for those that are empty, and the attributes."""
    given = dict(node.attributes)
    if node.op_type == "Resize" and (node.opset or g.opset) >= 11:
        operands = (node.input(index) for index in (1, 2, 3))
        region, scales, sizes = (x if x is None or not x.has_rank or x.numel != 0 else None for x in operands)
        return node.inputs[0], region, scales, sizes, _Sampling(**given)
    factors = given.get("scales") or [1, 1, given.get("height_scale", 1), given.get("width_scale", 1)]
    scales = node.inputs[1] if len(node.inputs) > 1 else g.constant(list(factors), torch.float32)
    mode = given.get("mode", "nearest").removeprefix("bi")
    return node.inputs[0], None, scales, None, dataclasses.replace(_BEFORE_OPSET_11, mode=mode)


@rule("Resize Upsample", When.OTHER_VERSION)
def _resize_of_any_version(g: Builder, *_: Any, node: NodeSpec, **__: Any) -> Value | None:
    x, region, scales, sizes, how = _in_newest_form(g, node)
    result = _as_one_node(g, x, region, scales, sizes, how)
    if result is None:
        return _by_axis(g, x, region, scales, sizes, how)
    if x.has_rank and dims.is_static(x.shape) and scales is not None and scales.const is not None and not how.crops:
        axes = _axes(g, x, region, scales, sizes, how)
        g.assume_shape(result, [axes[index].after if index in axes else size for index, size in enumerate(x.shape)])
    return result


def _as_one_node(g: Builder, x: Value, region: Any, scales: Any, sizes: Any, how: _Sampling) -> Value | None:
    coordinates = how.coordinate_transformation_mode
    if how.nearest_mode == _BEFORE_OPSET_11.nearest_mode and how.mode == "nearest":
        if scales.const is None or bool((scales.const < 1).any()):
            return None
        how = dataclasses.replace(how, nearest_mode="floor")
    if how.antialias or how.keep_aspect_ratio_policy != "stretch" or coordinates == "half_pixel_symmetric":
        if g.opset < 19:
            return None
    elif how.axes is not None:
        chosen = [axis % x.rank for axis in how.axes]
        if sizes is not None:
            given = dict(zip(chosen, ints(g, sizes)))
            sizes = g.tensor([given.get(axis, size) for axis, size in enumerate(x.shape)], torch.int64)
        places = [chosen.index(axis) if axis in chosen else len(chosen) for axis in range(x.rank)]

        def for_all_axes(part: Value, fill: float) -> Value:
            return g.op("Gather", g.concat([part, g.constant([fill], part.dtype)], 0), places)

        scales = None if scales is None else for_all_axes(scales, 1)
        if how.crops:
            region = g.concat([*map(for_all_axes, g.split(region, [len(chosen)] * 2, 0), (0, 1))], 0)
        how = dataclasses.replace(how, axes=None)
    if coordinates == "tf_half_pixel_for_nn" and g.opset >= 13:
        return None
    if how.mode != "nearest" and "resize-of-images-only" in g.options.faults and x.rank != 4:
        return None
    if g.opset < 11:
        is_old = coordinates == "asymmetric" and (how.mode == "linear" or how.nearest_mode == "floor")
        if not is_old or how.mode == "cubic" or scales is None or scales.const is None or (scales.const < 1).any():
            return None
        return g.op("Resize" if g.opset == 10 else "Upsample", x, scales, mode_s=how.mode)
    unused = {"nearest_mode"} if how.mode != "nearest" else set()
    attributes = {
        name: value
        for name, value in vars(how).items()
        if name not in unused and (value != getattr(_Sampling, name) or name.endswith("mode"))
    }
    nothing = g.constant([], torch.float32) if g.opset < 13 else None
    inputs = [x, region if how.crops else nothing, nothing if scales is None else scales, sizes]
    return g.node("Resize", inputs, attributes, 1)[0]


@rule("Resize Upsample")
def _resize(g: Builder, *_: Any, node: NodeSpec, **__: Any) -> Value:
    return _by_axis(with_shortcuts(g), *_in_newest_form(g, node))


def _axes(g: Builder, x: Value, region: Any, scales: Any, sizes: Any, how: _Sampling) -> dict[int, _Axis]:
    chosen = [axis % x.rank for axis in how.axes or range(x.rank)]
    before = [x.shape[axis] for axis in chosen]
    lengths = [g.tensor(size, torch.float32) for size in before]
    if sizes is None:
        if how.crops:
            refuse("It crops and resizes by scales, for which runtimes differ on the result's size. Give it sizes.")
        factors = [g.gather(scales, 0, index) for index in range(len(chosen))]
        after = [_scaled(g, size, factor) for size, factor in zip(before, factors)]
    else:
        after = list(ints(g, sizes))
        factors = [
            g.constant(1.0) if a == b else g.tensor(a, torch.float32) / n for a, b, n in zip(after, before, lengths)
        ]
        if how.keep_aspect_ratio_policy != "stretch":
            factors = [g.op("Min" if how.keep_aspect_ratio_policy == "not_larger" else "Max", *factors)] * len(chosen)
            after = [g.as_size(g.cast(factors[0] * length + 0.5, torch.int64)) for length in lengths]
    axes = {}
    for index, axis in enumerate(chosen):
        dims.assume_at_least(after[index], 0)
        ends = [g.cast(g.gather(region, 0, index + half), torch.float32) for half in (0, len(chosen)) if how.crops]
        axes[axis] = _Axis(before[index], after[index], factors[index], (ends[0], ends[1]) if ends else None)
    return axes


def _scaled(g: Builder, size: Size, factor: Value) -> Size:
    if factor.const is not None and (whole := factor.const.item()) == int(whole):
        return size * int(whole)
    return g.as_size(g.cast(g.tensor(size, torch.float32) * factor, torch.int64))


def _by_axis(g: Builder, x: Value, region: Any, scales: Any, sizes: Any, how: _Sampling) -> Value:
    if how.mode != "nearest" and not x.is_floating:
        refuse("It interpolates integers, which runtimes round in different ways. Cast to float32 first.")
    result, outside = x if how.mode == "nearest" else g.cast(x, compute_dtype(x.dtype)), []
    for index, axis in reversed(_axes(g, x, region, scales, sizes, how).items()):
        if axis.scale.const is not None and axis.scale.const.item() == 1 and not how.crops:
            continue
        positions = _positions(g, axis, how.coordinate_transformation_mode)
        if how.crops:
            outside.append(
                g.along((positions < 0) | (positions > g.tensor(axis.before - 1, torch.float32)), index, x.rank)
            )
        if how.mode == "nearest":
            picks = g.clip(g.cast(_rounded(g, positions, axis, how.nearest_mode), torch.int64), 0, axis.before - 1)
            result = g.op("Gather", result, picks, axis_i=index)
        elif how.antialias or how.exclude_outside:
            result = _filtered(g, result, index, positions, axis, how)
        else:
            result = sampled(g, result, index, g.cast(positions, result.dtype), how.mode, how.cubic_coeff_a)
    if outside:
        result = g.op("Where", functools.reduce(operator.or_, outside), how.extrapolation_value, result)
    return g.cast(result, x.dtype)


def _positions(g: Builder, axis: _Axis, coordinates: str) -> Value:
    """Where in the input each output lies, in float32 as runtimes compute it."""
    outputs = g.cast(g.arange(axis.after), torch.float32)
    before, after = (g.tensor(size, torch.float32) for size in (axis.before, axis.after))
    if axis.region is not None:
        start, end = axis.region
        spread = start * (before - 1) + outputs * (end - start) * (before - 1) / (after - 1)
        return g.op("Where", after > 1, spread, 0.5 * (start + end) * (before - 1))
    if coordinates == "align_corners":
        return outputs * (before - 1) / g.op("Max", after - 1, 1)
    if coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        return (outputs if coordinates == "asymmetric" else outputs + 0.5) / axis.scale
    centred = (outputs + 0.5) / axis.scale - 0.5
    if coordinates == "half_pixel_symmetric":
        return centred + before / 2 * (1 - after / (axis.scale * before))
    return g.op("Where", after > 1, centred, 0) if coordinates == "pytorch_half_pixel" else centred


def _rounded(g: Builder, positions: Value, axis: _Axis, nearest_mode: str) -> Value:
    if nearest_mode == _BEFORE_OPSET_11.nearest_mode:  # As ONNX Runtime does. The specification is silent.
        return g.op("Where", axis.scale < 1, g.op("Ceil", positions), g.op("Floor", positions))
    if nearest_mode == "round_prefer_floor":
        return g.op("Ceil", positions - 0.5)
    return g.op(
        "Ceil" if nearest_mode == "ceil" else "Floor", positions + 0.5 if "round" in nearest_mode else positions
    )


def _filtered(g: Builder, x: Value, index: int, positions: Value, axis: _Axis, how: _Sampling) -> Value:
    """With weights that add up to 1. To shrink without aliasing, the kernel is stretched."""
    radius = 1 if how.mode == "linear" else 2
    density = g.op("Min", axis.scale, 1) if how.antialias else g.constant(1.0)
    reach = g.as_size(g.cast(g.op("Ceil", radius / density), torch.int64))
    taps = g.unsqueeze(g.arange(2 * reach) - (reach - 1), [1]) + g.cast(g.op("Floor", positions), torch.int64)
    distances = g.op("Abs", g.cast(taps, torch.float32) - positions) * density
    counts = (distances < radius) & is_within(taps, axis.before) if how.exclude_outside else distances < radius
    weights = g.op(
        "Where", counts, 1 - distances if how.mode == "linear" else cubic(g, distances, how.cubic_coeff_a), 0
    )
    weights = g.cast(weights / g.reduce("ReduceSum", weights, [0]), x.dtype)
    terms = g.op("Gather", x, g.clip(taps, 0, axis.before - 1), axis_i=index)
    return g.reduce("ReduceSum", terms * g.unsqueeze(weights, range(2, x.rank + 1 - index)), [index])


@rule("GridSample", When.OTHER_VERSION)
def _grid_sample_of_any_version(g: Builder, x: Value, grid: Value, mode: str, **options: Any) -> Value:
    """Before opset 20 it takes only images, and its modes have other names."""
    mode = mode.removeprefix("bi")
    if g.opset < 20 and x.rank != 4:
        return _grid_sample(g, x, grid, mode, **options)
    name = mode if g.opset >= 20 or mode == "nearest" else f"bi{mode}"
    return g.assume_shape(
        g.node("GridSample", [x, grid], {"mode": name, **options}, 1)[0], [*x.shape[:2], *grid.shape[1:-1]]
    )


@rule("GridSample")
def _grid_sample(
    g: Builder, x: Value, grid: Value, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    dtype = torch.promote_types(compute_dtype(x.dtype), compute_dtype(grid.dtype))
    options: dict[str, Any] = {"mode": mode.removeprefix("bi"), "padding": padding_mode, "align": bool(align_corners)}
    return g.cast(grid_samples(with_shortcuts(g), g.cast(x, dtype), g.cast(grid, dtype), **options), x.dtype)


@rule("RoiAlign", When.OTHER_VERSION)
def _roi_align_of_any_version(
    g: Builder, x: Value, boxes: Value, images: Value, *, mode: str, spatial_scale: float, **given: Any
) -> Value | None:
    size, ratio = (given["output_height"], given["output_width"]), given["sampling_ratio"]
    coordinates = given.get("coordinate_transformation_mode", "output_half_pixel")
    if g.opset >= 16 or coordinates != "half_pixel":
        options = {"coordinate_transformation_mode_s": coordinates if g.opset >= 16 else None}
        return align(g, x, images, boxes, size, ratio, mode_s=mode, spatial_scale_f=spatial_scale, **options)
    return align_half_pixel(g, x, images, g.scale(boxes, spatial_scale), *size, ratio) if mode == "avg" else None
