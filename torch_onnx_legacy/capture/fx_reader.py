"""Reads an FX graph of ATen operators into a source graph."""

import math
import operator
from typing import Any

import torch

from torch_onnx_legacy.capture import vocabulary
from torch_onnx_legacy.capture.operators import decode_enums, operator_of
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import Graph, Node, Operator, Scope, Stored, TensorHint, Var, hint_of

_NUMBER_FUNCTIONS: dict[Any, Operator] = {
    **{found.function: found for found in numbers.NUMBER_OPERATORS.values()},
    **{
        getattr(torch, f"sym_{name}"): numbers.NUMBER_OPERATORS[name] for name in ("float", "min", "max", "not", "sqrt")
    },
    torch.sym_int: numbers.NUMBER_OPERATORS["trunc"],
    math.pow: numbers.NUMBER_OPERATORS["pow"],
}
_SIZE_QUERIES = {
    "aten::sym_size": numbers.SIZE,
    "aten::sym_numel": numbers.NUMEL,
    "aten::_local_scalar_dense": numbers.ITEM,
}
_ASSERTIONS = ("aten::_assert", "aten::sym_constrain_range", "aten::_linalg_check_errors")


def read_fx(module: torch.fx.GraphModule) -> Graph:
    graph, scope = Graph(), Scope()
    values: dict[torch.fx.Node, Any] = {}

    def arg(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [arg(item) for item in value]
        return values[value] if isinstance(value, torch.fx.Node) else value

    for node in module.graph.nodes:
        if node.op == "placeholder":
            graph.inputs.append(values.setdefault(node, _var(node.meta.get("val"))))
        elif node.op == "get_attr":
            tensor = operator.attrgetter(node.target)(module)
            graph.stored[values.setdefault(node, Var(hint_of(tensor)))] = Stored(tensor)
        elif node.op == "output":
            result = arg(node.args[0])
            graph.outputs = result if isinstance(result, list) else [result]
        elif node.target is operator.getitem:
            values[node] = arg(node.args[0])[node.args[1]]
        else:
            called, args = _bind(node.target, arg(node.args), {k: arg(value) for k, value in node.kwargs.items()})
            if called.name.startswith(_ASSERTIONS):
                continue
            example = node.meta.get("val")
            is_sequence = isinstance(example, (list, tuple))
            outputs = [_var(item) for item in (example if is_sequence else [example])]
            graph.nodes.append(Node(called, args, outputs, scope, ""))
            values[node] = outputs if is_sequence else outputs[0]
    return graph


def _bind(target: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Operator, list[Any]]:
    if target in _NUMBER_FUNCTIONS:
        return _NUMBER_FUNCTIONS[target], args
    if not isinstance(target, torch._ops.OpOverload):
        return Operator(f"python::{getattr(target, '__name__', target)}"), args
    called = operator_of(target)
    for argument in target._schema.arguments[len(args) :]:
        args.append(kwargs.get(argument.name, argument.default_value))
    if called.name in _SIZE_QUERIES:
        return _SIZE_QUERIES[called.name], args
    return vocabulary.rename(called, decode_enums(called, args))


def _example(number: Any) -> Any:
    if not isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return number
    return number.node.pytype(1) if number.node.hint is None else number.node.hint


def _var(example: Any) -> Var:
    if not isinstance(example, torch.Tensor):
        return Var(number=_example(example))
    return Var(TensorHint(example.dtype, tuple(map(_example, example.shape)), tuple(map(_example, example.stride()))))
