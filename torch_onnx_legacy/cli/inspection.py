"""The command `inspect`."""

import collections
import json
import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import onnx

from torch_onnx_legacy.cli.text import byte_size, print_table
from torch_onnx_legacy.encoding.reading import read_model

_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()} | {1: "float32", 11: "float64"}
_PACKED_BITS = {"int4": 4, "uint4": 4, "float4e2m1": 4, "int2": 2, "uint2": 2}
_MOST_WEIGHTS = 10


def inspect(flags: Namespace) -> int:
    summary = summarize(read_model(flags.file))
    if flags.json:
        print(json.dumps(summary, indent=2))
        return 0
    others = "".join(f", {domain} {version}" for domain, version in summary["other_opsets"].items())
    print_table(
        [
            ("opset", f"{summary['opset']}{others}"),
            ("IR version", summary["ir_version"]),
            ("producer", summary["producer"]),
        ]
    )
    for side in ("inputs", "outputs"):
        print(side)
        print_table(((value["name"], _type_text(value)) for value in summary[side]), "  ")
    print(f"operators: {sum(summary['operators'].values())} nodes")
    print_table(summary["operators"].items(), "  ")
    if summary["guards"]:
        print("guards: a run stops unless")
        print_table(((condition,) for condition in summary["guards"]), "  ")
    weights = sorted(summary["weights"], key=lambda weight: -weight["bytes"])
    print(f"weights: {len(weights)} tensors, {byte_size(summary['weight_bytes'])}")
    largest = weights[:_MOST_WEIGHTS]
    print_table(((w["name"], _type_text(w), byte_size(w["bytes"]), w["external"] or "") for w in largest), "  ")
    if len(weights) > _MOST_WEIGHTS:
        print(f"  and {len(weights) - _MOST_WEIGHTS} more, which --json lists")
    return 0


def summarize(model: onnx.ModelProto) -> dict[str, Any]:
    graphs = list(_graphs(model.graph))
    opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
    operators = collections.Counter(
        "::".join(filter(None, (_domain(node.domain), _text(node.op_type)))) for g in graphs for node in g.node
    )
    weights = [_weight(tensor) for graph in graphs for tensor in graph.initializer]
    names = [_text(node.name) for body in (*graphs, *model.functions) for node in body.node]
    stored = {tensor.name for tensor in model.graph.initializer}
    return {
        "opset": opsets.pop("", None),
        "other_opsets": opsets,
        "ir_version": model.ir_version,
        "producer": f"{_text(model.producer_name)} {_text(model.producer_version)}".strip(),
        "inputs": [_value(value) for value in model.graph.input if value.name not in stored],
        "outputs": [_value(value) for value in model.graph.output],
        "operators": dict(sorted(operators.items(), key=lambda item: (-item[1], item[0]))),
        "guards": [name.removeprefix("guard:") for name in names if name.startswith("guard:")],
        "weight_bytes": sum(weight["bytes"] for weight in weights),
        "weights": weights,
    }


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(subgraph)


def _text(name: str | bytes) -> str:
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _value(value: onnx.ValueInfoProto) -> dict[str, Any]:
    kind, tensor = value.type.WhichOneof("value") or "unknown", value.type.tensor_type
    sizes = [d.dim_value if d.HasField("dim_value") else _text(d.dim_param) or None for d in tensor.shape.dim]
    dtype = _NAMES.get(tensor.elem_type, "unknown") if kind == "tensor_type" else kind.removesuffix("_type")
    return {"name": _text(value.name), "dtype": dtype, "shape": sizes if tensor.HasField("shape") else None}


def _weight(tensor: onnx.TensorProto) -> dict[str, Any]:
    dtype = _NAMES.get(tensor.data_type, "unknown")
    if dtype in ("string", "undefined", "unknown"):
        size = sum(map(len, tensor.string_data))
    else:
        bits = _PACKED_BITS.get(dtype) or 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        size = (math.prod(tensor.dims) * bits + 7) // 8
    external = next((_text(entry.value) for entry in tensor.external_data if entry.key == "location"), None)
    return {"name": _text(tensor.name), "dtype": dtype, "shape": list(tensor.dims), "bytes": size, "external": external}


def _type_text(value: dict[str, Any]) -> str:
    sizes = ["..."] if value["shape"] is None else ["?" if size is None else str(size) for size in value["shape"]]
    return f"{value['dtype']}[{','.join(sizes)}]"
