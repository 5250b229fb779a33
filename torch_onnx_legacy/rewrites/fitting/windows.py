"""Fits convolutions and pools: as those of one image, with their padding, groups and large windows taken apart."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.fitting.judging import result_shapes, target_of
from torch_onnx_legacy.rewrites.fitting.views import first_that_fits, fitting, sizes, view

_POOLS = "MaxPool AveragePool"
_MOST_PARTS = 64


@dataclasses.dataclass(frozen=True)
class _Window:
    """A node's attributes, with the defaults filled in."""

    op_type: str
    kernel_shape: Sequence[int]
    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]
    others: dict[str, Any]

    def __call__(self, g: Builder, *inputs: Value | None, **changes: Any) -> Value:
        own = {name: getattr(self, name) for name in ("kernel_shape", "strides", "pads", "dilations")}
        attributes = {name: x if isinstance(x, int) else tuple(x) for name, x in (own | self.others | changes).items()}
        if self.op_type in _POOLS.split() and set(attributes["dilations"]) == {1}:  # type: ignore[arg-type]
            del attributes["dilations"]
        return g.node(self.op_type, inputs, attributes, 1)[0]

    def padded(self, g: Builder, x: Value, mode: str = "constant") -> Value:
        return g.pad(x, [0, 0, *self.pads[: x.rank - 2]], [0, 0, *self.pads[x.rank - 2 :]], mode)


def _windowed(op_types: str) -> Any:
    """Registers a function of the builder, the window and the node's inputs."""

    def register(function: Any) -> Any:
        @fitting(op_types)
        def fit(g: Builder, x: Value, *weights: Any, node: NodeSpec, **attributes: Any) -> Value | None:
            if node.outputs > 1 or attributes.pop("ceil_mode", 0) or {"auto_pad", "output_shape"} & set(attributes):
                return None
            count, kernel = x.rank - 2, attributes.pop("kernel_shape", None) or sizes(weights[0])[2:]
            strides, dilations = (attributes.pop(name, [1] * count) for name in ("strides", "dilations"))
            window = _Window(
                node.op_type, kernel, strides, attributes.pop("pads", [0] * 2 * count), dilations, attributes
            )
            result = function(g, window, x, *weights)
            return None if result is None else view(g, result, result_shapes(g, node)[0])

        return function

    return register


@_windowed(f"Conv ConvTranspose {_POOLS}")
def _of_a_line(g: Builder, window: _Window, x: Value, *weights: Any) -> Value | None:
    if x.rank != 3:
        return None
    flat = [view(g, y, (*sizes(y)[:2], 1, sizes(y)[2])) for y in (x, *weights[:1])]
    changes = {name: [1, *getattr(window, name)] for name in ("kernel_shape", "strides", "dilations")}
    changes |= {"output_padding": [0, *window.others["output_padding"]]} if "output_padding" in window.others else {}
    return window(g, *flat, *weights[1:], **changes, pads=[0, window.pads[0], 0, window.pads[1]])


@_windowed(_POOLS)
def _of_one_image(g: Builder, window: _Window, x: Value) -> Value | None:
    return None if x.shape[0] == 1 else window(g, view(g, x, (1, math.prod(sizes(x)[:2]), *sizes(x)[2:])))


@_windowed(f"Conv {_POOLS}")
def _padded_first(g: Builder, window: _Window, x: Value, *weights: Any) -> Value | None:
    """Without dilation, a window that reaches into the padding holds the element at the edge, so that can fill it."""
    overhangs = any(width > size for width, size in zip(window.kernel_shape, sizes(x)[2:]))  # RKNN would fuse it back.
    if not any(window.pads) or (window.op_type == "MaxPool" and (max(window.dilations) > 1 or overhangs)):
        return None
    flat = {"pads": [0] * len(window.pads)} | ({"count_include_pad": 0} if window.op_type == "AveragePool" else {})
    result = window(g, window.padded(g, x, "edge" if window.op_type == "MaxPool" else "constant"), *weights, **flat)
    return _without_padding_counted(g, window, x, result)


def _without_padding_counted(g: Builder, window: _Window, x: Value, result: Value) -> Value:
    """Corrects means that have counted the padding as zeros, if the node does not."""
    if window.op_type != "AveragePool" or window.others.get("count_include_pad") or not any(window.pads):
        return result
    factors = torch.ones([1] * x.rank, dtype=torch.float64)
    for axis, (width, stride, before) in enumerate(zip(window.kernel_shape, window.strides, window.pads), 2):
        starts = torch.arange(sizes(result)[axis]) * stride - before
        counts = (starts + width).clamp(max=sizes(x)[axis]) - starts.clamp(min=0)
        factors = factors * (width / counts.double()).reshape([-1] + [1] * (x.rank - axis - 1))
    return result * g.constant(factors, x.dtype)


