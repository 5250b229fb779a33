"""Sequences, optionals and maps, and the types of all values as a file writes them.

A sequence whose length is known is a Python list, and an optional that is known to be full or empty needs no node
either. So most of them disappear, and convert to any opset. The others pass through their nodes as they are.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import NodeSpec, Origin, Value, known_ints
from torch_onnx_legacy.importing.stored_tensors import type_name
from torch_onnx_legacy.ir.serializing import add_attributes
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, STRING, TO_ONNX


class Container(Value):
    """A value of the graph that is no tensor. Its `dtype` means nothing."""

    __slots__ = ("kind",)

    def __init__(self, g: Builder, kind: onnx.TypeProto, handle: ir.Value) -> None:
        super().__init__(g, STRING, None, Origin.DATA)
        self.kind, self.handle = kind, handle


class Items(NamedTuple):
    """A sequence of a known length."""

    tensors: Sequence[Value]
    dtype: torch.dtype


class Maybe(NamedTuple):
    """An optional that is known to hold `element`, or to be empty and of the type `kind`."""

    element: Any
    kind: onnx.TypeProto | None = None


def is_container(x: Any) -> bool:
    return isinstance(x, (Container, Items, Maybe))


def type_of(x: Any) -> onnx.TypeProto:
    """With the static sizes alone."""
    if isinstance(x, Container):
        return x.kind
    if isinstance(x, Items):
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(TO_ONNX[x.dtype], None))
    if isinstance(x, Maybe):
        return onnx.helper.make_optional_type_proto(x.kind or type_of(x.element))
    if x is None or x.dtype is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape] if x.has_rank else None
    return onnx.helper.make_tensor_type_proto(TO_ONNX[x.dtype], shape)


def sizes_of(kind: onnx.TypeProto | None) -> list[int | str | None] | None:
    """Some exporters write an unknown size as -1."""
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    sizes = kind.tensor_type.shape.dim
    return [x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in sizes]


def of_type(g: Builder, kind: onnx.TypeProto | None, handle: ir.Value, has_sizes: bool = True) -> Value:
    """A value of which only the type is known, if that."""
    if kind is not None and kind.WhichOneof("value") not in (None, "tensor_type"):
        return Container(g, kind, handle)
    code = 0 if kind is None else kind.tensor_type.elem_type
    if code and code not in FROM_ONNX:
        refuse(f"Tensors of {type_name(code)} are not converted.")
    value = Value(g, FROM_ONNX.get(code), None, Origin.DATA)  # type: ignore[arg-type]
    value.handle = handle
    if has_sizes and (sizes := sizes_of(kind)) is not None:
        g.assume_shape(value, [size if isinstance(size, int) else None for size in sizes])
    return value


def in_graph(g: Builder, x: Any) -> Any:
    """With the nodes that make it, if it has had none."""
    if isinstance(x, Items):
        attributes = {} if x.tensors else {"dtype": int(TO_ONNX[x.dtype])}
        return _as_it_is(g, NodeSpec("SequenceConstruct" if x.tensors else "SequenceEmpty", (*x.tensors,), attributes))[
            0
        ]
    if isinstance(x, Maybe):
        node = (
            NodeSpec("Optional", (), {"type": x.kind}) if x.element is None else NodeSpec("Optional", (x.element,), {})
        )
        return _as_it_is(g, node)[0]
    return x


def renamed(g: Builder, x: Value) -> Value:
    """The same as the result of a node of its own. Identity takes sequences only from opset 14."""
    if not isinstance(x, Container):
        if x.dtype is None:
            return g.node("Identity", [x], {}, 1)[0]
        return g.unfolded("Identity", x)
    if g.opset >= 14 or not x.kind.HasField("sequence_type"):
        return _as_it_is(g, NodeSpec("Identity", (x,), {}))[0]
    spare = g.constant([0], FROM_ONNX[x.kind.sequence_type.elem_type.tensor_type.elem_type])
    longer = _as_it_is(g, NodeSpec("SequenceInsert", (x, spare), {}))
    return _as_it_is(g, NodeSpec("SequenceErase", (*longer,), {}))[0]


def handles(node: NodeSpec) -> bool:
    return (
        "Sequence" in node.op_type.replace("ReverseSequence", "")
        or node.op_type.startswith("Optional")
        or any(map(is_container, node.inputs))
    )


def build(g: Builder, node: NodeSpec) -> Sequence[Any]:
    if (
        node.op_type in _WITHOUT_NODES
        and (result := _WITHOUT_NODES[node.op_type](g, *node.inputs, **node.attributes)) is not None
    ):
        return [result]
    return _as_it_is(g, node)


def inferred_types(schema: Any, node: NodeSpec, attributes: Iterable[ir.Attr]) -> list[onnx.TypeProto | None]:
    """What ONNX's own inference says of the outputs."""
    names = ["" if x is None else f"in{index}" for index, x in enumerate(node.inputs)]
    proto = onnx.helper.make_node(schema.name, names, [f"out{i}" for i in range(node.outputs)], domain=schema.domain)
    add_attributes(proto.attribute, attributes)
    types = {name: type_of(x) for name, x in zip(names, node.inputs) if name}
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types)
    return [found.get(name) for name in proto.output]


