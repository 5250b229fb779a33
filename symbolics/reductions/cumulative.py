"""Running sums, products and extremes, and differences."""

import functools

import torch

from torch_onnx_legacy.lowering.promotion import result_type
from torch_onnx_legacy.rewrites.algorithms.accumulation import accumulate, running_sum, scan
from torch_onnx_legacy.rewrites.algorithms.coordinates import along
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic


@symbolic("aten::cumsum")
@parse_args("v", "i")
def cumsum(g: GraphContext, x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    """Below opset 11 it takes 5 log2(n) nodes along an axis of size n, and 160 along a dynamic axis."""
    return accumulate(g, x, dtype, lambda x: running_sum(g, x, dim))


@symbolic("aten::cumprod")
@parse_args("v", "i")
def cumprod(g: GraphContext, x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    """Takes log2(n) passes over the tensor along an axis of size n, and 32 along a dynamic axis, below opset 26."""
    # PyTorch multiplies in float64, where the product of a part cannot overflow although the running one does not.
    return accumulate(
        g, x, dtype, lambda x: scan(g, g.cast(x, torch.float64 if x.is_floating else None), dim, lambda a, b: a * b)
    )


@symbolic("aten::cumprod", since=26)
@parse_args("v", "i")
def cumprod_26(g: GraphContext, x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    if not g.has("CumProd") or not x.rank:
        return cumprod(g, x, dim, dtype=dtype)

    def product(x: Value) -> Value:
        wide = g.cast(x, torch.float64 if x.is_floating else torch.int64)
        return g.assume_shape(g.op("CumProd", wide, g.constant(dim % x.rank)), x.shape)

    return accumulate(g, x, dtype, product)


@symbolic("aten::logcumsumexp", "aten::_logcumsumexp")
@parse_args("v", "i")
def logcumsumexp(g: GraphContext, x: Value, dim: int) -> Value:
    """Takes log2(n) passes over the tensor along an axis of size n, and 32 along a dynamic axis."""
    return accumulate(g, x, None, lambda x: scan(g, x, dim, functools.partial(g.call, "aten::logaddexp")))


@parse_args("v", "i")
def _running_extreme(g: GraphContext, x: Value, dim: int, *, op_type: str) -> tuple[Value, Value]:
    """Takes log2(n) passes over the tensor along an axis of size n, and 32 along a dynamic axis."""
    if not x.rank:
        return x, g.constant(0)
    values = scan(g, x, dim, functools.partial(g.op, op_type))
    # The index is that of the latest element to have equalled the running value.
    is_record = g.op("Equal", x, values) | g.op("IsNaN", x) if g.may_be_nan(x) else g.op("Equal", x, values)
    records = g.assume_shape(g.op("Where", is_record, along(g, x.shape, dim), 0), x.shape)
    return values, scan(g, records, dim, functools.partial(g.op, "Max"))


symbolic("aten::cummax")(functools.partial(_running_extreme, op_type="Max"))
symbolic("aten::cummin")(functools.partial(_running_extreme, op_type="Min"))


@symbolic("aten::diff")
@parse_args("v", "i", "i")
def diff(
    g: GraphContext, x: Value, order: int = 1, dim: int = -1, before: Value | None = None, after: Value | None = None
) -> Value:
    parts = [part for part in (before, x, after) if part is not None] if order else [x]
    x = g.concat([g.cast(part, result_type(parts)) for part in parts], dim)
    for _ in range(order):
        earlier = g.slice(x, dim, None, -1)
        later = g.assume_shape(g.slice(x, dim, 1, None), earlier.shape)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x
