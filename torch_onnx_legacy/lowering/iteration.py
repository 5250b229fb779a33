"""Repeats a step of an algorithm such as Gaussian elimination: written out if it is short, or else in a Loop."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import Origin, Value, origin_of
from torch_onnx_legacy.lowering import control_flow
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.rewrites.algorithms.gaussian_elimination import MOST_UNROLLED, Step, unrolled


def repeat(g: GraphContext, count: Size, state: Sequence[Value], step: Step) -> Sequence[Value]:
    """`step(k, *state)` gives the next state, in the same shapes."""
    if not g.has("Loop") or (isinstance(count, int) and count <= MOST_UNROLLED):
        return unrolled(g, count, state, step)
    return repeat_while(g, count, state, step, lambda *_: True)


def repeat_while(
    g: GraphContext, most: Size, state: Sequence[Value], step: Step, goes_on: Callable[..., Any]
) -> Sequence[Value]:
    """Always a Loop. `goes_on(*state)` is asked after each step."""
    g.require_operator("Loop", "Its number of steps follows the values")
    shapes = [x.shape for x in state]

    def trip(k: Size, *values: Value) -> list[Any]:
        results = [g.assume_shape(x, shape) for x, shape in zip(step(k, *values), shapes)]
        return [goes_on(*results), *results]

    results = control_flow.loop(g, most, True, state, trip, max(origin_of([most, *state]), Origin.SIZE))
    return [g.assume_shape(x, shape) for x, shape in zip(results, shapes)]
