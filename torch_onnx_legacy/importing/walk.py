"""Walks a file's graph, and builds each node through `rewrites/versions.py`.

Functions are inlined: the file's own always, and the specification's where an operator has no other form. After a
refusal the walk goes on, so that one error lists them all.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from torch_onnx_legacy import ir, releases
from torch_onnx_legacy.builder import unchecked
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import Refusal, refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.errors import ExportError, InvalidArgumentError
from torch_onnx_legacy.importing import containers, control_flow, definitions
from torch_onnx_legacy.importing.ordering import needed
from torch_onnx_legacy.importing.shape_arithmetic import ShapeArithmetic
from torch_onnx_legacy.importing.stored_tensors import StoredTensors
from torch_onnx_legacy.rewrites.versions import has_rule, restate, schema_of
from torch_onnx_legacy.tensors.attributes import from_proto
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX

_DEEPEST_CALL = 64
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


class Fault(NamedTuple):
    node: str
    operator: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Scope:
    values: collections.ChainMap[str, Any]
    opsets: Mapping[str, int]
    declared: Mapping[str, onnx.TypeProto] = dataclasses.field(default_factory=dict)
    attributes: Mapping[str, onnx.AttributeProto] = dataclasses.field(default_factory=dict)
    """Those of the function that is being inlined."""
    prefix: str | None = ""
    """What goes before the names of nodes and values. None in a body from the specification, whose names go."""
    depth: int = 0


class Walk:
    def __init__(self, g: Builder, model: onnx.ModelProto, tensors: StoredTensors, stops_at_first: bool) -> None:
        self.g, self._tensors, self._stops_at_first = g, tensors, stops_at_first
        self.faults: dict[str, Fault] = {}
        self._functions = {(domain_of(f), f.name, releases.overload_of(f)): f for f in model.functions}
        self._shapes = ShapeArithmetic(g)
        self._stand_ins: set[Value] = set()
        """The results of refused nodes, and of those after them."""

    def graph(self, graph: onnx.GraphProto, outer: Scope, inputs: Mapping[str, Any]) -> list[Any]:
        """Its outputs."""
        nodes, read = needed(graph.node, (x.name for x in graph.output))
        stored = [*graph.initializer, *map(self._tensors.dense, graph.sparse_initializer)]
        declared = {x.name: x.type for x in (*graph.value_info, *graph.output)}
        scope = dataclasses.replace(outer, values=outer.values.new_child(dict(inputs)), declared=declared)
        for order, tensor in enumerate(stored):
            if tensor.name in read and tensor.name not in inputs:
                value = scope.values[tensor.name] = self._tensors.value(
                    self.g, tensor, f"{scope.prefix or ''}{tensor.name}"
                )
                value.handle.meta["order"] = order  # type: ignore[union-attr]
        for node in nodes:
            self._node(node, scope, read)
        return [_value(x.name, scope) for x in graph.output]

    def _node(self, node: onnx.NodeProto, scope: Scope, read: set[str]) -> None:
        g, node = self.g, _resolved(node, scope)
        inputs, start = [_value(name, scope) if name else None for name in node.input], len(g.nodes)
        is_doubtful = any(isinstance(x, Value) and x in self._stand_ins for x in inputs)
        if scope.prefix is not None:
            g.source = Fault(_name(node, scope), _operator(node), "")
        try:
            results = self._build(node, inputs, scope, read)
        except Exception as error:
            is_fatal = isinstance(error, (ExportError, Warning, MemoryError)) and not isinstance(error, Refusal)
            if is_fatal or scope.prefix is None or self._stops_at_first:
                raise
            if not is_doubtful or (isinstance(error, Refusal) and not any(map(_is_vague, inputs))):
                self._report(node, scope, inputs, error)
            results, is_doubtful = self._typed(node, inputs, scope, [ir.Value() for _ in node.output]), True
        self._stand_ins.update(x for x in results if is_doubtful and isinstance(x, Value) and x.const is None)
        for name, x in zip(node.output, results):
            if type(x) is Value and not x.has_rank and (sizes := containers.sizes_of(scope.declared.get(name))):
                g.assume_shape(x, [None] * len(sizes))  # Declared sizes are often stale, but a rank is not.
            scope.values[name] = x
        if scope.prefix is not None:
            _keep_names(node, scope.prefix, g.nodes[start:], results)

    def _report(self, node: onnx.NodeProto, scope: Scope, inputs: Sequence[Any], error: Exception) -> None:
        if any(map(unchecked.is_untyped, inputs)):
            reason = "An input comes from an unknown operator, and the file does not declare its type in value_info."
        elif isinstance(error, Refusal):
            reason = error.reason
        else:
            reason = f"It is not a valid node, or has a form that is not converted. {type(error).__name__}: {error}"
        self.faults[_name(node, scope)] = Fault(_name(node, scope), _operator(node), reason)

    def _build(self, node: onnx.NodeProto, inputs: list[Any], scope: Scope, read: set[str]) -> Sequence[Any]:
        g, domain, opset = self.g, domain_of(node), scope.opsets.get("", self.g.opset)
        if (function := self._functions.get((domain, node.op_type, releases.overload_of(node)))) is not None:
            prefix = None if scope.prefix is None else f"{scope.prefix}{node.name or node.output[0]}/"
            return self._call(function, node, inputs, dataclasses.replace(scope, prefix=prefix), read)
        if domain and not has_rule(_operator(node)):
            return self._as_it_is(node, inputs, scope)
        if node.op_type == "Constant":
            return [self._constant(node, scope)]
        schema = None if domain else schema_of(node.op_type, opset)
        attributes = {x.name: self._attribute(x, scope) for x in node.attribute}
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        spec = NodeSpec(_operator(node), tuple(inputs), attributes, _output_count(node, schema, read), opset)
        try:
            if node.op_type in control_flow.BUILDERS and schema:
                if schema.name == "Scan" and schema.since_version < 9:
                    refuse("The Scan of opset 8, with its batch axis, is not converted.")
                if (results := control_flow.BUILDERS[node.op_type](g, *inputs, **attributes)) is None:
                    refuse(f"{node.op_type} has no form in this case.")
                return results
            if containers.handles(spec):
                return containers.build(g, spec)
            return definitions.evaluated(g, node, inputs, opset) or self._shapes.build(spec, lambda: restate(g, spec))
        except Refusal as refusal:
            if (
                schema is None
                or (body := definitions.body_of(schema, _only(node, spec.outputs), inputs, opset)) is None
            ):
                raise
            try:
                return self._call(
                    body, _only(node, spec.outputs), inputs, dataclasses.replace(scope, prefix=None), read
                )
            except Refusal as inner:
                raise (refusal if g.options.is_restricted and schema_at(node.op_type, g.opset) else inner) from None

    def _call(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: Sequence[Any], outer: Scope, read: set[str]
    ) -> list[Any]:
        if outer.depth > _DEEPEST_CALL:
            raise InvalidArgumentError(f"The model is not valid: its function {function.name!r} calls itself.")
        scope = Scope(
            outer.values.new_child({**dict.fromkeys(function.input), **dict(zip(function.input, inputs))}),
            {**outer.opsets, **opsets_of(function)},
            {x.name: x.type for x in releases.types_in(function)},
            {x.name: x for x in (*function.attribute_proto, *node.attribute)},
            outer.prefix,
            outer.depth + 1,
        )
        wanted = [own for own, name in zip(function.output, node.output) if name in read]
        nodes, inner_read = needed(function.node, wanted)
        for inner in nodes:
            self._node(inner, scope, inner_read)
        return [_value(name, scope) if name in wanted else None for name in function.output]

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        if attribute.type == attribute.TENSOR:
            return self._tensors.weight(attribute.t).evaluate()
        if attribute.type != attribute.GRAPH:
            return from_proto(attribute)
        names = [x.name for x in attribute.g.input]
        return control_flow.Body(attribute.g, lambda inputs: self.graph(attribute.g, scope, dict(zip(names, inputs))))

    def _constant(self, node: onnx.NodeProto, scope: Scope) -> Value:
        [attribute] = node.attribute
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name.startswith("value_string"):
            value = onnx.numpy_helper.from_array(np.array(value, object))
        elif attribute.name == "sparse_value":
            value = self._tensors.dense(value)
        elif attribute.name != "value":
            return restate(self.g, NodeSpec("Constant", (), {attribute.name: from_proto(attribute)}))[0]
        return self._tensors.value(self.g, value, f"{scope.prefix or ''}{node.output[0]}", is_initializer=False)

    def _as_it_is(self, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope) -> list[Value]:
        """A node of another domain."""
        g, domain = self.g, domain_of(node)
        g.domain_versions.setdefault(domain, scope.opsets.get(domain, 1))
        attributes = [
            ir.Attr(x.name, x.type, control_flow.of_unknown_operator(g, self._attribute(x, scope)))
            if x.type == x.GRAPH
            else self._kept(x)
            for x in node.attribute
        ]
        handles = [None if x is None else g.handle(containers.in_graph(g, x)) for x in inputs]
        g.append(written := ir.Node(domain, node.op_type, handles, attributes, len(node.output)))
        results = self._typed(node, inputs, scope, written.outputs)
        for name, x, handle in zip(node.output, results, written.outputs):
            handle.meta["is_absent"] = not name
            handle.type = x.kind if isinstance(x, containers.Container) else None
        g.store.unchecked += results
        return results

    def _kept(self, attribute: onnx.AttributeProto) -> ir.Attr:
        if attribute.t.data_location == onnx.TensorProto.EXTERNAL:
            return ir.Attr(attribute.name, attribute.type, self._tensors.weight(attribute.t))
        return ir.Attr(attribute.name, attribute.type, attribute)

    def _typed(
        self, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope, handles: Sequence[ir.Value]
    ) -> list[Value]:
        """Results that are not computed here, with the types that the file or ONNX's inference gives them."""
        kinds, domain = [scope.declared.get(name) for name in node.output], domain_of(node)
        if None in kinds and (schema := releases.onnx_schema(node.op_type, scope.opsets.get(domain, 1), domain)):
            spec = NodeSpec(node.op_type, tuple(inputs), {}, len(node.output))
            with contextlib.suppress(Exception):
                found = containers.inferred_types(schema, spec, map(self._kept, node.attribute))
                kinds = [kind or other for kind, other in zip(kinds, found)]
        usable = (kind if kind and kind.tensor_type.elem_type in (0, *FROM_ONNX) else None for kind in kinds)
        return [containers.of_type(self.g, kind, handle) for kind, handle in zip(usable, handles)]


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def opsets_of(proto: Any) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in proto.opset_import}


