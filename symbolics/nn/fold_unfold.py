"""`nn.Unfold` and `nn.Fold`."""

import functools
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.rewrites.algorithms import sliding_windows
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import (
    per_axis,
    slides,
    window_attributes,
    with_batch_axis,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic


def _unfold(g: GraphContext, x: Value, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    taps = sliding_windows.patches(g, x, slides(x.shape[2:], kernel, stride, padding, dilation))
    return g.reshape(taps, [x.shape[0], dims.product(taps.shape[1:4]), dims.product(taps.shape[4:])])


def _fold(g: GraphContext, x: Value, sizes: list[Size], kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    sizes = per_axis(sizes, 2)
    axes = slides(sizes, *g.require_constant([kernel, stride, padding, dilation]))
    attributes = window_attributes(axes)
    widths = attributes.pop("kernel_shape_i")
    leading = [x.shape[0], x.shape[1] // dims.product(widths)]
    image = g.op("Col2Im", x, sizes, widths, dilations_i=per_axis(dilation, 2), **attributes)
    return g.assume_shape(image, [*leading, *sizes])


symbolic("aten::im2col")(functools.partial(with_batch_axis, _unfold, 4))
symbolic("aten::col2im")(functools.partial(with_batch_axis, _fold, 3))
