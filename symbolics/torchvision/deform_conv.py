"""torchvision's deformable convolution."""

from torch_onnx_legacy.rewrites.algorithms.deformation import as_pointwise
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic


@symbolic("torchvision::deform_conv2d")
@parse_args("v", "v", "v", "v", "v", *"iiiiiiii", "b")
def deform_conv2d(
    g: GraphContext,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Value:
    """Takes memory for a few copies of the input for each element of the kernel."""
    # Not DeformConv from opset 19: in ONNX Runtime an infinite input makes NaN of outputs that do not read it.
    windows = [stride_h, stride_w], [pad_h, pad_w], [dilation_h, dilation_w]
    columns, pointwise = as_pointwise(g, x, weight, offset, mask if use_mask else None, offset_groups, *windows)
    return g.call("aten::conv2d", columns, pointwise, bias, [1, 1], [0, 0], [1, 1], groups)
