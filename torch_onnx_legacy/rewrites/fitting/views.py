"""Gives a tensor another shape, or other dtype, virtually if the target cannot: the tools of the other rules here.

The shape that every target holds is that of one image, [1, channels, height, width], so rules fold axes into that.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import Refusal
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.fitting.judging import is_stored, judge, result_shapes, target_of, write_anyway
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import TO_ONNX

T = TypeVar("T")
_RESHAPES = "Reshape Flatten Squeeze Unsqueeze"


def fitting(op_types: str) -> Callable[[T], T]:
    """Registers a rule whose inputs all have static shapes."""
    return rule(op_types, When.FITTING)  # type: ignore[return-value]


def first_that_fits(build: Callable[[Any], T], choices: Iterable[Any]) -> T | None:
    for choice in choices:
        try:
            return build(choice)
        except Refusal:
            continue
    return None


def sizes(x: Value) -> Any:
    """Its shape, which is static."""
    return x.shape


def as_image(shape: Sequence[int]) -> tuple[int, ...]:
    """The last two axes stay, so that products and reductions along them need no other shape."""
    *first, height, width = 1, 1, *shape
    return 1, math.prod(first), height, width


def reshaped_from(g: Builder, x: Value) -> Iterator[Value]:
    """`x`, and the tensors that it is a reshape of."""
    yield x
    while x.producer and x.producer.op_type in _RESHAPES.split() and x not in g.store.pinned:
        yield (x := x.producer.inputs[0])


def view(g: Builder, x: Value, shape: Sequence[int]) -> Value:
    if x.shape == (shape := tuple(shape)):
        return x
    if 0 in shape:
        return g.full(shape, 0, x.dtype)
    if is_stored(x):
        return g.op("Reshape", x, list(shape))
    if x in g.fitting.twins:
        numbers, bound = g.fitting.twins[x]
        return from_numbers(g, view(g, numbers, shape), x.dtype, bound)
    return g.store.once(("view", x, shape), lambda: _new_view(g, x, shape))


def _new_view(g: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    sources = [source for source in reshaped_from(g, x) if source not in g.fitting.virtual][::-1]
    for source in sources:
        if source.shape == shape:
            return source
    for stops in ([shape], [as_image(shape), shape], [(1, math.prod(shape)), shape]):
        for source in sources:
            for stop in stops:
                source = source if source.shape == stop else _write(g, "Reshape", source, g.constant(stop, torch.int64))
            if source not in g.fitting.virtual:
                return source
    return _write(g, "Reshape", sources[0], g.constant(shape, torch.int64))


def _write(g: Builder, op_type: str, *inputs: Value, **attributes: Any) -> Value:
    binding = g.bind(node := NodeSpec(op_type, inputs, attributes))
    objection, is_slow = judge(g, node, binding)
    [result] = write_anyway(g, node, binding, objection)
    if objection or is_slow:
        g.fitting.virtual.add(result)
    return result


@fitting(_RESHAPES)
def _reshape(g: Builder, x: Value, *_: Any, node: NodeSpec, **__: Any) -> Value | None:
    [shape] = result_shapes(g, node)
    return view(g, x, shape) if shape is not None and None not in shape else None


def from_numbers(g: Builder, numbers: Value, dtype: torch.dtype, bound: int = 1) -> Value:
    """Whole float32 numbers from -`bound` to `bound`, or for bool 0 and 1, in `dtype`."""
    if is_stored(numbers):
        return g.cast(numbers, dtype)
    result = g.store.once(("typed", numbers, dtype), lambda: _write(g, "Cast", numbers, to=int(TO_ONNX[dtype])))
    g.fitting.twins[result] = numbers, bound
    return result


def counts_to(g: Builder) -> int:
    """The target's floats hold every whole number up to this."""
    return 2**11 if target_of(g).precision == "float16" else 2**24


def as_numbers(g: Builder, x: Value) -> Value:
    return g.fitting.twins[x][0] if x in g.fitting.twins else g.cast(x, torch.float32)
