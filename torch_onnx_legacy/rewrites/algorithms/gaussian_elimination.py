"""Gaussian elimination and its relatives on batches of matrices, unrolled into one group of nodes for each row."""

from collections.abc import Sequence

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Value

_MOST_STEPS = 64


def steps_for(size: Size) -> int:
    if (count := int(size)) > _MOST_STEPS:
        refuse(f"It is written out row by row, for matrices of up to {_MOST_STEPS} rows, and this one has {count}.")
    return count


def block(g: Builder, x: Value, rows: tuple[Size, Size], columns: tuple[Size, Size]) -> Value:
    """Each range is a start and an end."""
    return g.narrow(g.narrow(x, -2, rows[0], rows[1] - rows[0]), -1, columns[0], columns[1] - columns[0])


def diagonal_of(g: Builder, x: Value) -> list[Value]:
    return [g.gather(g.gather(x, -2, k), -1, k) for k in range(dims.minimum(*x.shape[-2:]))]


def same_batch(g: Builder, *matrices: Value) -> list[Value]:
    batch = dims.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [g.expand(x, [*batch, *x.shape[-2:]]) for x in matrices]


def first_failure(g: Builder, failures: Sequence[Value], batch: Sequence[Size]) -> Value:
    """LAPACK's `info`: the number of the first step that failed, or 0."""
    info = g.full(batch, 0, torch.int32)
    for step in reversed(range(len(failures))):
        info = g.op("Where", failures[step], step + 1, info)
    return info


def eliminate(g: Builder, x: Value, steps: int) -> tuple[Value, list[Value]]:
    """LU with partial pivoting on the first `steps` columns: both factors in one matrix, and each step's pivot row.

    Further columns go through the same row operations, as the right side of a system must.
    """
    shape, width, done, pivots = x.shape, x.shape[-1], [], []
    for k in range(steps):
        if (height := x.shape[-2]) == 1:
            pivots.append(g.full(shape[:-2], k, torch.int64))
            break
        choice = g.op("ArgMax", g.op("Abs", g.narrow(x, -1, k, 1)), axis_i=x.rank - 2, keepdims_i=1)
        is_chosen = g.op("Equal", g.unsqueeze(g.arange(height), [1]), choice)
        top = g.reduce("ReduceSum", g.op("Where", is_chosen, x, 0), [-2], keepdim=True)
        rest = g.narrow(g.op("Where", is_chosen, g.narrow(x, -2, 0, 1), x), -2, 1, height - 1)
        pivot = g.narrow(top, -1, k, 1)
        # Under a pivot of zero there are only zeros, which stay: the determinant is then 0 and not NaN.
        factors = g.narrow(rest, -1, k, 1) / g.op("Where", g.op("Equal", pivot, 0), 1, pivot)
        remaining = g.narrow(rest, -1, k + 1, width - k - 1) - factors * g.narrow(top, -1, k + 1, width - k - 1)
        x = g.concat([g.narrow(rest, -1, 0, k), factors, remaining], -1)
        done.append(top)
        pivots.append(g.squeeze(choice, [-2, -1]) + k)
    return g.assume_shape(g.concat([*done, x], -2), shape), pivots


def substitute(g: Builder, a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """Solve `a @ x = b`, reading only one triangle of `a`, and not its diagonal if that is taken to be `unit`."""
    size, rows = steps_for(a.shape[-1]), []
    b = same_batch(g, a, b)[1]
    for k in reversed(range(size)) if upper else range(size):
        row = g.narrow(b, -2, k if upper else 0, 1)
        rows.append(row if unit else row / block(g, a, (k, k + 1), (k, k + 1)))
        if left := size - len(rows):
            column = block(g, a, (0, k) if upper else (k + 1, size), (k, k + 1))
            b = g.narrow(b, -2, 0 if upper else 1, left) - column * rows[-1]
    return g.concat(rows[::-1] if upper else rows, -2) if rows else b


def lower_cholesky(g: Builder, x: Value) -> tuple[Value, Value]:
    """The factor, from the lower triangle alone, and LAPACK's `info`."""
    size, batch, columns, failures = steps_for(x.shape[-1]), x.shape[:-2], [], []
    for k in range(size):
        left = size - k
        pivot = block(g, x, (0, 1), (0, 1))
        root = g.op("Sqrt", pivot)
        below = block(g, x, (1, left), (0, 1)) / root
        columns.append(g.concat([g.full([*batch, k, 1], 0, x.dtype), root, below], -2))
        failures.append(~(g.squeeze(pivot, [-2, -1]) > 0))
        if left > 1:
            x = block(g, x, (1, left), (1, left)) - below * g.swap_axes(below, -1, -2)
    return g.concat(columns or [x], -1), first_failure(g, failures, batch)


def signed_pivots(g: Builder, a: Value) -> list[Value]:
    """Factors of the determinant."""
    factors, rows = eliminate(g, a, steps_for(a.shape[-1]))
    pivots = zip(diagonal_of(g, factors), rows)
    signed = [g.op("Where", row > step, -pivot, pivot) for step, (pivot, row) in enumerate(pivots)]
    return signed or [g.full(a.shape[:-2], 1, a.dtype)]
