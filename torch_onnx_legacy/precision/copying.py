"""Copies a finished graph node by node. What a subclass adds goes through a builder, and so obeys the target."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.passes.dead_nodes import live_nodes
from torch_onnx_legacy.passes.fixed_values import place_constants, place_weights
from torch_onnx_legacy.passes.names import name_nodes
from torch_onnx_legacy.rewrites import applying
from torch_onnx_legacy.support.naming import Namer
from torch_onnx_legacy.tensors.weights import Weight, weight_of

Ranges = Mapping[ir.Value, tuple[float, float]]
"""The least and the greatest element that each value had on the examples."""


def fixed(x: ir.Value | None) -> Weight | None:
    """The contents of an initializer, or of a `Constant` node's result."""
    if x is not None and x.producer is not None and (x.producer.domain, x.producer.op_type) == ("", "Constant"):
        return contents if isinstance(contents := x.producer.attribute("value"), Weight) else None
    return weight_of(x)


def dtype_of(x: ir.Value | None) -> torch.dtype | None:
    """None for a value that only other domains' operators and control flow touch."""
    if (weight := fixed(x)) is not None:
        return weight.torch_dtype
    return known.dtype if x is not None and type(known := x.meta.get("value")) is Value else None


def floats_of(values: Sequence[ir.Value | None]) -> list[ir.Value]:
    return [x for x in values if x is not None and dtype_of(x) == torch.float32]


class Copier:
    """Its methods take values and nodes of the old graph, and give the builder's values, which are of the new one."""

    def __init__(self, options: Options) -> None:
        self.g = Builder(options, applying)
        self.values: dict[ir.Value, Value] = {}

    def rewrite(self, node: ir.Node) -> bool:
        """Builds a node of the main graph in another way, or returns False."""
        return False

    def restore(self, x: ir.Value) -> Value | None:
        """`x` in its own dtype, if the new graph holds it in another form."""
        return None

    def run(self, model: ir.Model) -> ir.Model:
        g, old = self.g, model.graph
        inputs = [self._enter(x) for x in old.inputs if x.name not in old.initializers]
        for node in (node for node in old if not fixed(node.outputs[0])):
            start, g.doc_string = len(g.nodes), node.doc_string
            if node.domain or not self.rewrite(node):
                self.values.update(zip(node.outputs, self.copy(node)))
            for part in g.nodes[start:]:
                part.meta.setdefault("part_of", node.name)
        outputs: list[ir.Value] = []
        for x in old.outputs:
            if x.producer and ((handle := g.handle(self.value(x))).producer is None or handle in outputs):
                self.values[x] = g.unfolded("Identity", self.value(x))  # Each needs a node and a name of its own.
            outputs.append(handle := g.handle(self.value(x)))
            handle.name, handle.dtype, handle.shape, handle.doc_string = x.name, x.dtype, x.shape, x.doc_string
        graph = ir.Graph(inputs, outputs, live_nodes(g.nodes, outputs), old.name, old.opset_imports)
        graph.doc_string = old.doc_string
        for x in (x for x in old.initializers.values() if not x.uses):  # The grid of a quantized input or output.
            graph.add_initializer(_like(x))
        names = Namer([*graph.initializers, *(x.name or "" for x in (*inputs, *outputs))])
        place_constants(graph, g.options)
        place_weights(graph, g.options, names)
        name_nodes(graph, names, g.taken_names)
        return dataclasses.replace(model, graph=graph)

    def value(self, x: ir.Value) -> Value:
        if x not in self.values:
            if (restored := self.restore(x)) is not None:
                self.values[x] = restored
            elif x.producer is not None:  # A Constant node, which is copied where it is first needed.
                self.values[x] = self.copy(x.producer)[0]
            else:
                self._enter(x)
        return self.values[x]

    def copy(
        self, node: ir.Node, changed: Mapping[int, Value] | None = None, dtype: torch.dtype | None = None
    ) -> list[Value]:
        """The node as it is, but for the inputs in `changed`. With `dtype`, its float32 results are of that type."""
        self.g.append(new := self._node(node, changed or {}))
        floats = floats_of(node.outputs) if dtype else ()
        results = []
        for x, handle in zip(node.outputs, new.outputs):
            results.append(self._typed(x, handle, dtype if x in floats else dtype_of(x)))
            handle.dtype = None if x in floats else handle.dtype
        return results

    def store(self, x: ir.Value, suffix: str, weight: Weight) -> Value:
        """An initializer in place of `x`. The builder may not fold it, which would make floats of it again."""
        result = self.g.store.initializer(weight, f"{x.name}.{suffix}", Origin.SIZE)
        self.g.handle(result).meta["order"] = x.meta.get("order", float("inf"))
        return result

    def _node(self, node: ir.Node, changed: Mapping[int, Value]) -> ir.Node:
        inputs = [x and self.g.handle(changed[i] if i in changed else self.value(x)) for i, x in enumerate(node.inputs)]
        attributes = [
            x._replace(value=self._subgraph(x.value)) if type(x.value) is ir.Graph else x
            for x in node.attributes.values()
        ]
        new = ir.Node(node.domain, node.op_type, inputs, attributes, [*map(_like, node.outputs)])
        new.doc_string = node.doc_string
        new.meta.update(name=node.name, part_of=node.name, scope=self.g.scope)
        return new

    def _subgraph(self, graph: ir.Graph) -> ir.Graph:
        """What it reads from the main graph is restored there, before the node that holds it."""
        inputs, nodes = [*map(self._enter, graph.inputs)], []
        for node in graph:
            nodes.append(new := self._node(node, {}))
            self.values.update((x, self._typed(x, own, None)) for x, own in zip(node.outputs, new.outputs))
        return ir.Graph(inputs, [self.g.handle(self.value(x)) for x in graph.outputs], nodes, graph.name)

    def _enter(self, x: ir.Value) -> ir.Value:
        self.values[x] = self._typed(x, handle := _like(x), dtype_of(x))
        return handle

    def _typed(self, x: ir.Value, handle: ir.Value, dtype: Any) -> Value:
        value, weight, known = Value(self.g, dtype, None, Origin.DATA), fixed(x), x.meta.get("value")
        value.handle = handle
        if weight is not None:
            return self.g.assume_shape(value, weight.sizes)
        if type(known) is Value and known.has_rank:
            return self.g.assume_shape(value, [size if isinstance(size, int) else None for size in known.shape])
        return value


def _like(x: ir.Value) -> ir.Value:
    meta = {key: x.meta[key] for key in x.meta if key in ("order", "is_initializer", "is_absent", "quantization")}
    meta.update({"name": x.name} if x.name else {})
    return dataclasses.replace(x, meta=meta, producer=None, uses={}, is_graph_output=False)
