"""Views of a part of a tensor: slices and splits."""

from torch_onnx_legacy.lowering import dims
from torch_onnx_legacy.lowering.dims import Size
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
    if isinstance(each, int) and each:
        g.decide(dims.maximum(dims.ceil_divide(x.shape[dim], each), 1), g.output_count, _COUNT, outcome=True)
    return g.split(x, _even_sizes(x.shape[dim], each, g.output_count), dim)


@symbolic("aten::chunk", "aten::unsafe_chunk")
@parse_args("v", "i", "i")
def chunk(g: GraphContext, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    if g.output_count < chunks:
        g.decide(x.shape[dim], dims.example(x.shape[dim]) or 0, _COUNT)
    sizes = _even_sizes(x.shape[dim], dims.ceil_divide(x.shape[dim], chunks), g.output_count)
    # Slices, and these names, are what tools that cut a YOLO head at `/model.22/Mul_2` expect.
    g.skip_names("Shape", "Gather", "Add", "Div", *["Mul"] * len(sizes))
    return [g.narrow(x, dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@symbolic("aten::unbind")
@parse_args("v", "i")
def unbind(g: GraphContext, x: Value, dim: int = 0) -> list[Value]:
    count = g.output_count
    g.decide(x.shape[dim], count, _COUNT, outcome=True)
    return [g.squeeze(piece, [dim]) for piece in g.split(x, [1] * count, dim)] if count else []
