"""Fits `Transpose` of any rank, as windows, pixel shuffles and fused heads have it, as transposes of four axes."""

import math
from collections.abc import Sequence

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.fitting.views import first_that_fits, fitting, sizes, view


def permuted(g: Builder, x: Value, shape: Sequence[int], order: Sequence[int]) -> Value:
    """Unlike `g.transpose`, it does not merge with a transpose before it."""
    moved = [axis for axis in order if shape[axis] != 1]
    if moved == sorted(moved):
        return view(g, x, [shape[axis] for axis in order])
    return g.op("Transpose", view(g, x, shape), perm_i=order)


def _blocks(x: Value, perm: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes and the new order of the runs of axes that stay together. Axes of size 1 are left out."""
    long = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    runs: list[list[int]] = []
    for place in (long.index(axis) for axis in perm if axis in long):
        if not runs or runs[-1][-1] != place - 1:
            runs.append([])
        runs[-1].append(place)
    before = sorted(runs)
    return [math.prod(sizes(x)[long[place]] for place in run) for run in before], [*map(before.index, runs)]


@fitting("Transpose")
def _of_blocks(g: Builder, x: Value, perm: Sequence[int] = ()) -> Value | None:
    perm = perm or range(x.rank)[::-1]
    shape, order = _blocks(x, perm)

    def build(ones: int) -> Value:
        moved = permuted(g, x, [*[1] * ones, *shape], [*range(ones), *(axis + ones for axis in order)])
        return view(g, moved, [sizes(x)[axis] for axis in perm])

    return first_that_fits(build, range(max(4 - len(shape), 0), -1, -1))


@fitting("Transpose")
def _block_by_block(g: Builder, x: Value, perm: Sequence[int] = ()) -> Value | None:
    """A block moves to its place in one step of four axes, or else to the end in a step of three."""
    perm = perm or range(x.rank)[::-1]
    shape, order = _blocks(x, perm)

    def swapped(y: Value, now: list[int], start: int, middle: int, end: int) -> Value:
        """The blocks `now[start:middle]` and `now[middle:end]` change places."""
        parts = now[:start], now[start:middle], now[middle:end], now[end:]
        now[start:end] = parts[2] + parts[1]
        return permuted(g, y, [math.prod(shape[block] for block in part) for part in parts], (0, 2, 1, 3))

    def build(is_to_end: bool) -> Value:
        y, now = x, list(range(len(shape)))
        stay = next(n for n in range(len(order), 0, -1) if order[:n] == sorted(order[:n]))
        for place, block in enumerate(order):
            at = now.index(block)
            if is_to_end and place >= stay:
                y = swapped(y, now, at, at + 1, len(now))
            elif not is_to_end and at != place:
                y = swapped(y, now, place, at, at + 1)
        return view(g, y, [sizes(x)[axis] for axis in perm])

    return first_that_fits(build, (False, True)) if len(shape) > 2 else None
