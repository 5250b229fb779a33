"""Sums of products over labelled axes: `einsum`, and the operators that are cases of it."""

import string
from typing import Any

from torch_onnx_legacy.builder.dims import axis_of
from torch_onnx_legacy.rewrites.algorithms.contraction import Term, contract, parsed
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import has_native_layers
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, parse_args, symbolic


@symbolic("aten::einsum", promote=common(1))
@parse_args("s", "none")
def einsum(g: GraphContext, equation: str, operands: list[Value], *, path: Any = None) -> Value:
    terms, output = parsed(g, equation, operands)
    if g.has("Einsum") and _suits_einsum(terms):
        return _native(g, terms, output)
    return contract(g, terms, output)


def _suits_einsum(terms: list[Term]) -> bool:
    """ONNX's Einsum does not broadcast a letter, and leaves the order of many products to the runtime."""
    if len(terms) != 2 or not all(term.labels and has_native_layers(term.value) for term in terms):
        return False
    first, second = (term.sizes for term in terms)
    sizes = {**first, **second}
    return len(sizes) <= 26 and 0 not in sizes.values() and all(sizes[label] == size for label, size in first.items())


def _native(g: GraphContext, terms: list[Term], output: list[Any]) -> Value:
    sizes = {label: size for term in terms for label, size in term.sizes.items()}
    letters = dict(zip(sizes, string.ascii_lowercase))
    *inputs, result = ("".join(letters[label] for label in own) for own in (*(t.labels for t in terms), output))
    node = g.op("Einsum", *(term.value for term in terms), equation_s=f"{','.join(inputs)}->{result}")
    return g.assume_shape(node, [sizes[label] for label in output])


@symbolic("aten::tensordot")
@parse_args("v", "v", "is", "is")
def tensordot(g: GraphContext, a: Value, b: Value, a_axes: list[int], b_axes: list[int]) -> Value:
    paired = {axis_of(b.rank, second): axis_of(a.rank, first) for first, second in zip(a_axes, b_axes)}
    terms = [Term(a, list(range(a.rank))), Term(b, [paired.get(axis, a.rank + axis) for axis in range(b.rank)])]
    return contract(g, terms, [label for term in terms for label in term.labels if label not in paired.values()])


@symbolic("aten::inner", promote=common(0, 1))
def inner(g: GraphContext, a: Value, b: Value) -> Value:
    return tensordot(g, a, b, [-1], [-1]) if a.rank and b.rank else g.call("aten::mul", a, b)


@symbolic("aten::bilinear")
def bilinear(g: GraphContext, a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    result = einsum(g, "...i,oij,...j->...o", [a, weight, b])
    return result if bias is None else result + bias
