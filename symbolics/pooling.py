"""Pooling layers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch_onnx_legacy.lowering import dims
from torch_onnx_legacy.lowering.dims import Size
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import limits

from .convolution import per_axis


def _pool(name: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers the 1D, 2D and 3D operators. The function always gets an input with a batch axis."""

    def batched(function: Callable[..., Value], count: int, g: GraphContext, x: Value, *args: Any) -> Value:
        if x.rank > count + 1:
            return function(g, x, *args)
        return g.squeeze(function(g, g.unsqueeze(x, [0]), *args), [0])

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        for count in (1, 2, 3):
            symbolic(f"aten::{name}{count}d")(functools.partial(batched, function, count))
        return function

    return register


@dataclasses.dataclass
class _Windows:
    kernel: list[int]
    strides: list[int]
    padding: list[int]
    dilations: list[int]
    overhang: list[int]
    """The further padding at each axis's end with which rounding down gives the windows of `ceil_mode`."""

    @classmethod
    def of(
        cls, g: GraphContext, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
    ) -> "_Windows":
        lists = (per_axis(g.require_constant(v), x.rank - 2) for v in (kernel, stride or kernel, padding, dilation))
        kernel, stride, padding, dilation = lists
        overhang = []
        for size, width, step, pad, gap in zip(x.shape[2:], kernel, stride, padding, dilation):
            reach = (width - 1) * gap + 1
            most = min(step - 1, reach - 1 - pad) if ceil else 0  # A window may not start in the padding.
            needed = -(size + 2 * pad - reach) % step if isinstance(size, int) else most
            overhang.append(needed if needed <= most else 0)
        return cls(kernel, stride, padding, dilation, overhang)

    @property
    def ends(self) -> list[int]:
        return [pad + more for pad, more in zip(self.padding, self.overhang)]


def _covers_all(x: Value, kernel: Sequence[Size], padding: Sequence[Size]) -> bool:
    """As in `F.avg_pool2d(x, x.shape[2:])`, which has one window at every size."""
    return not dims.is_static(kernel) and tuple(per_axis(kernel, x.rank - 2)) == x.shape[2:] and not any(padding)  # type: ignore[arg-type]


@_pool("max_pool")
def max_pool(
    g: GraphContext, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Value:
    if _covers_all(x, kernel, padding):
        return g.op("GlobalMaxPool", x)
    windows = _Windows.of(g, x, kernel, stride, padding, dilation, ceil_mode)
    pads: Any = windows.padding + windows.ends
    if any(pad >= width for pad, width in zip(windows.ends, windows.kernel)):  # ONNX Runtime rejects such pads.
        x, pads = g.pad(x, [0, 0, *windows.padding], [0, 0, *windows.ends], fill=limits(x.dtype)[0]), None
    dilations = None if set(windows.dilations) == {1} else windows.dilations
    if dilations and g.opset < 10:
        refuse("MaxPool has no dilation at this opset.")
    return g.op(
        "MaxPool", x, kernel_shape_i=windows.kernel, strides_i=windows.strides, pads_i=pads, dilations_i=dilations
    )


@_pool("avg_pool")
def avg_pool(
    g: GraphContext,
    x: Value,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_padding: bool,
    divisor: Any = None,
) -> Value:
    if divisor is None and _covers_all(x, kernel, padding):
        return g.op("GlobalAveragePool", x)
    windows = _Windows.of(g, x, kernel, stride, padding, [1], ceil_mode)
    pads = windows.padding + windows.ends
    if count_padding and divisor is None and any(windows.overhang):  # The padding counts, but not the overhang.
        x = g.pad(x, [0, 0, *windows.padding], [0, 0, *windows.padding])
        pads, count_padding = [0] * len(windows.padding) + windows.overhang, False
    counts = any(pads) and (count_padding or divisor is not None)
    mean = g.op(
        "AveragePool",
        x,
        kernel_shape_i=windows.kernel,
        strides_i=windows.strides,
        pads_i=pads,
        count_include_pad_i=counts,
    )
    return mean if divisor is None else g.scale(mean, int(dims.product(windows.kernel)) / g.require_constant(divisor))


@_pool("adaptive_avg_pool")
def adaptive_avg_pool(g: GraphContext, x: Value, sizes: list[Size]) -> Value:
    if all(size == 1 for size in sizes):
        return g.op("GlobalAveragePool", x)
    if any(have % size != 0 for have, size in zip(x.shape[2:], sizes)):
        refuse("The output's size must divide the input's.")
    kernel = [have // size for have, size in zip(x.shape[2:], sizes)]
    return g.op("AveragePool", x, kernel_shape_i=kernel, strides_i=kernel)
