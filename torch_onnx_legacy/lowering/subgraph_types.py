"""What is known about a value that comes out of one of several subgraphs, and the tensors in which it travels."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size, Symbol
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.shape_inference import Partial
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Value, python_type
from torch_onnx_legacy.lowering.compound import Complex, Compound, Quantized
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.tensor_lists import Flat, TensorList, empty_sequence
from torch_onnx_legacy.tensors.dtypes import NUMBER_DTYPES, dtype_name


class Port(NamedTuple):
    """One input or output of a subgraph. A size of None differs from one run of it to another."""

    dtype: torch.dtype
    shape: Partial
    is_sequence: bool = False


@dataclasses.dataclass(frozen=True)
class Form:
    kind: type
    """`Value`, or the class of a compound tensor, of a list or of a Python number."""
    ports: tuple[Port, ...]
    axis: int | None = None
    """A quantized tensor's."""
    is_natural: bool = False
    """Whether it is an int that is never negative."""
    rank: int = 0
    sizes: Partial | None = None
    """These two are a list's."""

    def __str__(self) -> str:
        if self.kind in NUMBER_DTYPES:
            return f"a Python {self.kind.__name__}"
        kind = "" if self.kind is Value else f"{self.kind.__name__.lower()} "
        return f"a {kind}{dtype_name(self.ports[0].dtype)} tensor of rank {len(self.ports[0].shape)}"


class Parts(NamedTuple):
    """A value taken apart. It has no form if it is None, which nothing reads."""

    form: Form | None
    tensors: Sequence[Value]


def take_apart(g: GraphContext, value: Any, newest: Symbol) -> Parts:
    """Its form says nothing about symbols made after `newest`, which mean nothing outside their subgraph."""
    if value is None:
        return Parts(None, ())
    if isinstance(value, SCALAR_TYPES):
        dtype = NUMBER_DTYPES[kind := python_type(value)]
        is_natural = kind is int and dims.at_least(value, 0)  # type: ignore[arg-type]
        return Parts(Form(kind, (Port(dtype, ()),), is_natural=is_natural), [g.tensor(value, dtype)])
    if isinstance(value, TensorList):
        dtype, rank = value.dtype, value.rank
        flat = Port(dtype, (None,)), Port(torch.int64, (None, rank + 1))
        own = flat if isinstance(value, Flat) else (Port(dtype, (None,) * rank, is_sequence=True),)
        sizes = None if value.sizes is None else outer_sizes(value.sizes, newest)
        return Parts(Form(type(value), own, rank=rank, sizes=sizes), value.parts)
    tensors = value.parts if isinstance(value, Compound) else (value,)
    ports = tuple(Port(x.dtype, outer_sizes(x.shape, newest)) for x in tensors)
    return Parts(Form(type(value), ports, getattr(value, "axis", None)), tensors)


def outer_sizes(shape: Partial, newest: Symbol) -> Partial:
    return tuple(size if size is not None and is_outer(size, newest) else None for size in shape)


def is_outer(size: Size, newest: Symbol) -> bool:
    return not any(newest < leaf for leaf in dims.leaves_of(size))


def join(a: Form | None, b: Form | None, what: str) -> Form | None:
    """What holds for both. `what` has a place for each in a sentence that says why there is no such form."""
    if a is None or b is None:
        return a or b
    if a.kind is not b.kind and a.kind in NUMBER_DTYPES and b.kind in NUMBER_DTYPES:
        return max(a, b, key=lambda form: list(NUMBER_DTYPES).index(form.kind))
    if {a.kind, b.kind} & NUMBER_DTYPES.keys() and Value in (a.kind, b.kind):
        a, b = (dataclasses.replace(form, kind=Value) for form in (a, b))
    signatures = [(form.kind, form.axis, [(port.dtype, len(port.shape)) for port in form.ports]) for form in (a, b)]
    if signatures[0] != signatures[1]:
        refuse(f"{what.format(a, b)}, and an ONNX value has one dtype and one rank. Make them agree.")
    ports = tuple(p._replace(shape=common_sizes(p.shape, q.shape)) for p, q in zip(a.ports, b.ports))
    sizes = b.sizes if a.sizes is None else a.sizes if b.sizes is None else common_sizes(a.sizes, b.sizes)
    return dataclasses.replace(a, ports=ports, is_natural=a.is_natural and b.is_natural, sizes=sizes)


def common_sizes(a: Partial, b: Partial) -> Partial:
    return tuple(m if m == n else None for m, n in zip(a, b))


def fitted(g: GraphContext, parts: Parts, form: Form, unknown: Size = 0) -> list[Value]:
    """The tensors for the ports of `form`, with placeholders for a value that nothing reads.

    A placeholder has the size `unknown` wherever its port's is not static.
    """
    if parts.form is None:
        return [_placeholder(g, port, unknown) for port in form.ports]
    return [g.cast(tensor, port.dtype) for tensor, port in zip(parts.tensors, form.ports)]


def _placeholder(g: GraphContext, port: Port, unknown: Size) -> Value:
    if port.is_sequence:
        return empty_sequence(g, port.dtype, len(port.shape))
    sizes = [size if isinstance(size, int) else unknown for size in port.shape]
    if not dims.is_static(sizes):
        return g.full(sizes, 0, port.dtype)
    return g.constant(torch.zeros((), dtype=port.dtype).expand(sizes))  # type: ignore[arg-type]


def put_together(g: GraphContext, form: Form | None, tensors: Iterator[Value]) -> Any:
    """The value, from as many of `tensors` as it takes."""
    if form is None:
        return None
    parts = [next(tensors) for _ in form.ports]
    for part, port in zip(parts, form.ports):
        if port.is_sequence:
            part._shape = (1,) * form.rank
            continue
        # Only new symbols are read from it: a placeholder does not have the sizes that its port claims.
        new = g.assume_shape(part, [None if isinstance(size, Dim) else size for size in port.shape]).shape
        part._shape = tuple(own if size is None else size for size, own in zip(port.shape, new))
    if form.kind in NUMBER_DTYPES:
        number = g.as_scalar(parts[0])
        if form.is_natural:
            dims.assume_at_least(number, 0)  # type: ignore[arg-type]
        return number
    if issubclass(form.kind, TensorList):
        return form.kind(tuple(parts), form.rank, form.sizes)
    if form.kind is Complex:
        parts[1]._shape = parts[0].shape
        return Complex(*parts)
    return Quantized(parts[0], parts[1], parts[2], form.axis) if form.kind is Quantized else parts[0]
