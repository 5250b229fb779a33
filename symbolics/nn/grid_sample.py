"""`F.grid_sample` and `F.affine_grid`."""

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.rewrites.algorithms.sampling import FAR_OUTSIDE, grid_samples
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import has_native_layers
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")


@symbolic("aten::grid_sampler", "aten::grid_sampler_2d", "aten::grid_sampler_3d")
@parse_args("v", "v", "i", "i", "b")
def grid_sample(g: GraphContext, x: Value, grid: Value, mode_code: int, padding_code: int, align: bool) -> Value:
    """`F.grid_sample`. Below opset 16 (20 in 3D) it takes 4 Gather nodes for bilinear, 8 in 3D, and 16 for bicubic."""
    mode, padding = _MODES[mode_code], _PADDINGS[padding_code]
    # ONNX Runtime rounds before it reflects, and PyTorch afterwards.
    if (
        not g.has("GridSample")
        or g.opset < (16 if x.rank == 4 else 20)
        or not has_native_layers(x)
        or (mode, padding) == ("nearest", "reflection")
    ):
        wide = (g.cast(item, compute_dtype(x.dtype)) for item in (x, grid))
        return g.cast(grid_samples(g, *wide, mode=mode, padding=padding, align=align), x.dtype)
    points = grid
    if padding != "reflection":  # ONNX Runtime misplaces huge coordinates, as a division by a depth of 0 gives them.
        points = g.clip(grid, -FAR_OUTSIDE, FAR_OUTSIDE)
    name = mode if g.opset >= 20 or mode == "nearest" else f"bi{mode}"
    result = g.op("GridSample", x, points, mode_s=name, padding_mode_s=padding, align_corners_i=align)
    result = g.assume_shape(result, [*x.shape[:2], *grid.shape[1:-1]])
    # In PyTorch a point that is not finite gives NaN.
    if x.rank == 4 and padding == "zeros" and mode != "nearest" and not g.options.assume_finite:
        result = result + g.unsqueeze(g.reduce("ReduceSum", grid - grid, [-1]), [1])
    return result


@symbolic("aten::affine_grid_generator")
@parse_args("v", "none", "b")
def affine_grid(g: GraphContext, theta: Value, shape: list[Size], align: bool) -> Value:
    # One MatMul at every opset: AffineGrid's definition differs from PyTorch's on an axis of one pixel.
    sizes, dtype = shape[2:], compute_dtype(theta.dtype)
    columns = [g.full(sizes, 1, dtype)]
    for axis, size in enumerate(sizes):
        span = g.tensor(dims.maximum(size - 1, 1) if align else size, dtype)
        centres = g.cast(g.arange(size) * 2 - (size - 1), dtype) / span
        columns.insert(0, g.expand(g.unsqueeze(centres, range(1, len(sizes) - axis)), sizes))
    points = g.reshape(g.stack(columns, -1), [dims.product(sizes), len(columns)])
    moved = g.op("MatMul", points, g.swap_axes(g.cast(theta, dtype), 1, 2))
    return g.cast(g.reshape(moved, [theta.shape[0], *sizes, len(sizes)]), theta.dtype)