def _as_it_is(g: Builder, node: NodeSpec) -> list[Value]:
    if (schema := schema_at(node.op_type, g.opset)) is None:
        refuse(f"It needs {node.op_type}, which this opset does not have.")
    g.require_operator(node.op_type, "It works on a sequence or an optional that is known only at run time")
    node = node._replace(inputs=tuple(in_graph(g, x) for x in node.inputs))
    attributes = [
        ir.Attr(name, ir.AttributeType.TYPE_PROTO, onnx.helper.make_attribute(name, value))
        if isinstance(value, onnx.TypeProto)
        else attrs.to_ir({name: value})[0]
        for name, value in node.attributes.items()
    ]
    try:
        kinds = inferred_types(schema.onnx_schema, node, attributes)
    except onnx.checker.ValidationError:
        refuse(f"At this opset, {node.op_type} does not take inputs of these types.")
    handles = [None if x is None else g.handle(x) for x in node.inputs]
    g.append(written := ir.Node("", node.op_type, handles, attributes, node.outputs))
    return [of_type(g, kind, handle) for kind, handle in zip(kinds, written.outputs)]


def _place(items: Any, position: Value | None, default: int) -> int | None:
    if not isinstance(items, Items) or (position is not None and position.const is None):
        return None
    place = default if position is None else int(position.const)  # type: ignore[arg-type]
    return place + len(items.tensors) if place < 0 else place


def _at(g: Builder, items: Any, position: Value) -> Value | None:
    return None if (place := _place(items, position, 0)) is None else items.tensors[place]


def _insert(g: Builder, items: Any, tensor: Value, position: Value | None = None) -> Items | None:
    if not isinstance(items, Items) or (place := _place(items, position, len(items.tensors))) is None:
        return None
    return Items([*items.tensors[:place], tensor, *items.tensors[place:]], items.dtype)


def _erase(g: Builder, items: Any, position: Value | None = None) -> Items | None:
    if (place := _place(items, position, -1)) is None:
        return None
    return Items([*items.tensors[:place], *items.tensors[place + 1 :]], items.dtype)


def _concat(g: Builder, items: Any, axis: int, new_axis: int = 0) -> Value | None:
    if not isinstance(items, Items) or not items.tensors or not all(x.has_rank for x in items.tensors):
        return None
    return (g.stack if new_axis else g.concat)(items.tensors, axis)


def _split(g: Builder, x: Value, split: Value | None = None, axis: int = 0, keepdims: int = 1) -> Items | None:
    sizes: Any = (1,) if split is None else known_ints(split)
    if sizes is None or not x.has_rank:
        return None
    if split is None or not split.rank:
        if not dims.is_static((whole := x.shape[axis], each := sizes[0])):
            return None
        sizes = [min(each, whole - start) for start in range(0, whole, each)]
    pieces = g.split(x, sizes, axis)
    return Items([g.squeeze(piece, [axis]) for piece in pieces] if split is None and not keepdims else pieces, x.dtype)


def _has_element(g: Builder, x: Any = None) -> Value | None:
    if isinstance(x, Container) and x.kind.HasField("optional_type"):
        return None
    return g.constant((x.element if isinstance(x, Maybe) else x) is not None)


def _element(g: Builder, x: Any) -> Any:
    if isinstance(x, Container) and x.kind.HasField("optional_type"):
        return None
    return x.element if isinstance(x, Maybe) else x


_WITHOUT_NODES: dict[str, Callable[..., Any]] = {
    "Identity": lambda g, x: x,
    "SequenceEmpty": lambda g, dtype=1: Items([], FROM_ONNX[dtype]),
    "SequenceConstruct": lambda g, *tensors: Items(tensors, tensors[0].dtype),
    "SequenceLength": lambda g, items: g.constant(len(items.tensors)) if isinstance(items, Items) else None,
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "ConcatFromSequence": _concat,
    "SplitToSequence": _split,
    "Optional": lambda g, element=None, type=None: Maybe(element, type),
    "OptionalHasElement": _has_element,
    "OptionalGetElement": _element,
}
