"""Fills protobuf messages from the graph in memory. A main graph's initializers are left to the streaming writer."""

from collections.abc import Iterable
from typing import Any

import onnx

from torch_onnx_legacy.ir.graph import Attr, AttributeType, Function, Graph, Node, Value
from torch_onnx_legacy.ir.tensors import ProtoTensor, Tensor


def add_nodes(field: Any, nodes: Iterable[Node]) -> None:
    for node in nodes:
        proto = field.add(
            input=_names(node.inputs),
            output=_names(node.outputs),
            name=node.name,
            op_type=node.op_type,
            domain=node.domain or None,
            doc_string=node.doc_string,
        )
        if node.attributes:
            add_attributes(proto.attribute, node.attributes.values())
        if node.op_type == "Constant" and any(user.op_type == "Pad" and i == 1 for user, i in node.outputs[0].uses):
            _spell_out(proto.attribute[0].t)


def _spell_out(amounts: onnx.TensorProto) -> None:
    """RKNN's converter writes into a Pad's amounts, and fails where they are stored as raw bytes."""
    if amounts.raw_data:
        amounts.int64_data.extend(onnx.numpy_helper.to_array(amounts).flatten().tolist())
        amounts.ClearField("raw_data")


def add_attributes(field: Any, attributes: Iterable[Attr]) -> None:
    for name, kind, value, reference in attributes:
        proto = field.add(name=name, type=kind)
        if reference:
            proto.ref_attr_name = reference
        elif isinstance(value, onnx.AttributeProto):
            proto.MergeFrom(value)
        elif kind == AttributeType.INT:
            proto.i = value
        elif kind == AttributeType.INTS:
            proto.ints.extend(value)
        elif kind == AttributeType.TENSOR:
            _fill_tensor(proto.t, value)
        elif kind == AttributeType.FLOAT:
            proto.f = value
        elif kind == AttributeType.FLOATS:
            proto.floats.extend(value)
        elif kind == AttributeType.STRING:
            proto.s = _encoded(value)
        elif kind == AttributeType.STRINGS:
            proto.strings.extend(map(_encoded, value))
        elif kind == AttributeType.TENSORS:
            for tensor in value:
                _fill_tensor(proto.tensors.add(), tensor)
        else:
            _fill_subgraph(proto.g, value)


def add_value(field: Any, value: Value) -> None:
    proto = field.add(name=value.name, doc_string=value.doc_string)
    if value.type is not None:
        proto.type.CopyFrom(value.type)
    if value.type is not None or value.dtype is None:
        return
    tensor = (proto.type.sequence_type.elem_type if value.is_sequence else proto.type).tensor_type
    tensor.elem_type = value.dtype
    if value.shape is not None:
        tensor.shape.SetInParent()
        for size in value.shape:
            tensor.shape.dim.add(**{"dim_value" if isinstance(size, int) else "dim_param": size})


def add_inner_values(field: Any, nodes: Iterable[Node]) -> None:
    """The types of other domains' results, which a runtime may be unable to infer."""
    for node in nodes:
        for value in node.outputs if node.domain else ():
            if value.name and value.dtype is not None and not value.is_graph_output:
                add_value(field, value)


def add_function(field: Any, function: Function) -> None:
    if function.proto is not None:
        field.add().CopyFrom(function.proto)
        return
    graph = function.graph
    proto = field.add(
        name=function.name,
        domain=function.domain,
        input=_names(graph.inputs),
        output=_names(graph.outputs),
        attribute=function.attributes,
    )
    add_nodes(proto.node, graph)
    add_imports(proto.opset_import, graph)


def add_imports(field: Any, graph: Graph) -> None:
    for domain, version in graph.opset_imports.items():
        field.add(domain=domain, version=version)


def _fill_subgraph(proto: onnx.GraphProto, graph: Graph) -> None:
    proto.name = graph.name or ""
    add_nodes(proto.node, graph)
    add_inner_values(proto.value_info, graph)
    for field, values in ((proto.input, graph.inputs), (proto.output, graph.outputs)):
        for value in values:
            add_value(field, value)


def _fill_tensor(proto: onnx.TensorProto, tensor: Tensor) -> None:
    if isinstance(tensor, ProtoTensor):
        proto.CopyFrom(tensor.proto)
    else:
        proto.dims.extend(tensor.sizes)
        proto.data_type, proto.raw_data = tensor.dtype, tensor.tobytes()


def _names(values: Iterable[Value | None]) -> list[str]:
    return [(value and value.name) or "" for value in values]


def _encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode()
