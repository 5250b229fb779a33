"""Views of a part of a tensor: slices, splits and windows."""

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.shortcuts import before_cutting
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic

_COUNT = "makes as many tensors as a size allows"


@symbolic("aten::slice")
@parse_args("v", "i")
def slice_(
    g: GraphContext, x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    return g.slice(x, dim, start, end, step)


@symbolic("aten::select")
@parse_args("v", "i")
def select(g: GraphContext, x: Value, dim: int, index: Size) -> Value:
    return g.gather(x, dim, index)


@symbolic("aten::narrow")
@parse_args("v", "i")
def narrow(g: GraphContext, x: Value, dim: int, start: Size | Value, length: Size) -> Value:
    first = g.as_size(start) if isinstance(start, Value) else start
    return g.narrow(x, dim, g.wrap_index(first, x.shape[dim]), length)


@symbolic("aten::split_with_sizes", "aten::unsafe_split_with_sizes", "aten::split.sizes")
@parse_args("v", "none", "i")
def split_with_sizes(g: GraphContext, x: Value, sizes: list[Size], dim: int = 0) -> list[Value]:
    return g.split(x, sizes, dim)


def _even_sizes(size: Size, each: Size, count: int) -> list[Size]:
    return [each] * (count - 1) + [size - each * (count - 1)]


@symbolic("aten::split", "aten::unsafe_split")
@parse_args("v", "none", "i")
def split(g: GraphContext, x: Value, each: Size, dim: int = 0) -> list[Value]:
    if each != 0 and x.shape[dim] != each * g.output_count:
        g.decide(dims.maximum(dims.ceil_divide(x.shape[dim], each), 1), g.output_count, _COUNT, outcome=True)
    return g.split(x, _even_sizes(x.shape[dim], each, g.output_count), dim)


@symbolic("aten::unsafe_chunk")
@parse_args("v", "i", "i")
def chunk_by_split(g: GraphContext, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    """As PyTorch's recurrent cells cut their gates."""
    each = x.shape[dim] // chunks
    return g.split(x, [each] * chunks, dim) if each * chunks == x.shape[dim] else chunk(g, x, chunks, dim)


@symbolic("aten::chunk")
@parse_args("v", "i", "i")
def chunk(g: GraphContext, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    size = x.shape[dim]
    if (each := dims.ceil_divide(size, chunks)) * chunks != size:  # A short axis gives fewer, and an empty one all.
        count = dims.ceil_divide(size, dims.maximum(each, 1)) + chunks * (1 - dims.minimum(size, 1))
        g.decide(count, g.output_count, _COUNT, outcome=True, name=f"the number of chunks of {size}")
    # Slices, and not a Split, are what tools that cut a YOLO head by name expect.
    return _cut(g, x, dim, [each * index for index in range(1, g.output_count)])


@symbolic("aten::chunk", since=18)
@parse_args("v", "i", "i")
def chunk_18(g: GraphContext, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    """From the lowest opset of PyTorch's newer exporter, whose files have a Split, equal chunks are one node."""
    return (chunk if g.options.is_restricted else chunk_by_split)(g, x, chunks, dim)


def _cut(g: GraphContext, x: Value, dim: int, cuts: list[Size]) -> list[Value]:
    return [g.slice(x, dim, start, end) for start, end in zip([None, *cuts], [*cuts, None])]


@symbolic("aten::tensor_split")
@parse_args("v", "none", "i")
def tensor_split(g: GraphContext, x: Value, where: Size | list[Size] | Value, dim: int = 0) -> list[Value]:
    if isinstance(where, Value):
        where = [g.as_size(g.gather(where, 0, i)) for i in range(where.shape[0])] if where.rank else g.as_size(where)
    if isinstance(where, list):
        return _cut(g, x, dim, where)
    count = int(where)
    each, longer = x.shape[dim] // count, x.shape[dim] % count
    return _cut(g, x, dim, [each * index + dims.minimum(index, longer) for index in range(1, count)])


symbolic("aten::hsplit")(lambda g, x, where: tensor_split(g, x, where, min(x.rank - 1, 1)))
symbolic("aten::vsplit")(lambda g, x, where: tensor_split(g, x, where, 0))
symbolic("aten::dsplit")(lambda g, x, where: tensor_split(g, x, where, 2))


@symbolic("aten::unbind")
@parse_args("v", "i")
def unbind(g: GraphContext, x: Value, dim: int = 0) -> list[Value]:
    count = g.output_count
    g.decide(x.shape[dim], count, _COUNT, outcome=True)
    axis = axis_of(x.rank, dim)
    if count > 1 and axis < x.rank - 1 and (whole := before_cutting(g, x, axis)) is not None:
        pieces = g.split(whole, [whole.shape[axis] // count] * count, axis)
        return [g.reshape(piece, [*x.shape[:axis], *x.shape[axis + 1 :]]) for piece in pieces]
    return [g.squeeze(piece, [dim]) for piece in g.split(x, [1] * count, dim)] if count else []


@symbolic("aten::unfold")
@parse_args("v", "i")
def unfold(g: GraphContext, x: Value, dim: int, size: Size, step: Size) -> Value:
    if not x.rank:
        return g.narrow(g.unsqueeze(x, [0]), 0, 0, size)
    axis = axis_of(x.rank, dim)
    count = (x.shape[axis] - size) // step + 1
    dims.assume_at_least(count, 1)
    windows = g.unsqueeze(g.scale(g.arange(count), step), [1]) + g.arange(size)
    return g.move_axis(g.op("Gather", x, windows, axis_i=axis), axis + 1, -1)
