"""Writes a source graph's node as PyTorch names it, for the export types other than ONNX."""

import contextlib
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims, unchecked
from torch_onnx_legacy.builder.dims import Dim
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Number, Value, python_type
from torch_onnx_legacy.lowering.compound import kind_of
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.source.graph import FunctionCall, Node, Opaque, Operator, Var
from torch_onnx_legacy.tensors.dtypes import ENUM_NUMBERS, NUMBER_DTYPES


def as_aten(g: GraphContext, node: Node, args: list[Any]) -> list[Any]:
    """An `ATen` node, which ONNX Runtime's training builds hand back to PyTorch."""
    attributes = {"operator": node.operator.name.partition("::")[2], "overload_name": node.operator.overload}
    return _emit(g, "aten::ATen", node, args, _inputs(g, args), attributes)


def as_itself(g: GraphContext, node: Node, args: list[Any]) -> list[Any]:
    """A node in the domain of the operator's namespace, with every argument as an input."""
    if isinstance(node.operator, FunctionCall):
        return as_source(g, node, args)
    return _emit(g, node.operator.name, node, args, _inputs(g, args), {})


def as_source(g: GraphContext, node: Node, args: list[Any]) -> list[Any]:
    """The same for people to read: what the export fixes is an attribute, under the parameter's name."""
    operator = node.operator
    name, inputs, attributes = operator.name, [], dict[str, Any]()
    if isinstance(operator, FunctionCall):
        name, attributes = "prim::PythonOp", {"name": operator.owner.__name__, "module": operator.owner.__module__}
    elif operator.overload:
        attributes["overload_name"] = operator.overload
    for position, arg in enumerate(args):
        arg = arg.value if isinstance(arg, Opaque) else arg
        if _is_in_graph(arg):
            inputs += _inputs(g, [arg])
        elif arg is not None:
            key = operator.parameters[position].name if position < len(operator.parameters) else f"argument_{position}"
            attributes[key] = _attribute(arg)
    return _emit(g, name, node, args, inputs, attributes)


def as_input(g: GraphContext, arg: Any) -> Value | None:
    """Any argument but a list of tensors as one tensor. Numbers keep Python's precision."""
    if isinstance(arg, Opaque):
        arg = arg.value
    if arg is None or isinstance(arg, Value):
        return arg
    if isinstance(arg, (torch.dtype, torch.layout, torch.memory_format)):
        arg = ENUM_NUMBERS[arg]
    if isinstance(arg, (str, torch.device)):
        text = ir.ProtoTensor(onnx.TensorProto(data_type=onnx.TensorProto.STRING, string_data=[str(arg).encode()]))
        return unchecked.emit(g, "Constant", [], {"value": text}, 1)[0]
    items = arg if isinstance(arg, (list, tuple)) else [arg]
    if not all(isinstance(item, SCALAR_TYPES) for item in items):
        refuse(f"A node cannot take an argument of the kind {type(arg).__name__}.")
    kinds = {python_type(item) for item in items}
    return g.tensor(arg, NUMBER_DTYPES[float if float in kinds else bool if kinds == {bool} else int])


def _is_in_graph(arg: Any) -> bool:
    return any(map(_is_in_graph, arg)) if isinstance(arg, list) else isinstance(arg, (Value, Dim, Number))


def _attribute(arg: Any) -> Any:
    if isinstance(arg, (list, tuple)) and all(isinstance(item, (int, float)) for item in arg):
        return tuple(map(float if any(isinstance(item, float) for item in arg) else int, arg))
    if isinstance(arg, (int, float)):
        return int(arg) if isinstance(arg, int) else arg
    is_plain = isinstance(arg, (str, complex, list, torch.dtype, torch.device, torch.layout, torch.memory_format))
    return str(arg) if is_plain else type(arg).__name__


def _inputs(g: GraphContext, args: Sequence[Any]) -> list[Value | None]:
    """Each tensor of a list is an input of its own, since only opset 11 brings sequences."""
    spread = [
        arg if isinstance(arg, list) and not all(isinstance(item, SCALAR_TYPES) for item in arg) else [arg]
        for arg in args
    ]
    return [as_input(g, item) for items in spread for item in items]


def _emit(
    g: GraphContext, name: str, node: Node, args: list[Any], inputs: Sequence[Any], attributes: dict[str, Any]
) -> list[Any]:
    if kind_of(args) or any(var.hint and var.hint.dtype.is_complex for var in node.outputs):
        refuse("It cannot be written as it is, since a file holds complex and quantized tensors in several parts.")
    results = unchecked.emit(g, name, inputs, attributes, len(node.outputs))
    return with_types(g, node, args, results)


def with_types(g: GraphContext, node: Node, args: list[Any], results: Sequence[Value]) -> list[Any]:
    """The results of a node that has no inference, with what PyTorch knows of them."""
    examples: Sequence[Any] = on_meta_device(node.operator, args) or ()
    examples, is_static = examples if len(examples) == len(results) else [None] * len(results), _is_static(args)
    return [_typed(g, *triple, is_static) for triple in zip(results, node.outputs, examples)]


def _typed(g: GraphContext, result: Value, var: Var, example: torch.Tensor | None, is_static: bool) -> Any:
    if var.number is not None:
        return g.as_scalar(g.declare(result, NUMBER_DTYPES[type(var.number)], ()))
    if example is not None:
        return g.declare(result, example.dtype, [size if is_static else None for size in example.shape])
    return result if var.hint is None else g.declare(result, var.hint.dtype, [None] * len(var.hint.sizes))


def _is_static(arg: Any) -> bool:
    if isinstance(arg, list):
        return all(map(_is_static, arg))
    return arg.has_rank and dims.is_static(arg.shape) if isinstance(arg, Value) else not isinstance(arg, (Dim, Number))


def on_meta_device(operator: Operator, args: list[Any]) -> Sequence[torch.Tensor] | None:
    """PyTorch's results without elements, which exist only if the arguments' sizes decide theirs."""
    if operator.function is None:
        return None
    with contextlib.suppress(Exception):  # Any kernel may be missing or may need the elements.
        result = operator.run([_example(arg) for arg in args])
        results = result if isinstance(result, (list, tuple)) else [result]
        if all(isinstance(item, torch.Tensor) for item in results):
            return results
    return None


def _example(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_example(item) for item in arg]
    if isinstance(arg, (Dim, Number)):
        return dims.example(arg) if isinstance(arg, Dim) else python_type(arg)(1)
    if isinstance(arg, Value):
        return torch.empty(_example(list(arg.shape)), dtype=arg.dtype, device="meta")
    return torch.device("meta") if isinstance(arg, torch.device) else arg
