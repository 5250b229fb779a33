"""Lowers an operator through a registered `onnx.FunctionProto`, whose nodes are rebuilt at the export's opset."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch

from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value, python_type
from torch_onnx_legacy.capture.schemas import schema_of
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.ir.parsing import parse_function
from torch_onnx_legacy.lowering import edges
from torch_onnx_legacy.lowering.compound import Complex
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.promotion import Promotion
from torch_onnx_legacy.rewrites.versions import restate
from torch_onnx_legacy.source.graph import Node, Var
from torch_onnx_legacy.tensors.attributes import from_proto
from torch_onnx_legacy.tensors.dtypes import TO_ONNX, real_dtype

_Kind = onnx.AttributeProto
_STORAGE_TYPES = ("Device", "Layout", "MemoryFormat")


class OnnxFunction:
    def __init__(self, function: Any) -> None:
        """`function` is a `FunctionProto`, or makes one."""
        given = function if isinstance(function, onnx.FunctionProto) else function.to_function_proto()
        if not isinstance(given, onnx.FunctionProto) or not given.output:
            raise InvalidArgumentError(f"{function!r} does not give an onnx.FunctionProto that has outputs.")
        self._proto = onnx.FunctionProto.FromString(given.SerializeToString())
        called: Any = getattr(getattr(function, "function_ir", None), "get_called_functions", dict)()
        protos = (x if isinstance(x, onnx.FunctionProto) else x.to_function_proto() for x in called.values())
        self._called = {(proto.domain, proto.name): proto for proto in protos}

    def lower(self, g: GraphContext, node: Node, args: list[Any], promotion: Promotion | None) -> list[Any]:
        proto = self._proto
        if len(proto.output) != len(node.outputs):
            refuse(f"The function {proto.name} has {len(proto.output)} outputs, and the operator {len(node.outputs)}.")
        promoted, narrow = promotion.apply(g, list(args)) if promotion else (args, None)
        inputs, attributes = self._bind(node, args, promoted)
        like = next((x.dtype for x in inputs if isinstance(x, Value)), torch.get_default_dtype())
        results = self._call(g, proto, [_input(g, x, like) for x in inputs], attributes)
        return [_result(g, g.cast(x, narrow) if narrow else x, var) for x, var in zip(results, node.outputs)]

    def _bind(self, node: Node, args: list[Any], promoted: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """An attribute takes the argument of its name. The others go in order to the inputs, then the attributes."""
        proto, overload = self._proto, node.operator.function
        names = [*proto.attribute, *(attribute.name for attribute in proto.attribute_proto)]
        parameters = [(i, p) for i, p in enumerate(node.operator.parameters) if p.type not in _STORAGE_TYPES]
        attributes = {p.name: args[i] for i, p in parameters if p.name in names and not _is_tensor(args[i])}
        rest = [(i, p) for i, p in parameters if p.name not in attributes]
        inputs, rest = [promoted[i] for i, _ in rest[: len(proto.input)]], rest[len(proto.input) :]
        unnamed = [name for name in names if name not in attributes]
        attributes.update(zip(unnamed, (args[i] for i, _ in rest)))
        for position, parameter in rest[len(unnamed) :]:
            default = (
                schema_of(overload).arguments[position].default_value if hasattr(overload, "overloadpacket") else None
            )
            if args[position] is not None and (_is_tensor(args[position]) or args[position] != default):
                refuse(f"The function {proto.name} has no input or attribute for the argument {parameter.name!r}.")
        if len(inputs) < len(proto.input):
            refuse(f"The function {proto.name} takes {len(proto.input)} inputs, and the operator has {len(inputs)}.")
        return inputs, {name: _attribute(arg) for name, arg in attributes.items() if arg is not None}

    def _call(self, g: GraphContext, proto: Any, inputs: Sequence[Any], given: dict[str, Any]) -> list[Value]:
        attributes = {**{attribute.name: from_proto(attribute) for attribute in proto.attribute_proto}, **given}
        if any(attribute.type in (_Kind.GRAPH, _Kind.GRAPHS) for node in proto.node for attribute in node.attribute):
            return self._as_one_node(g, proto, inputs, attributes)
        opset = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), g.opset)
        values = {**dict.fromkeys(["", *proto.input]), **dict(zip(proto.input, inputs))}
        for node in proto.node:
            own = {x.name: from_proto(x) for x in node.attribute if not x.ref_attr_name}
            references = (x for x in node.attribute if x.ref_attr_name in attributes)
            own.update({x.name: _as_kind(attributes[x.ref_attr_name], x.type) for x in references})
            operands = [values[name] for name in node.input]
            if node.domain in ("", "ai.onnx"):
                results = restate(g, NodeSpec(node.op_type, tuple(operands), own, len(node.output), opset))
            elif (inner := self._called.get((node.domain, node.op_type))) is not None:
                results = self._call(g, inner, operands, own)
            else:
                results = g.node(f"{node.domain}::{node.op_type}", operands, own, len(node.output))
            values.update((name, result) for name, result in zip(node.output, results) if name)
        return [values[name] for name in proto.output]

    def _as_one_node(self, g: GraphContext, proto: Any, inputs: Sequence[Any], attributes: Any) -> list[Value]:
        """A function with branches or loops goes into the file as it is, if it means the same at this opset."""
        for function in (*self._called.values(), proto):
            g.define(parse_function(function))
        return list(g.node(f"{proto.domain}::{proto.name}", inputs, attributes, len(proto.output)))


def _is_tensor(arg: Any) -> bool:
    return isinstance(arg, (Value, Complex))


def _input(g: GraphContext, arg: Any, like: torch.dtype) -> Value | None:
    """A complex tensor comes in pairs, as at a file's edge, and a float in the dtype of the first tensor."""
    if arg is None or _is_tensor(arg):
        return edges.leave(g, arg).value if isinstance(arg, Complex) else arg
    if isinstance(arg, (str, torch.dtype)) or (isinstance(arg, list) and any(map(_is_tensor, arg))):
        refuse(f"An input of an ONNX function is one tensor, and cannot take a {type(arg).__name__}.")
    is_float = not isinstance(arg, list) and python_type(arg) is float
    return g.tensor(arg, like if is_float and like.is_floating_point else None)


