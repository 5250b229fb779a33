"""Makes inputs of other sizes, and other numbers, out of the example."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy.tensors.resizing import resized

Axes = Mapping[int, str]
# Odd, even, smaller and larger. Doubling keeps multiples of a stride, and sums of sizes, as they were.
_MOVES: tuple[Callable[[int], int], ...] = (lambda n: n + 1, lambda n: 2 * n, lambda n: n // 2)
_LONE_MOVES: tuple[Callable[[int], int], ...] = (lambda n: 1, lambda n: n - 1)
# For a short axis, sizes far beyond it, each while the inputs stay under so many elements.
_FAR_SIZES = {17: 1 << 20, 67: 1 << 14}


@dataclasses.dataclass(frozen=True)
class Trial:
    name: str
    make: Callable[[], list[Any]]
    """The arguments' leaves, which are made only when their turn comes."""
    moved: frozenset[str] = frozenset()
    """The dynamic axes and number inputs that differ from the example's."""
    breaks: str | None = None
    """A tie between the sizes of different inputs, which the example has and this trial has not."""


def size_trials(leaves: Sequence[Any], axes: Sequence[Axes]) -> Iterator[Trial]:
    """Each label alone; then those of one size, and all, together, since the model may tie what has two names."""
    sizes = {label: leaf.shape[axis] for leaf, labels in zip(leaves, axes) for axis, label in labels.items()}
    elements = sum(leaf.numel() for leaf, labels in zip(leaves, axes) if labels)
    plans = [([label], move) for label in sizes for move in (*_MOVES, *_LONE_MOVES)]
    equals = [[label for label in sizes if sizes[label] == size] for size in dict.fromkeys(sizes.values())]
    plans += [(group, move) for group in (*equals, list(sizes)) for move in _MOVES]
    for group in (*([label] for label in sizes), *equals):
        size = sizes[group[0]]
        for far, budget in _FAR_SIZES.items():
            if 2 * size < far and elements * far <= budget * max(size, 1):
                plans.append((group, functools.partial(max, far)))
    ties = list(_ties(sizes, axes))
    targets = [{label: move(sizes[label]) for label in group} for group, move in plans]
    for total, parts, _ in ties:
        targets += [{total: sizes[total] + 1, part: sizes[part] + 1} for part in parts if sizes[total] != sizes[part]]
    seen = {frozenset[tuple[str, int]]()}
    for target in targets:
        # Never 0: ONNX Runtime's LSTM aborts the process on an empty batch.
        moved = {label: size for label, size in target.items() if size > 0 and size != sizes[label]}
        if (key := frozenset(moved.items())) not in seen:
            seen.add(key)
            name = ", ".join(f"{label}={size}" for label, size in moved.items())
            now = sizes | moved
            broken = (
                f"{total} = {' + '.join(parts)}{' + 1' * extra}"
                for total, parts, extra in ties
                if now[total] != sum(now[part] for part in parts) + extra
            )
            make = functools.partial(_resized_leaves, leaves, axes, moved)
            yield Trial(name, make, frozenset(moved), next(broken, None))


def _ties(sizes: Mapping[str, int], axes: Sequence[Axes]) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """`total = sum(parts) + extra` across inputs, as a decoder's mask spans its cache and its new tokens."""
    for total, size in sizes.items():
        beside = {label for labels in axes if total in labels.values() for label in labels.values()}
        others = [label for label in sizes if label not in beside]
        yield from ((total, (part,), size - sizes[part]) for part in others if size - sizes[part] in (0, 1))
        firsts = {sizes[label]: label for label in reversed(others)}  # One of each size stands for its like.
        for parts in itertools.combinations(firsts.values(), 2):
            if sum(sizes[part] for part in parts) == size:
                yield total, parts, 0


def number_trials(leaves: Sequence[Any], names: Mapping[int, str]) -> Iterator[Trial]:
    """Other values for the Python numbers at the positions that `names` has."""
    for position, name in names.items():
        for value in _other_numbers(leaves[position]):
            changed = [*leaves[:position], value, *leaves[position + 1 :]]
            yield Trial(f"{name}={value!r}", changed.copy, frozenset([name]))


def _other_numbers(number: Any) -> list[Any]:
    if isinstance(number, bool):
        return [not number]
    if isinstance(number, float):
        return [value for value in dict.fromkeys((number / 2, 2 * number + 0.25)) if value != number]
    others = dict.fromkeys((number - 1, number + 1, 2 * number + 1))
    # It may be a size, so it neither becomes 0 nor changes its sign.
    return [
        value for value in others if value != number and value and (value > 0) == (number >= 0) and abs(value) < 2**63
    ]


def _resized_leaves(leaves: Sequence[Any], axes: Sequence[Axes], sizes: Mapping[str, int]) -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    wanted = [{axis: sizes[label] for axis, label in labels.items() if label in sizes} for labels in axes]
    return [resized(leaf, new, generator) if new else leaf for leaf, new in zip(leaves, wanted)]
