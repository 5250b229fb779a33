"""Sums of products over labelled axes: `einsum`, and the operators that are cases of it."""

import functools
import itertools
import math
import string
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, parse_args, symbolic

from ..nn.sliding_windows import has_native_layers


class _Term(NamedTuple):
    value: Value
    labels: list[Any]

    @property
    def sizes(self) -> dict[Hashable, Size]:
        return dict(zip(self.labels, self.value.shape))


def _labels(subscripts: str, rank: int) -> list[Any]:
    """Letters, and for the axes of an ellipsis negative numbers, which line up from the end as broadcasting does."""
    head, dots, tail = subscripts.partition("...")
    return [*head, *range(len(head) + len(tail) - rank if dots else 0, 0), *tail]


@symbolic("aten::einsum", promote=common(1))
@parse_args("s", "none")
def einsum(g: GraphContext, equation: str, operands: list[Value], *, path: Any = None) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_Term(x, _labels(subscripts, x.rank)) for x, subscripts in zip(operands, left.split(","))]
    spread = {label for term in terms for label in term.labels if isinstance(label, int)}
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = _labels(right, len(right.replace("...", "")) + len(spread))
    terms = [_diagonals(g, term) for term in terms]
    if g.has("Einsum") and _suits_einsum(terms):
        return _native(g, terms, output)
    return _contract(g, terms, output)


def _suits_einsum(terms: list[_Term]) -> bool:
    """ONNX's Einsum does not broadcast a letter, and leaves the order of many products to the runtime."""
    if len(terms) != 2 or not all(term.labels and has_native_layers(term.value) for term in terms):
        return False
    first, second = (term.sizes for term in terms)
    sizes = {**first, **second}
    return len(sizes) <= 26 and 0 not in sizes.values() and all(sizes[label] == size for label, size in first.items())


def _native(g: GraphContext, terms: list[_Term], output: list[Any]) -> Value:
    sizes = {label: size for term in terms for label, size in term.sizes.items()}
    letters = dict(zip(sizes, string.ascii_lowercase))
    *inputs, result = ("".join(letters[label] for label in own) for own in (*(t.labels for t in terms), output))
    node = g.op("Einsum", *(term.value for term in terms), equation_s=f"{','.join(inputs)}->{result}")
    return g.assume_shape(node, [sizes[label] for label in output])


def _diagonals(g: GraphContext, term: _Term) -> _Term:
    """The term without repeated labels."""
    for first, second in itertools.combinations(range(len(term.labels)), 2):
        if term.labels[first] == term.labels[second]:
            size = term.value.shape[first]
            pairs = g.flatten(g.move_axis(term.value, second, first + 1), first, first + 1)
            diagonal = g.op("Gather", pairs, g.arange(size) * (size + 1), axis_i=first)
            return _diagonals(g, _Term(diagonal, term.labels[:second] + term.labels[second + 1 :]))
    return term


def _contract(g: GraphContext, terms: list[_Term], output: Sequence[Any]) -> Value:
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        first, second = min(pairs, key=functools.partial(_cost, terms, output))
        rest = [term for index, term in enumerate(terms) if index not in (first, second)]
        needed = {*output, *(label for term in rest for label in term.labels)}
        terms = [_multiply(g, terms[first], terms[second], needed), *rest]
    return _arranged(g, _sum_others(g, terms[0], set(output)), output)


def _cost(terms: list[_Term], output: Sequence[Any], pair: tuple[int, int]) -> int:
    """The size of the pair's product on the example. The smallest goes first."""
    needed = {*output, *(label for index, term in enumerate(terms) if index not in pair for label in term.labels)}
    sizes = {**terms[pair[0]].sizes, **terms[pair[1]].sizes}
    return math.prod(dims.example(size) or 1 for label, size in sizes.items() if label in needed)


def _sum_others(g: GraphContext, term: _Term, kept: set[Any], dtype: torch.dtype | None = None) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    total = g.cast(g.call("aten::sum", term.value, axes), dtype) if axes else term.value
    return _Term(total, [label for label in term.labels if label in kept])


def _arranged(g: GraphContext, term: _Term, labels: Sequence[Any]) -> Value:
    return g.transpose(term.value, [term.labels.index(label) for label in labels])


def _multiply(g: GraphContext, a: _Term, b: _Term, needed: set[Any]) -> _Term:
    # As in PyTorch, a label that one side broadcasts is summed on the other side alone.
    shared = {label for label, size in a.sizes.items() if label in b.labels and (size == 1) == (b.sizes[label] == 1)}
    a, b = (_sum_others(g, own, needed | shared, own.value.dtype) for own in (a, b))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([label for label in own.labels if label not in other.labels] for own, other in ((a, b), (b, a)))
    labels = batch + rows + columns
    if not summed:
        left = g.unsqueeze(_arranged(g, a, batch + rows), range(len(batch + rows), len(labels)))
        return _Term(left * g.unsqueeze(_arranged(g, b, batch + columns), range(len(batch), len(batch + rows))), labels)
    depths = {label: dims.broadcast(a.sizes[label], b.sizes[label]) for label in summed}

    def matrices(term: _Term, *groups: list[Any]) -> Value:
        sizes = {**term.sizes, **depths}
        full = _Term(g.expand(term.value, [sizes[label] for label in term.labels]), term.labels)
        shape = [*(sizes[label] for label in batch), *(dims.product(sizes[label] for label in own) for own in groups)]
        return g.reshape(_arranged(g, full, batch + groups[0] + groups[1]), shape)

    product = g.call("aten::matmul", matrices(a, rows, summed), matrices(b, summed, columns))
    shape = [*product.shape[:-2], *(a.sizes[label] for label in rows), *(b.sizes[label] for label in columns)]
    return _Term(g.reshape(product, shape), labels)


@symbolic("aten::tensordot")
@parse_args("v", "v", "is", "is")
def tensordot(g: GraphContext, a: Value, b: Value, a_axes: list[int], b_axes: list[int]) -> Value:
    paired = {axis_of(b.rank, second): axis_of(a.rank, first) for first, second in zip(a_axes, b_axes)}
    terms = [_Term(a, list(range(a.rank))), _Term(b, [paired.get(axis, a.rank + axis) for axis in range(b.rank)])]
    return _contract(g, terms, [label for term in terms for label in term.labels if label not in paired.values()])


@symbolic("aten::inner", promote=common(0, 1))
def inner(g: GraphContext, a: Value, b: Value) -> Value:
    return tensordot(g, a, b, [-1], [-1]) if a.rank and b.rank else g.call("aten::mul", a, b)


@symbolic("aten::bilinear")
def bilinear(g: GraphContext, a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    result = einsum(g, "...i,oij,...j->...o", [a, weight, b])
    return result if bias is None else result + bias
