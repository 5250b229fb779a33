"""Gives convolutions and pools explicit padding, and does without the options that their later versions brought."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import Slide, window_attributes
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import compute_dtype, limits


def _slides(g: Builder, x: Value, kernel: Sequence[Size], given: dict[str, Any]) -> list[Slide]:
    """`auto_pad` becomes padding, which with a stride follows a dynamic size."""
    count, auto_pad = len(kernel), given.get("auto_pad", "NOTSET")
    strides, dilations = (given.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = (given.get("pads") if auto_pad == "NOTSET" else None) or [0] * 2 * count
    sizes = x.shape[2:] if x.has_rank else [g.store.symbol().dim() for _ in kernel]
    axes = list(map(Slide, sizes, kernel, strides, pads, pads[count:], dilations))
    return [_same(axis, auto_pad == "SAME_UPPER") for axis in axes] if auto_pad.startswith("SAME") else axes


def _same(axis: Slide, more_at_end: bool) -> Slide:
    both = dims.maximum((dims.ceil_divide(axis.size, axis.stride) - 1) * axis.stride + axis.reach - axis.size, 0)
    before = both // 2 if more_at_end else both - both // 2
    return dataclasses.replace(axis, before=before, after=both - before)


def _is_fixed(axes: Sequence[Slide]) -> bool:
    return all(dims.is_static((axis.before, axis.after, axis.width)) for axis in axes)


def _padded(g: Builder, x: Value, axes: Sequence[Slide], fill: Any) -> tuple[Value, list[Slide]]:
    x = g.pad(x, [0, 0, *(axis.before for axis in axes)], [0, 0, *(axis.after for axis in axes)], fill=fill)
    return x, [dataclasses.replace(axis, size=size, before=0, after=0) for axis, size in zip(axes, x.shape[2:])]


def _rounded_up(axes: Sequence[Slide]) -> list[Slide]:
    """With the further padding with which rounding down gives the windows of `ceil_mode`.

    No window starts in the padding at the end. Opset 22 says so, and ONNX Runtime does so at every opset.
    """
    result = []
    for axis in axes:
        more = dims.maximum(dims.minimum(axis.stride - 1, axis.reach - 1 - axis.after), 0)
        if isinstance(needed := -(axis.size + axis.before + axis.after - axis.reach) % axis.stride, int):
            more = needed if dims.at_least(more, needed) else 0
        result.append(dataclasses.replace(axis, after=axis.after + more))
    return result


@rule("Conv", When.OTHER_VERSION)
def _convolution(g: Builder, x: Value, weight: Value, bias: Any = None, **given: Any) -> Value | None:
    axes = _slides(g, x, weight.shape[2:], given)
    if not _is_fixed(axes):
        return None
    dilations = [axis.dilation for axis in axes]
    return g.op("Conv", x, weight, bias, dilations_i=dilations, group_i=given["group"], **window_attributes(axes))


@rule("MaxPool", When.OTHER_VERSION)
def _max_pool(g: Builder, x: Value, *, node: NodeSpec, kernel_shape: Sequence[int], **given: Any) -> Any:
    axes = _slides(g, x, kernel_shape, given)
    axes = _rounded_up(axes) if given.get("ceil_mode") and given["auto_pad"] == "NOTSET" else axes
    dilations = [axis.dilation for axis in axes] if any(axis.dilation != 1 for axis in axes) else None
    if not _is_fixed(axes) or (dilations and g.opset < 10) or (node.outputs > 1 and g.opset < 8):
        return None
    if any(max(axis.before, axis.after) >= axis.width for axis in axes):  # ONNX Runtime rejects such padding.
        if node.outputs > 1:
            return None
        x, axes = _padded(g, x, axes, limits(x.dtype)[0])
    options = {"dilations_i": dilations, "storage_order_i": given.get("storage_order") or None}
    return g.op("MaxPool", x, outputs=node.outputs, **options, **window_attributes(axes))


@rule("AveragePool", When.OTHER_VERSION)
def _average_pool(g: Builder, x: Value, kernel_shape: Sequence[int], count_include_pad: int = 0, **given: Any) -> Any:
    own = _slides(g, x, kernel_shape, given)
    axes = _rounded_up(own) if given.get("ceil_mode") and given["auto_pad"] == "NOTSET" else own
    if not _is_fixed(axes):
        return None
    if count_include_pad and axes != own and any(axis.dilation != 1 for axis in axes):
        if g.opset >= 19:
            return None
        refuse("ONNX's own tests and ONNX Runtime differ on how a dilated window counts what ceil_mode adds.")
    if count_include_pad and axes != own:  # Only the node's own padding counts.
        x, padded = _padded(g, x, own, 0)
        axes = [dataclasses.replace(new, after=a.after - b.after) for new, a, b in zip(padded, axes, own)]
        count_include_pad = 0
    if all(axis.dilation == 1 for axis in axes):
        counts_padding = count_include_pad and any(axis.before or axis.after for axis in axes)
        return g.op("AveragePool", x, count_include_pad_i=1 if counts_padding else None, **window_attributes(axes))
    if count_include_pad:
        return _window_sums(g, x, axes) / math.prod(kernel_shape)
    return _window_sums(g, x, axes) / _window_sums(g, g.full([1, 1, *x.shape[2:]], 1, x.dtype), axes)


@rule("LpPool", When.OTHER_VERSION)
def _norm_pool(g: Builder, x: Value, kernel_shape: Sequence[int], p: float, **given: Any) -> Value | None:
    axes = _slides(g, x, kernel_shape, given)
    if not given.get("ceil_mode") and all(axis.dilation == 1 for axis in axes) and g.has("LpPool"):
        return g.op("LpPool", x, p_i=p, **window_attributes(axes)) if _is_fixed(axes) and p == int(p) else None
    axes = _rounded_up(axes) if given.get("ceil_mode") else axes
    powers = g.op("Pow", g.op("Abs", g.cast(x, compute_dtype(x.dtype))), p)
    return g.cast(g.op("Pow", _window_sums(g, powers, axes), 1 / p), x.dtype)


@rule("MaxUnpool", When.OTHER_VERSION)
def _unpool_of_any_rank(g: Builder, x: Value, indices: Value, shape: Any = None, **given: Any) -> Value | None:
    """ONNX Runtime has it for up to three spatial axes."""
    return _unpool(g, x, indices, shape, **given) if x.rank > 5 else None


@rule("MaxUnpool")
def _unpool(
    g: Builder, x: Value, indices: Value, shape: Any = None, *, kernel_shape: Sequence[int], **given: Any
) -> Value | None:
    if shape is not None:
        return None
    axes = _slides(g, x, kernel_shape, given)
    sizes = [*x.shape[:2], *((a.size - 1) * a.stride + a.width - a.before - a.after for a in axes)]
    blank = g.full([dims.product(sizes)], 0, x.dtype)
    return g.reshape(g.op("ScatterElements", blank, g.flatten(indices), g.flatten(x), axis_i=0), sizes)


def _window_sums(g: Builder, x: Value, axes: Sequence[Slide]) -> Value:
    """Each channel is convolved with ones, as an image of its own."""
    ones = g.full([1, 1, *(axis.width for axis in axes)], 1, x.dtype)
    images = g.reshape(x, [x.shape[0] * x.shape[1], 1, *x.shape[2:]])
    sums = g.op("Conv", images, ones, dilations_i=[axis.dilation for axis in axes], **window_attributes(axes))
    return g.reshape(sums, [*x.shape[:2], *sums.shape[2:]])
