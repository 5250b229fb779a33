"""A model as text for people to read: a line for each input, weight, node and output."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from torch_onnx_legacy import ir
from torch_onnx_legacy.encoding.writer import initializers
from torch_onnx_legacy.tensors.weights import Weight

_MOST_ELEMENTS = 8


def to_text(model: ir.Model) -> str:
    graph = model.graph
    lines = [f"ONNX model, opset {graph.opset_imports['']}, IR version {model.ir_version}"]
    lines += [f"domain {domain}, version {version}" for domain, version in graph.opset_imports.items() if domain]
    lines += [f"metadata {_quoted(key)} = {_quoted(text)}" for key, text in model.metadata_props.items()]
    lines += [f"input {_name(value)}: {_type(value.dtype, value.shape)}" for value in graph.inputs]
    lines += [
        f"weight {_name(graph.initializers[n])}: {_type(w.dtype, w.sizes)}" for n, w in initializers(model).items()
    ]
    lines += _nodes(graph, "  ")
    lines += [f"output {_name(value)}: {_value_type(value)}" for value in graph.outputs]
    for function in model.functions:
        parameters = ", ".join([*map(_name, function.graph.inputs), *(f"@{name}" for name in function.attributes)])
        lines += [f"function {function.domain}::{function.name}({parameters})", *_nodes(function.graph, "  ")]
        lines.append(f"  return {', '.join(map(_name, function.graph.outputs))}")
    return "\n".join(lines)


def _nodes(graph: ir.Graph, indent: str) -> Iterator[str]:
    for node in graph:
        inner = {name: a.value for name, a in node.attributes.items() if isinstance(a.value, ir.Graph)}
        attributes = [
            f"{name}={f'@{a.reference}' if a.reference else _attribute(a.value)}"
            for name, a in node.attributes.items()
            if name not in inner
        ]
        arguments = ", ".join([*map(_name, node.inputs), *attributes])
        operator = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        comment = f"  # {node.doc_string}" if node.doc_string else ""
        comment = f"  # {_quoted(node.name or '')}{comment}" if "guard" in node.meta else comment
        yield f"{indent}{', '.join(map(_name, node.outputs))} = {operator}({arguments}){comment}"
        for name, block in inner.items():
            yield f"{indent}  {name}({', '.join(f'{_name(value)}: {_value_type(value)}' for value in block.inputs)}):"
            yield from _nodes(block, indent + "    ")
            yield f"{indent}    return {', '.join(map(_name, block.outputs))}"


def _value_type(value: ir.Value) -> str:
    if value.type is not None:
        return str(value.type.WhichOneof("value")).removesuffix("_type")
    return "sequence of " * value.is_sequence + _type(value.dtype, value.shape)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _name(value: ir.Value | None) -> str:
    if value is None or value.name is None:
        return "_"
    return value.name if value.name.isprintable() and not set(value.name) & set(' ,()"=:') else _quoted(value.name)


def _type(dtype: int | None, shape: Sequence[Any] | None) -> str:
    sizes = "..." if shape is None else ", ".join(str(s) if str(s).isprintable() else _quoted(str(s)) for s in shape)
    return f"{'?' if dtype is None else ir.numpy_dtype(dtype).name}[{sizes}]"


def _attribute(value: Any) -> str:
    if isinstance(value, Weight):
        elements = f" {value.evaluate().tolist()}" if value.numel <= _MOST_ELEMENTS else ""
        return _type(value.dtype, value.sizes) + elements
    if isinstance(value, ir.ProtoTensor):
        return _attribute(list(value.proto.string_data)) if value.proto.string_data else _type(value.dtype, value.sizes)
    if isinstance(value, onnx.AttributeProto):
        return "..."
    if isinstance(value, bytes):
        return _quoted(value.decode(errors="backslashreplace"))
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_attribute, value))}]"
    return _quoted(value) if isinstance(value, str) else f"{value:.7g}" if isinstance(value, float) else str(value)