def _operator(node: onnx.NodeProto) -> str:
    return f"{node.domain}::{node.op_type}" if domain_of(node) else node.op_type


def _name(node: onnx.NodeProto, scope: Scope) -> str:
    name = repr(f"{scope.prefix}{node.name or next(iter(node.output), '')}")
    return name if node.name else f"the node that gives {name}"


def _value(name: str, scope: Scope) -> Any:
    if name not in scope.values:
        raise InvalidArgumentError(f"The model is not valid: it reads the value {name!r}, which nothing gives.")
    return scope.values[name]


def _is_vague(x: Any) -> bool:
    return type(x) is Value and (x.dtype is None or not x.has_rank)


def _resolved(node: onnx.NodeProto, scope: Scope) -> onnx.NodeProto:
    """With the calling node's attributes in place of references to them."""
    if not any(x.ref_attr_name for x in node.attribute):
        return node
    result = onnx.NodeProto()
    result.CopyFrom(node)
    del result.attribute[:]
    for attribute in node.attribute:
        if (
            given := scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        ) is not None:
            result.attribute.append(given)
            result.attribute[-1].name = attribute.name
    return result


def _output_count(node: onnx.NodeProto, schema: Any, read: set[str]) -> int:
    """Without the optional outputs that nothing reads. The number of BatchNormalization's tells whether it trains."""
    count = len(node.output)
    while count > 1 and node.output[count - 1] not in read:
        is_optional = schema is None or (count <= len(schema.outputs) and schema.outputs[count - 1].option == _OPTIONAL)
        if not is_optional or (node.op_type == "BatchNormalization" and node.output[count - 1]):
            break
        count -= 1
    return count


def _only(node: onnx.NodeProto, count: int) -> onnx.NodeProto:
    """With its first `count` outputs."""
    result = onnx.NodeProto()
    result.CopyFrom(node)
    del result.output[count:]
    return result


def _keep_names(node: onnx.NodeProto, prefix: str, built: Sequence[ir.Node], results: Sequence[Any]) -> None:
    """Of the nodes that were built for it, the one of its own type or else the last gets its name."""
    made = set(built)
    handles = {name: x.handle for name, x in zip(node.output, results) if name and type(x) is Value and x.handle}
    own = {name: handle for name, handle in handles.items() if handle.producer in made}
    for name, handle in own.items():
        handle.meta["name"] = prefix + name
    heirs = [x for x in built if x.op_type == node.op_type and "part_of" not in x.meta][-1:]
    for heir in heirs or [x.producer for x in own.values() if x.producer and "part_of" not in x.producer.meta][:1]:
        heir.doc_string = node.doc_string or None
        heir.meta.update({"name": prefix + node.name} if node.name else {})
    for part in ir.walk(built):
        part.meta.setdefault("part_of", prefix + node.name)