@_windowed(_POOLS)
def _in_two_pools(g: Builder, window: _Window, x: Value) -> Value | None:
    """The greatest of 9 is the greatest of 3 maxima of 7. A mean of 14, every 14, is a mean of 2 means of 7."""
    widest = target_of(g).limits.get(window.op_type, {}).get("kernel_shape", 7)
    if any(window.pads) or max(window.dilations) > 1 or max(window.kernel_shape) <= widest or widest == 1:
        return None
    while max(window.kernel_shape) > widest:
        axes = zip(window.kernel_shape, window.strides, sizes(x)[2:])
        steps = [k if k == size else math.gcd(k, stride) for k, stride, size in axes]
        blocks = [next(n for n in range(widest, 0, -1) if step % n == 0) for step in steps]
        if max(blocks) > 1:
            x = window(g, x, kernel_shape=blocks, strides=blocks)
            kernel, strides = (
                [max(n // b, 1) for n, b in zip(own, blocks)] for own in (window.kernel_shape, window.strides)
            )
        elif window.op_type == "MaxPool":
            first = [min(width, widest) for width in window.kernel_shape]
            x = window(g, x, kernel_shape=first, strides=[1] * len(first))
            kernel, strides = [width - own + 1 for width, own in zip(window.kernel_shape, first)], list(window.strides)
        else:
            return None
        window = dataclasses.replace(window, kernel_shape=kernel, strides=strides)
    return window(g, x)


@_windowed("AveragePool")
def _mean_by_convolution(g: Builder, window: _Window, x: Value) -> Value:
    channels = sizes(x)[1]
    weight = g.full([channels, 1, *window.kernel_shape], 1 / math.prod(window.kernel_shape), x.dtype)
    convolution = dataclasses.replace(window, op_type="Conv", others={"group": channels})
    return _without_padding_counted(g, window, x, convolution(g, x, weight))


@_windowed(_POOLS)
def _by_slices(g: Builder, window: _Window, x: Value) -> Value | None:
    """It takes many nodes, so it waits until the search has tried two other rules in a row."""
    if not g.fitting.depth or sum(window.kernel_shape) > _MOST_PARTS:
        return None
    if any(window.pads) and window.op_type != "MaxPool":
        return None
    count = x.rank - 2
    x = g.pad(x, [0, 0, *window.pads[:count]], [0, 0, *window.pads[count:]], fill=-math.inf)
    for axis, (width, stride, gap) in enumerate(zip(window.kernel_shape, window.strides, window.dilations), 2):
        reach = sizes(x)[axis] - (width - 1) * gap
        taps = [g.slice(x, axis, tap * gap, tap * gap + reach, stride) for tap in range(width)]
        x = functools.reduce(functools.partial(g.op, "Max" if window.op_type == "MaxPool" else "Add"), taps)
    return x if window.op_type == "MaxPool" else x * (1 / math.prod(window.kernel_shape))


@_windowed("ConvTranspose")
def _cropped_afterwards(g: Builder, window: _Window, x: Value, *weights: Any) -> Value | None:
    count, others = x.rank - 2, dict(window.others)
    ends = [pad - extra for pad, extra in zip(window.pads[count:], others.pop("output_padding", [0] * count))]
    if not any(window.pads) or min(ends) < 0:
        return None
    result = dataclasses.replace(window, others=others)(g, x, *weights, pads=[0] * 2 * count)
    for axis, (start, end) in enumerate(zip(window.pads, ends), 2):
        result = g.narrow(result, axis, start, result.shape[axis] - start - end)
    return result


@_windowed("Conv ConvTranspose")
def _image_by_image(g: Builder, window: _Window, x: Value, *weights: Any) -> Value | None:
    if not 1 < (batch := sizes(x)[0]) <= _MOST_PARTS:
        return None
    return g.concat([window(g, g.narrow(x, 0, index, 1), *weights) for index in range(batch)], 0)


@_windowed("Conv ConvTranspose")
def _in_fewer_groups(g: Builder, window: _Window, x: Value, *weights: Any) -> Value | None:
    groups = window.others.get("group", 1)

    def build(parts: int) -> Value:
        def part(y: Value, axis: int, index: int) -> Value:
            return g.narrow(y, axis, index * (sizes(y)[axis] // parts), sizes(y)[axis] // parts)

        own = [(part(x, 1, index), *(part(y, 0, index) for y in weights)) for index in range(parts)]
        return g.concat([window(g, *inputs, group=groups // parts) for inputs in own], 1)

    most = target_of(g).limits.get(window.op_type, {}).get("group", 1)
    counts = (n for n in range(2, _MOST_PARTS + 1) if groups % n == 0 and groups // n <= most)
    return first_that_fits(build, counts)
