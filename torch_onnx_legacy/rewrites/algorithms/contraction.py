"""Sums of products over labelled axes, as in `einsum`, from matrix products."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.shape_inference import matmul_shape
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.accumulation import total


class Term(NamedTuple):
    value: Value
    labels: list[Any]

    @property
    def sizes(self) -> dict[Hashable, Size]:
        return dict(zip(self.labels, self.value.shape))


def _labels(subscripts: str, rank: int) -> list[Any]:
    """Letters, and for the axes of an ellipsis negative numbers, which line up from the end as broadcasting does."""
    head, dots, tail = subscripts.partition("...")
    return [*head, *range(len(head) + len(tail) - rank if dots else 0, 0), *tail]


def parsed(g: Builder, equation: str, operands: Sequence[Value]) -> tuple[list[Term], list[Any]]:
    """The operands without repeated labels, and the result's labels."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [Term(x, _labels(subscripts, x.rank)) for x, subscripts in zip(operands, left.split(","))]
    spread = {label for term in terms for label in term.labels if isinstance(label, int)}
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = _labels(right, len(right.replace("...", "")) + len(spread))
    return [_diagonals(g, term) for term in terms], output


def _diagonals(g: Builder, term: Term) -> Term:
    """The term without repeated labels."""
    for first, second in itertools.combinations(range(len(term.labels)), 2):
        if term.labels[first] == term.labels[second]:
            size = term.value.shape[first]
            pairs = g.flatten(g.move_axis(term.value, second, first + 1), first, first + 1)
            diagonal = g.op("Gather", pairs, g.arange(size) * (size + 1), axis_i=first)
            return _diagonals(g, Term(diagonal, term.labels[:second] + term.labels[second + 1 :]))
    return term


def contract(g: Builder, terms: list[Term], output: Sequence[Any]) -> Value:
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        first, second = min(pairs, key=functools.partial(_cost, terms, output))
        rest = [term for index, term in enumerate(terms) if index not in (first, second)]
        needed = {*output, *(label for term in rest for label in term.labels)}
        terms = [_multiply(g, terms[first], terms[second], needed), *rest]
    return _arranged(g, _sum_others(g, terms[0], set(output)), output)


def _cost(terms: list[Term], output: Sequence[Any], pair: tuple[int, int]) -> int:
    """The size of the pair's product on the example. The smallest goes first."""
    needed = {*output, *(label for index, term in enumerate(terms) if index not in pair for label in term.labels)}
    sizes = {**terms[pair[0]].sizes, **terms[pair[1]].sizes}
    return math.prod(dims.example(size) or 1 for label, size in sizes.items() if label in needed)


def _sum_others(g: Builder, term: Term, kept: set[Any], dtype: torch.dtype | None = None) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    sums = g.cast(total(g, term.value, axes), dtype) if axes else term.value
    return Term(sums, [label for label in term.labels if label in kept])


def _arranged(g: Builder, term: Term, labels: Sequence[Any]) -> Value:
    return g.transpose(term.value, [term.labels.index(label) for label in labels])


def _multiply(g: Builder, a: Term, b: Term, needed: set[Any]) -> Term:
    # As in PyTorch, a label that one side broadcasts is summed on the other side alone.
    shared = {label for label, size in a.sizes.items() if label in b.labels and (size == 1) == (b.sizes[label] == 1)}
    a, b = (_sum_others(g, own, needed | shared, own.value.dtype) for own in (a, b))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([label for label in own.labels if label not in other.labels] for own, other in ((a, b), (b, a)))
    labels = batch + rows + columns
    if not summed:
        left = g.unsqueeze(_arranged(g, a, batch + rows), range(len(batch + rows), len(labels)))
        return Term(left * g.unsqueeze(_arranged(g, b, batch + columns), range(len(batch), len(batch + rows))), labels)
    depths = {label: dims.broadcast(a.sizes[label], b.sizes[label]) for label in summed}

    def matrices(term: Term, *groups: list[Any]) -> Value:
        sizes = {**term.sizes, **depths}
        full = Term(g.expand(term.value, [sizes[label] for label in term.labels]), term.labels)
        shape = [*(sizes[label] for label in batch), *(dims.product(sizes[label] for label in own) for own in groups)]
        return g.reshape(_arranged(g, full, batch + groups[0] + groups[1]), shape)

    product = matmul(g, matrices(a, rows, summed), matrices(b, summed, columns))
    shape = [*product.shape[:-2], *(a.sizes[label] for label in rows), *(b.sizes[label] for label in columns)]
    return Term(g.reshape(product, shape), labels)


def matmul(g: Builder, a: Value, b: Value) -> Value:
    if 0 in a.shape or 0 in b.shape:
        return g.full(matmul_shape(a.shape, b.shape), 0, a.dtype)
    return g.op("MatMul", a, b)
