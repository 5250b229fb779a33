"""Nodes that cannot be checked: those of custom domains, and those that take a tensor of unknown dtype from one.

They are never folded, shared or rewritten. A result's `dtype` is None, and it has no rank, until
`Builder.declare` or the traced type gives them.
"""

from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import Schema, schema_at
from torch_onnx_legacy.builder.values import NodeSpec, Origin, Value
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX

# ONNX Runtime knows PyTorch's own operators by this name.
_DOMAINS = {"aten": "org.pytorch.aten"}


def is_untyped(value: Any) -> bool:
    return type(value) is Value and value.dtype is None


def emit(
    g: NodeBuilder, name: str, inputs: Sequence[Value | None], attributes: dict[str, Any], count: int
) -> list[Value]:
    """`name` is `domain::Operator`, or an operator of the standard domain."""
    domain, _, op_type = name.rpartition("::")
    if not op_type or (not domain and "::" in name) or "::" in domain:
        raise TypeError(f"an operator's name has the form 'Operator' or 'domain::Operator', unlike {name!r}")
    handles = [x if x is None else g.handle(x) for x in inputs]
    node = ir.Node(_DOMAINS.get(domain, domain), op_type, handles, attrs.to_ir(attributes), count)
    g.append(node)
    results = []
    for handle in node.outputs:
        results.append(value := Value(g, None, None, Origin.DATA))  # type: ignore[arg-type]
        value.handle, value.producer = handle, NodeSpec(f"{domain}::{op_type}", tuple(inputs), attributes, count)
    g.store.unchecked += results
    return results


def after_untyped(
    g: NodeBuilder, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int
) -> Sequence[Value]:
    """A standard node, some of whose inputs have no dtype yet."""
    if (schema := schema_at(op_type, g.opset)) is None or not g.options.permits(op_type):
        refuse(f"{op_type} is not available here, and another form needs its input's dtype. Give that with setType.")
    dtypes: Any = _settled(schema, inputs)
    for index, x in enumerate(inputs):
        if is_untyped(x):
            x.dtype = dtypes.get(schema.input_variable(index))
    if not any(map(is_untyped, inputs)):
        return g.node(op_type, inputs, attributes, count)
    results = emit(g, op_type, inputs, attributes, count)
    for index, result in enumerate(results):
        result.dtype = FROM_ONNX[attributes["to"]] if op_type == "Cast" else dtypes.get(schema.output_variable(index))
    if op_type == "Shape":
        g.store.assume_shape(results[0], [inputs[0].rank if inputs[0].has_rank and not attributes else None])
    elif op_type == "Cast" and inputs[0].has_rank:
        g.store.assume_shape(results[0], inputs[0].shape)
    return results


def require_opset_of(function: ir.Function, opset: int) -> None:
    """A file has one version of each operator, so a function written for another opset must mean the same at ours."""
    own = function.graph.opset_imports.get("", opset)
    for op_type in {node.op_type for node in ir.walk(function.graph) if not node.domain} if own != opset else ():
        schemas = schema_at(op_type, own), schema_at(op_type, opset)
        if len({schema and schema.onnx_schema.since_version for schema in schemas}) > 1:
            refuse(f"The function {function.name} is written for opset {own}, where {op_type} differs.", since=own)


def _settled(schema: Schema, inputs: Sequence[Value | None]) -> dict[str, Any]:
    """The type variables that allow one dtype only, or that another input binds. A constant's dtype is only a guess."""
    dtypes = {name: next(iter(allowed)) for name, allowed in schema.allowed.items() if len(allowed) == 1}
    for index, x in enumerate(inputs):
        if x is not None and x.dtype is not None and x.const is None:
            dtypes[schema.input_variable(index)] = x.dtype
    return dtypes
