"""`unique`, `bincount` and histograms."""

from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.rewrites.algorithms.scatter_reductions import scatter_along, tally
from torch_onnx_legacy.rewrites.algorithms.stable_sort import first_in_order, run_bounds, starts_run
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, refuse, symbolic

from .searching import searchsorted

_FEW_COLUMNS = 4  # Up to here, one sort for each column does without Unique, which few runtimes have.


def _distinct(g: GraphContext, x: Value, dim: int | None, sorts: bool, wanted: tuple[bool, bool]) -> list[Value]:
    """The distinct elements or slices, the inverse and the counts. Those that are not `wanted` are empty."""
    # ONNX's Unique is of no use for floats: PyTorch keeps every NaN apart, and ONNX Runtime loses them.
    items = g.flatten(x) if dim is None else g.move_axis(x, dim, 0)
    rows = items if items.rank == 1 else g.flatten(items, 1)
    order = _order_of(g, rows) if sorts else None
    is_start = starts_run(g, rows if order is None else g.op("Gather", rows, order), whole_rows=rows.rank > 1)
    starts, ends = run_bounds(g, is_start)
    values = g.op("Gather", items, starts if order is None else g.op("Gather", order, starts))
    inverse = counts = g.tensor([])
    if wanted[0] or dim is not None:
        inverse = g.call("aten::cumsum", is_start, 0) - 1
        inverse = inverse if order is None else g.op("ScatterElements", inverse, order, inverse)
        inverse = g.reshape(inverse, x.shape) if dim is None else inverse
    if wanted[1] or dim is not None:
        counts = ends - starts
    return [values if dim is None else g.move_axis(values, 0, dim), inverse, counts]


def _order_of(g: GraphContext, rows: Value) -> Value:
    """Sorts a vector's elements, or a matrix's rows as a dictionary does."""
    count = rows.shape[0]
    if rows.rank == 2 and g.opset >= 11 and not dims.at_least(_FEW_COLUMNS, rows.shape[1]):
        if rows.is_floating:
            rows = unique(g, rows, inverse=True)[1]  # Integers that sort as the floats do.
        rows = g.assume_shape(g.op("Unique", rows, axis_i=0, outputs=3)[2], [count])
    if rows.rank == 1:
        return first_in_order(g, rows, 0, count)[1]
    order = g.arange(count)
    for column in reversed(range(rows.shape[1])):
        order = g.op("Gather", order, _order_of(g, g.op("Gather", g.gather(rows, 1, column), order)))
    return order


@symbolic("aten::_unique2")
def unique(
    g: GraphContext, x: Value, is_sorted: bool = True, inverse: bool = False, counts: bool = False
) -> list[Value]:
    """`torch.unique`. Opset 9 needs a static shape."""
    return _distinct(g, x, None, True, (inverse, counts))


symbolic("aten::_unique")(lambda g, x, is_sorted, inverse: unique(g, x, is_sorted, inverse)[:2])


@symbolic("aten::unique_dim")
@parse_args("v", "i")
def unique_dim(g: GraphContext, x: Value, dim: int, is_sorted: bool, inverse: bool, counts: bool) -> list[Value]:
    """Below opset 11 the axes other than `dim` must be static, and it sorts once for each element of a slice."""
    return _distinct(g, x, dim, True, (inverse, counts))


@symbolic("aten::unique_consecutive")
@parse_args("v", "b", "b", "i")
def unique_consecutive(g: GraphContext, x: Value, inverse: bool, counts: bool, dim: int | None = None) -> list[Value]:
    return _distinct(g, x, None if (dim, x.rank) == (0, 1) else dim, False, (inverse, counts))


@symbolic("aten::bincount")
def bincount(g: GraphContext, x: Value, weights: Value | None = None, least: Size = 0) -> Value:
    """Opset 9 needs a static number of elements."""
    x = g.cast(x, torch.int64)
    size = g.as_size(g.reduce("ReduceMax", g.concat([x + 1, g.tensor([least])], 0)))
    dims.assume_at_least(size, 0)
    if weights is None:
        return tally(g, x, size)
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    return scatter_along(g, g.full([size], 0, dtype), 0, x, g.cast(weights, dtype), "sum")


@symbolic("aten::histc")
@parse_args("v", "none", "f", "f")
def histc(g: GraphContext, x: Value, bins: Size = 100, least: float = 0, most: float = 0) -> Value:
    """Opset 9 needs a static shape."""
    x = g.flatten(x)
    low: Any = g.constant(least, x.dtype)
    high: Any = g.constant(most, x.dtype)
    if least == most:
        low, high = g.reduce("ReduceMin", x), g.reduce("ReduceMax", x)
        margin = g.cast(~(low < high), x.dtype)
        low, high = low - margin, high + margin
    places = g.op("Min", g.cast((x - low) * bins / (high - low), torch.int64), bins - 1)
    # An extra bin takes what lies outside the range.
    counts = tally(g, g.op("Where", (x >= low) & (x <= high), places, bins), bins + 1)
    return g.cast(g.narrow(counts, 0, 0, bins), x.dtype)


@symbolic("aten::histogram")
def histogram(
    g: GraphContext,
    x: Value,
    bins: Value | int,
    *,
    range: list[float] | None = None,
    weight: Value | None = None,
    density: bool = False,
) -> tuple[Value, Value]:
    """Needs `bins` as a tensor of edges, or a constant `range`."""
    if isinstance(bins, Value):
        edges = bins
    elif range is None:
        refuse("Edges computed from the data could round differently, and move a value. Pass `range`, or the edges.")
    else:
        blank = torch.empty(0, dtype=x.dtype)
        edges = g.constant(torch.histogram(blank, int(bins), range=g.require_constant(range)).bin_edges)
    x, count = g.flatten(x), edges.shape[0] - 1
    # Place 0 takes what lies outside, and the last bin includes its right edge.
    places = searchsorted(g, edges, x, right=True)
    is_inside = (x >= g.gather(edges, 0, 0)) & (x <= g.gather(edges, 0, -1))
    places = g.op("Where", is_inside, g.op("Where", places > count, count, places), 0)
    if weight is None:
        totals = g.cast(tally(g, places, count + 1), x.dtype)
    else:
        totals = scatter_along(g, g.full([count + 1], 0, x.dtype), 0, places, g.flatten(weight), "sum")
    totals = g.narrow(totals, 0, 1, count)
    return totals / g.reduce("ReduceSum", totals) / g.call("aten::diff", edges) if density else totals, edges
