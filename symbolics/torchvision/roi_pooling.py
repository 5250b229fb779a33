"""torchvision's pooling over regions of interest. A region is a row of (image, left, top, right, bottom)."""

import math

import torch

from torch_onnx_legacy.builder.values import Unusable
from torch_onnx_legacy.rewrites.algorithms.primitives import where_nan
from torch_onnx_legacy.rewrites.algorithms.roi_alignment import align, align_half_pixel
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, refuse, symbolic

_NO_POSITIONS = "ONNX does not give the positions of roi_pool's maxima. Use only the pooled values."


def _images_and_boxes(g: GraphContext, rois: Value, scale: float) -> tuple[Value, Value]:
    return g.cast(g.gather(rois, 1, 0), torch.int64), g.scale(g.narrow(rois, 1, 1, 4), scale)


@symbolic("torchvision::roi_align", since=10)
@parse_args("v", "v", "f", "i", "i", "i", "b")
def roi_align(
    g: GraphContext, x: Value, rois: Value, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Value:
    """Below opset 16, `aligned=True` adds a second pass for boxes that are thinner than one pixel of the input."""
    images, boxes = _images_and_boxes(g, rois, scale)
    if aligned and g.opset < 16:
        return align_half_pixel(g, x, images, boxes, height, width, ratio)
    mode = None if g.opset < 16 else "half_pixel" if aligned else "output_half_pixel"
    return align(g, x, images, boxes, (height, width), ratio, coordinate_transformation_mode_s=mode)


@symbolic("torchvision::roi_pool")
@parse_args("v", "v", "f", "i", "i")
def roi_pool(g: GraphContext, x: Value, rois: Value, scale: float, height: int, width: int) -> tuple[Value, Value]:
    """Not for float64. The raw operator's second result, `argmax`, cannot be used."""
    if x.dtype == torch.float64:
        refuse("ONNX Runtime pools regions in float32 only. Pass input.float() and boxes.float().")
    # torchvision skips NaN, starting from the least float32, and ONNX Runtime would pass it on.
    x = where_nan(x, -math.inf, x)
    pooled = g.op("MaxRoiPool", x, rois, pooled_shape_i=[height, width], spatial_scale_f=scale)
    g.assume_shape(pooled, [rois.shape[0], x.shape[1], height, width])
    return pooled, Unusable(g, torch.int32, pooled.shape, _NO_POSITIONS)