def _result(g: GraphContext, value: Value, var: Var) -> Any:
    if var.hint is None:
        return g.as_scalar(value)
    if var.hint.dtype.is_complex:
        return edges.from_pairs(g, g.declare(value, real_dtype(var.hint.dtype), [*[None] * len(var.hint.sizes), 2]))
    return g.declare(value, var.hint.dtype)


def _attribute(arg: Any) -> Any:
    if isinstance(arg, list):
        return tuple(map(_attribute, arg))
    if not isinstance(arg, (int, float, str, torch.dtype)):
        refuse("An attribute of its ONNX function is fixed at export, but this argument is known only at run time.")
    return int(TO_ONNX[arg]) if isinstance(arg, torch.dtype) else int(arg) if isinstance(arg, bool) else arg


def _as_kind(value: Any, kind: int) -> Any:
    """PyTorch may pass 2 where the function wants 2.0."""
    if kind in (_Kind.INT, _Kind.INTS) and any(x != int(x) for x in (value if isinstance(value, tuple) else [value])):
        refuse(f"Its ONNX function has an integer attribute, which cannot take {value}.")
    convert: Any = {_Kind.FLOAT: float, _Kind.FLOATS: float, _Kind.INT: int, _Kind.INTS: int}.get(kind)  # type: ignore[call-overload]
    if kind in (_Kind.FLOATS, _Kind.INTS):
        return tuple(map(convert, value if isinstance(value, tuple) else [value]))
    return convert(value) if convert else value
