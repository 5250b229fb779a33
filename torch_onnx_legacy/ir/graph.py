"""Values, nodes, graphs and models. Each value knows the node that makes it, and those that read it."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from torch_onnx_legacy.ir.tensors import Tensor

AttributeType = onnx.AttributeProto
"""Has the numbers of the types: `INT`, `INTS`, `TENSOR` and so on."""


class Attr(NamedTuple):
    name: str
    type: int
    value: Any
    reference: str = ""
    """In a function's body, the function's attribute that gives the value."""


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    name: str | None = None
    dtype: int | None = None
    shape: Sequence[int | str | None] | None = None
    """A size is a number, a label, or unknown."""
    is_sequence: bool = False
    type: onnx.TypeProto | None = None
    """The whole type, for one that the fields above cannot tell, such as a map."""
    const_value: Tensor | None = None
    doc_string: str | None = None
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)
    producer: "Node | None" = None
    index: int = 0
    """Which of its producer's outputs it is."""
    uses: dict[tuple["Node", int], None] = dataclasses.field(default_factory=dict)
    """The nodes that read it, each with the input's position."""
    is_graph_output: bool = False


class Node:
    __slots__ = ("attributes", "doc_string", "domain", "graph", "inputs", "meta", "name", "op_type", "outputs")

    def __init__(
        self,
        domain: str,
        op_type: str,
        inputs: Iterable[Value | None],
        attributes: Iterable[Attr],
        outputs: int | Sequence[Value] = 1,
    ) -> None:
        self.domain, self.op_type = domain, op_type
        self.inputs = list(inputs)
        """Change it through `set_input` only."""
        self.attributes = {attribute.name: attribute for attribute in attributes} if attributes else {}
        if isinstance(outputs, int):
            outputs = [Value()] if outputs == 1 else [Value() for _ in range(outputs)]
        self.outputs = outputs
        self.name: str | None = None
        self.doc_string: str | None = None
        self.graph: Graph | None = None
        self.meta: dict[str, Any] = {}
        for index, value in enumerate(self.inputs):
            if value is not None:
                value.uses[self, index] = None
        for index, value in enumerate(self.outputs):
            value.producer, value.index = self, index

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes[name].value if name in self.attributes else default

    def set_input(self, index: int, value: Value | None) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        if (old := self.inputs[index]) is not None:
            del old.uses[self, index]
        self.inputs[index] = value
        if value is not None:
            value.uses[self, index] = None

    def drop_inputs(self) -> None:
        for index in range(len(self.inputs)):
            self.set_input(index, None)

    def subgraphs(self) -> Sequence["Graph"]:
        return [a.value for a in self.attributes.values() if type(a.value) is Graph] if self.attributes else ()


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, followed by those of its subgraphs."""
    for node in nodes:
        yield node
        for graph in node.subgraphs():
            yield from walk(graph)


class Graph:
    def __init__(
        self,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        nodes: Iterable[Node],
        name: str | None = None,
        opset_imports: Mapping[str, int] | None = None,
    ) -> None:
        self.inputs, self.outputs, self.name = list(inputs), list(outputs), name
        self.opset_imports = dict(opset_imports or {})
        self.doc_string: str | None = None
        self.initializers: dict[str, Value] = {}
        self._nodes: dict[Node, None] = {}
        self.set_nodes(nodes)
        for value in self.outputs:
            value.is_graph_output = True

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def set_nodes(self, nodes: Iterable[Node]) -> None:
        earlier, self._nodes = self._nodes, dict.fromkeys(nodes)
        for node in earlier:
            node.graph = None
        for node in self._nodes:
            node.graph = self

    def add_initializer(self, value: Value) -> None:
        assert value.name is not None and value.const_value is not None
        self.initializers[value.name] = value

    def bypass(self, node: Node, replacement: Value) -> None:
        """Remove a node of one output, and put `replacement` wherever that was."""
        [old] = node.outputs
        if "name" in old.meta:
            replacement.meta["name"] = old.meta["name"]
        for reader, index in list(old.uses):
            reader.set_input(index, replacement)
        if old.is_graph_output:
            self.outputs = [replacement if value is old else value for value in self.outputs]
            old.is_graph_output, replacement.is_graph_output = False, True
        node.drop_inputs()
        node.graph = None
        del self._nodes[node]


@dataclasses.dataclass(eq=False, repr=False)
class Function:
    """A model-local function."""

    domain: str
    name: str
    graph: Graph
    attributes: Sequence[str]
    proto: onnx.FunctionProto | None = None
    """For one that was read, what is written again."""


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """All that a file holds."""

    graph: Graph
    ir_version: int
    functions: Sequence[Function] = ()
    producer_name: str = ""
    producer_version: str = ""
    domain: str | None = None
    model_version: int | None = None
    doc_string: str | None = None
    metadata_props: Mapping[str, str] = dataclasses.field(default_factory=dict)
