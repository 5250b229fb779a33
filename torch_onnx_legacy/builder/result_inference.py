"""The dtype of a new node's outputs, and their elements where those are sizes, as after `Shape` and `Gather`."""

from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.schemas import Binding
from torch_onnx_legacy.builder.values import NodeSpec, Value, known_ints
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX

_ARITHMETIC = {"Add": lambda a, b: a + b, "Sub": lambda a, b: a - b, "Mul": lambda a, b: a * b}


def output_dtype(binding: Binding, node: NodeSpec, index: int) -> torch.dtype:
    schema, attributes = binding.schema, node.attributes
    variable = schema.output_variable(index)
    if variable in binding.dtypes:
        return binding.dtypes[variable]
    if len(schema.allowed[variable]) == 1:
        return next(iter(schema.allowed[variable]))
    for name in ("to", "dtype", "output_datatype", "output_dtype"):
        if attributes.get(name):
            return FROM_ONNX[attributes[name]]
    if "value" in attributes:
        return attributes["value"].dtype
    if schema.op_type == "DequantizeLinear":
        return node.inputs[1].dtype
    if schema.op_type.endswith("Like") or schema.op_type == "Bernoulli":
        return node.inputs[0].dtype
    return {"Multinomial": torch.int32, "QuantizeLinear": torch.uint8}.get(schema.op_type, torch.float32)


def contents_of(node: NodeSpec, result: Value) -> dims.Shape | None:
    """For a `result` of the origin `SIZE`: follows the nodes that take shapes apart and put them together."""
    if result.dtype != torch.int64 or not result.has_rank or result.rank > 1:
        return None
    op_type, inputs, attributes = node[:3]
    if op_type == "Shape":
        return inputs[0].shape[attributes.get("start") : attributes.get("end")] if inputs[0].has_rank else None
    known: list[Any] = [known_ints(x) for x in inputs]
    if None in known:
        return None
    if op_type in ("Unsqueeze", "Squeeze", "Reshape", "Identity"):
        return known[0]
    if op_type == "Concat":
        return sum(known, ())
    if op_type == "Gather" and dims.is_static(known[1]):
        return tuple(known[0][index] for index in known[1])
    if op_type in _ARITHMETIC and len(known[0]) == len(known[1]):
        return tuple(map(_ARITHMETIC[op_type], *known))
    return None
