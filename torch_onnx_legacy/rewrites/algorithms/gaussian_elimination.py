"""Gaussian elimination and its relatives on batches of matrices.

Each step keeps the shapes and masks the rows that are done, so `repeat` may write the steps out or put them in a Loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, equal, sqrt, where

MOST_UNROLLED = 64
Step = Callable[..., Sequence[Value]]
"""(number of the step, *state) -> state"""
Repeat = Callable[[Any, Size, Sequence[Value], Step], Sequence[Value]]


def unrolled(g: Builder, count: Size, state: Sequence[Value], step: Step) -> Sequence[Value]:
    if int(count) > MOST_UNROLLED:
        refuse(f"Without Loop it is written out, for up to {MOST_UNROLLED} steps, and this needs {count}.")
    for k in range(count):
        state = step(k, *state)
    return state


def block(g: Builder, x: Value, rows: tuple[Size, Size], columns: tuple[Size, Size]) -> Value:
    """Each range is a start and an end."""
    return g.narrow(g.narrow(x, -2, rows[0], rows[1] - rows[0]), -1, columns[0], columns[1] - columns[0])


def line(g: Builder, x: Value, axis: int, k: Size) -> Value:
    """One row or column, which keeps its axis."""
    return g.narrow(x, axis, k, 1) if isinstance(k, int) else g.op("Gather", x, g.tensor([k]), axis_i=x.rank + axis)


def positions(g: Builder, x: Value) -> tuple[Value, Value]:
    """The numbers of the rows and of the columns, shaped to broadcast with `x`."""
    return g.unsqueeze(g.arange(x.shape[-2]), [1]), g.arange(x.shape[-1])


def diagonal_of(g: Builder, x: Value) -> Value:
    size = dims.minimum(*x.shape[-2:])
    square = block(g, x, (0, size), (0, size))
    return g.reduce("ReduceSum", where(equal(*positions(g, square)), square, 0), [-2]) if size != 0 else _none(g, x)


def _none(g: Builder, x: Value) -> Value:
    return g.full([*x.shape[:-2], 0], 0, x.dtype)


def same_batch(g: Builder, *matrices: Value) -> list[Value]:
    batch = dims.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [g.expand(x, [*batch, *x.shape[-2:]]) for x in matrices]


def first_failure(g: Builder, failed: Value) -> Value:
    """LAPACK's `info`, from a flag for each step: the number of the first that failed, or 0."""
    flags = g.concat([g.full([*failed.shape[:-1], 1], 0.5, torch.float32), g.cast(failed, torch.float32)], -1)
    return g.cast(g.op("ArgMax", flags, axis_i=flags.rank - 1, keepdims_i=0), torch.int32)


def eliminate(g: Builder, x: Value, steps: Size, repeat: Repeat = unrolled) -> Sequence[Value]:
    """LU with partial pivoting on the first `steps` columns: both factors in one matrix, and each step's pivot row.

    Further columns go through the same row operations, as the right side of a system must.
    """
    rows, columns = positions(g, x)

    def step(k: Size, x: Value, pivots: Value) -> Sequence[Value]:
        choice = g.op("ArgMax", where(rows < k, -1, absolute(line(g, x, -1, k))), axis_i=x.rank - 2, keepdims_i=1)
        is_chosen = equal(rows, choice)
        top = g.reduce("ReduceSum", where(is_chosen, x, 0), [-2], keepdim=True)
        x = where(equal(rows, k), top, where(is_chosen, line(g, x, -2, k), x))
        pivot = line(g, top, -1, k)
        # Under a pivot of zero there are only zeros, which stay: the determinant is then 0 and not NaN.
        factors = line(g, x, -1, k) / where(equal(pivot, 0), 1, pivot)
        reduced = where(equal(columns, k), factors, x - factors * where(columns > k, top, 0))
        return where(rows > k, reduced, x), where(equal(g.arange(steps), k), g.squeeze(choice, [-1]), pivots)

    count = steps - 1 if steps == x.shape[-2] and dims.at_least(steps, 1) else steps  # One row leaves no choice.
    return repeat(g, count, [x, g.expand(g.arange(steps), [*x.shape[:-2], steps])], step)


def substitute(g: Builder, a: Value, b: Value, upper: bool, unit: bool = False, repeat: Repeat = unrolled) -> Value:
    """Solve `a @ x = b`, reading only one triangle of `a`, and not its diagonal if that is taken to be `unit`."""
    size, rows = a.shape[-1], positions(g, a)[0]

    def step(k: Size, b: Value) -> Sequence[Value]:
        k = size - 1 - k if upper else k
        column, row = line(g, a, -1, k), line(g, b, -2, k)
        row = row if unit else row / line(g, column, -2, k)
        return [where(rows < k if upper else rows > k, b - column * row, b if unit else where(equal(rows, k), row, b))]

    return repeat(g, size, same_batch(g, a, b)[1:], step)[0]


def lower_cholesky(g: Builder, x: Value, repeat: Repeat = unrolled) -> tuple[Value, Value]:
    """The factor, from the lower triangle alone, and LAPACK's `info`."""
    rows, columns = positions(g, x)

    def step(k: Size, x: Value) -> Sequence[Value]:
        column = line(g, x, -1, k)
        column = where(rows < k, 0, column / sqrt(line(g, column, -2, k)))
        return [where(columns > k, x - column * g.swap_axes(column, -1, -2), where(equal(columns, k), column, x))]

    [factor] = repeat(g, x.shape[-1], [x], step)
    return factor, first_failure(g, ~(diagonal_of(g, factor) > 0))


def signed_pivots(g: Builder, a: Value, repeat: Repeat = unrolled) -> Value:
    """Factors of the determinant, along the last axis."""
    factors, rows = eliminate(g, a, a.shape[-1], repeat)
    pivots = diagonal_of(g, factors)
    return where(rows > g.arange(a.shape[-1]), -pivots, pivots)
