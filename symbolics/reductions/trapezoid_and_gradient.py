"""Derivatives and integrals of sampled functions."""

from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.lowering.promotion import floating
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic


def _along(g: GraphContext, places: Value, y: Value, dim: int) -> Value:
    return g.unsqueeze(places, range(1, y.rank - dim % y.rank)) if places.rank == 1 else places


def _neighbours(g: GraphContext, x: Value, dim: int, count: int) -> list[Value]:
    length = dims.maximum(x.shape[dim] - (count - 1), 0)
    parts = (g.slice(x, dim, start, start + 1 - count or None) for start in range(count))
    return [g.assume_shape(part, [*x.shape[:dim], length, *x.shape[dim:][1:]]) for part in parts]


def _differences(g: GraphContext, x: Value, dim: int) -> Value:
    earlier, later = _neighbours(g, x, dim, 2)
    return later - earlier


def _trapezoids(g: GraphContext, y: Value, spacing: Any, dim: int) -> tuple[Value, int]:
    dim = dim % y.rank - y.rank
    if isinstance(spacing, Value) and spacing.rank:
        spacing = _differences(g, _along(g, spacing, y, dim), dim)
    areas = g.call("aten::mul", g.call("aten::add", *_neighbours(g, y, dim, 2)), spacing)
    return g.call("aten::div", areas, 2.0), dim


@symbolic("aten::trapezoid", "aten::trapz")
def trapezoid(g: GraphContext, y: Value, spacing: Any = 1, dim: int = -1) -> Value:
    areas, dim = _trapezoids(g, y, spacing, dim)
    return g.call("aten::sum.dim_IntList", areas, [dim])


@symbolic("aten::cumulative_trapezoid")
def cumulative_trapezoid(g: GraphContext, y: Value, spacing: Any = 1, dim: int = -1) -> Value:
    return g.call("aten::cumsum", *_trapezoids(g, y, spacing, dim))


def _derivative(g: GraphContext, y: Value, dim: int, spacing: Any, edge_order: int) -> Value:
    dim = dim % y.rank - y.rank
    dims.assume_at_least(y.shape[dim], edge_order + 1)
    is_even = not (isinstance(spacing, Value) and spacing.rank)
    if is_even:
        steps = _along(g, g.full([y.shape[dim] - 1], spacing, y.dtype), y, dim)
    else:
        steps = _differences(g, _along(g, spacing, y, dim), dim)
    slopes = g.call("aten::div", _differences(g, y, dim), steps)
    (left, right), (near, far) = _neighbours(g, slopes, dim, 2), _neighbours(g, g.cast(steps, slopes.dtype), dim, 2)
    bends = (right - left) / (near + far)  # Half the second derivative of the parabola through three samples.
    first, last = g.slice(slopes, dim, 0, 1), g.slice(slopes, dim, -1, None)
    if edge_order == 2:
        first, last = first - g.slice(bends * near, dim, 0, 1), last + g.slice(bends * far, dim, -1, None)
    before, _, after = _neighbours(g, g.cast(y, slopes.dtype), dim, 3)
    # On an even grid a sample has no part in its own derivative, even if it is NaN.
    inner = (after - before) / (near + far) if is_even else left + bends * near
    return g.assume_shape(g.concat([first, inner, last], dim), y.shape)


@symbolic("aten::gradient", promote=floating(0))
def gradient(g: GraphContext, y: Value, spacing: Any = None, dim: Any = None, edge_order: int = 1) -> list[Value]:
    axes = range(y.rank) if dim is None else dim if isinstance(dim, list) else [dim]
    spacings = spacing if isinstance(spacing, list) else [1 if spacing is None else spacing] * len(axes)
    return [_derivative(g, y, axis, step, edge_order) for axis, step in zip(axes, spacings)]
