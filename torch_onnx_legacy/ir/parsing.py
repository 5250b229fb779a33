"""Builds the graph in memory from any exporter's protobuf messages, to look at and not to write again."""

import collections
from collections.abc import Iterable, MutableMapping
from typing import Any

import onnx

from torch_onnx_legacy.ir.graph import Attr, AttributeType, Function, Graph, Model, Node, Value
from torch_onnx_legacy.ir.tensors import ProtoTensor

_Values = MutableMapping[str, Value]


def parse_model(proto: onnx.ModelProto) -> Model:
    graph = _graph(proto.graph, {})
    graph.opset_imports = _imports(proto)
    return Model(graph, proto.ir_version, [parse_function(function) for function in proto.functions])


def parse_function(proto: onnx.FunctionProto) -> Function:
    values = {name: Value(name) for name in proto.input}
    inputs, nodes = [*values.values()], _nodes(proto.node, values)
    graph = Graph(inputs, [_named(name, values) for name in proto.output], nodes, opset_imports=_imports(proto))
    attributes = [*proto.attribute, *(default.name for default in proto.attribute_proto)]
    return Function(proto.domain, proto.name, graph, attributes, proto)


def _imports(proto: Any) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _graph(proto: onnx.GraphProto, outer: _Values) -> Graph:
    own = {name: Value(name) for name in (x.name for x in (*proto.input, *proto.initializer))}
    values = collections.ChainMap(own, outer) if outer else own
    for tensor in proto.initializer:
        value = own[tensor.name]
        value.const_value, value.dtype, value.shape = ProtoTensor(tensor), tensor.data_type, tuple(tensor.dims)
    nodes = _nodes(proto.node, values)
    inputs, outputs = ([_typed(_named(x.name, values), x.type) for x in side] for side in (proto.input, proto.output))
    graph = Graph(inputs, outputs, nodes, proto.name)
    for tensor in proto.initializer:
        graph.add_initializer(own[tensor.name])
    return graph


def _named(name: str, values: _Values) -> Value:
    return values.get(name) or values.setdefault(name, Value(name))


def _typed(value: Value, kind: onnx.TypeProto) -> Value:
    value.is_sequence = kind.HasField("sequence_type")
    tensor = (kind.sequence_type.elem_type if value.is_sequence else kind).tensor_type
    value.dtype = tensor.elem_type or None
    if tensor.HasField("shape"):
        value.shape = [x.dim_value if x.HasField("dim_value") else x.dim_param or None for x in tensor.shape.dim]
    return value


def _nodes(protos: Iterable[onnx.NodeProto], values: _Values) -> list[Node]:
    nodes = []
    for proto in protos:
        inputs = [_named(name, values) if name else None for name in proto.input]
        attributes = [_attribute(attribute, values) for attribute in proto.attribute]
        outputs = [Value(name) for name in proto.output]
        values.update(zip(proto.output, outputs))
        nodes.append(Node(_domain(proto.domain), proto.op_type, inputs, attributes, outputs))
    return nodes


def _attribute(proto: onnx.AttributeProto, values: _Values) -> Attr:
    if proto.ref_attr_name or proto.type == AttributeType.UNDEFINED:
        return Attr(proto.name, proto.type, None, proto.ref_attr_name)
    value = onnx.helper.get_attribute_value(proto)
    if proto.type == AttributeType.GRAPH:
        value = _graph(value, values)
    return Attr(proto.name, proto.type, ProtoTensor(value) if proto.type == AttributeType.TENSOR else value)
