"""A file's inputs and outputs: their values for the builder, and their shapes in the new file."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.importing import containers
from torch_onnx_legacy.options.settings import is_text
from torch_onnx_legacy.support.naming import describe_axis
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, dtype_name

Sizes = list[int | str | None] | None
_SMALL = 64


def fed_inputs(model: onnx.ModelProto, keeps_defaults: bool) -> list[onnx.ValueInfoProto]:
    """An input that is also an initializer is one that a caller may override, from IR version 4.

    A few integers are sizes or axes, which older opsets need to be fixed, and so never stay inputs.
    """
    stored = {x.name: x for x in model.graph.initializer}
    stored.update((x.values.name, x.values) for x in model.graph.sparse_initializer)

    def is_fed(name: str) -> bool:
        if (tensor := stored.get(name)) is None:
            return True
        is_sizes = tensor.data_type == tensor.INT64 and math.prod(tensor.dims) <= _SMALL
        is_dense = tensor.data_type != tensor.STRING and all(
            x.values.name != name for x in model.graph.sparse_initializer
        )
        return keeps_defaults and model.ir_version >= 4 and is_dense and not is_sizes

    return [x for x in model.graph.input if is_fed(x.name)]


def input_sizes(inputs: Sequence[onnx.ValueInfoProto], given: Any) -> dict[str, Sizes]:
    """Each input's shape, after `input_shapes`. Its keys are inputs, or the names of axes."""
    shapes = {x.name: containers.sizes_of(x.type) for x in inputs}
    if given is None:
        return shapes
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"input_shapes must be a dict such as {{'x': [1, 3, 224, 224]}}, not {given!r}.")
    labels = sorted({size for sizes in shapes.values() for size in sizes or () if isinstance(size, str)})
    by_label = {key: int(size) for key, size in given.items() if key in labels and _is_size(size)}
    for name in (key for key in given if key not in by_label):
        if name not in shapes:
            raise InvalidArgumentError(
                f"input_shapes has {name!r}: {given[name]!r}. It takes a list of sizes for an input, of {list(shapes)}"
                + f", or a size for an axis, of {labels}" * bool(labels)
                + "."
            )
        shapes[name] = _fixed(name, shapes[name], given[name])
    return {name: sizes and [by_label.get(size, size) for size in sizes] for name, sizes in shapes.items()}  # type: ignore[arg-type]


def _is_size(size: Any) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 <= int(size) < 2**62


def _fixed(name: str, declared: Sizes, sizes: Any) -> Sizes:
    if not isinstance(sizes, (list, tuple)) or not all(x is None or is_text(x) or _is_size(x) for x in sizes):
        raise InvalidArgumentError(
            f"input_shapes[{name!r}] must be a list of sizes, with None or a name for a dynamic axis, not {sizes!r}."
        )
    own: list[Any] = [None] * len(sizes) if declared is None else declared
    if len(own) != len(sizes) or any(isinstance(a, int) and b not in (None, a) for a, b in zip(own, sizes)):
        raise InvalidArgumentError(
            f"input_shapes[{name!r}] is {list(sizes)}, but the file's input has the shape {own}."
        )
    return [a if b is None else b if isinstance(b, str) else int(b) for a, b in zip(own, sizes)]


def require_static(shapes: Mapping[str, Sizes], target: str) -> None:
    if dynamic := {name: sizes for name, sizes in shapes.items() if sizes is None or not dims.is_static(sizes)}:
        found = ", ".join(
            f"{name!r} has the shape {'?' if sizes is None else sizes}" for name, sizes in dynamic.items()
        )
        raise InvalidArgumentError(
            f"{target} needs static shapes, but {found}. Fix the sizes with input_shapes (--input)."
        )


def enter(g: Builder, declared: onnx.ValueInfoProto, sizes: Sizes) -> Value:
    """Axes of one name get symbols of their own, since files often give one name to axes that differ."""
    value = containers.of_type(g, declared.type, ir.Value(), has_sizes=False)
    if isinstance(value, containers.Container):
        if g.opset < (15 if declared.type.HasField("optional_type") else 0):
            refuse("This opset has no optionals.")
        return value
    if value.dtype is None:
        raise InvalidArgumentError(f"The model is not valid: its input {declared.name!r} has no type.")
    g.check_dtype(value.dtype)
    if (target := g.options.target) and dtype_name(value.dtype) in target.missing_dtypes:
        refuse(f"It is {dtype_name(value.dtype)}, which {target.name} lacks.")
    g.store.finite.add(value)
    if sizes is None:
        return value
    shape: list[Size] = []
    for axis, size in enumerate(sizes):
        if not isinstance(size, int):
            symbol = g.store.symbol()
            symbol.label, symbol.axes = size, frozenset([describe_axis(declared.name, axis, size or "?")])
        shape.append(size if isinstance(size, int) else symbol.dim())
    return g.assume_shape(value, shape)


def leave(g: Builder, result: Any, declared: onnx.ValueInfoProto, taken: set[ir.Value]) -> Value:
    """The result of a node of its own, since each output needs a name of its own."""
    value = containers.in_graph(g, result)
    if value.dtype is None:
        g.declare(value, FROM_ONNX.get(declared.type.tensor_type.elem_type))
    if value.dtype is None:
        refuse("It comes from an unknown operator, and the file does not declare its type.")
    g.check_dtype(value.dtype)
    if (handle := g.handle(value)).producer is None or handle in taken:
        value = containers.renamed(g, value)
    taken.add(g.handle(value))
    return value


def redeclare(handle: ir.Value, declared: onnx.ValueInfoProto, sizes: Sizes, prefers_inferred: bool = False) -> None:
    """Give an input or an output of the new file what the old one said of it. `handle` has the inferred shape."""
    handle.doc_string = declared.doc_string or None
    if declared.type.WhichOneof("value") not in (None, "tensor_type"):
        handle.type = declared.type
    elif sizes is not None and handle.shape is None:
        handle.shape = sizes
    elif sizes is not None and handle.shape is not None and len(sizes) == len(handle.shape):
        pairs = zip(sizes, handle.shape)
        handle.shape = [
            new if isinstance(new, int) and (prefers_inferred or not isinstance(old, str)) else old
            for old, new in pairs
        ]
