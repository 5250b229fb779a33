"""Calls a symbolic with the arguments that `torch.onnx` would give it, and checks what it returns."""

import inspect
from collections.abc import Callable
from typing import Any

from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import MISSING, SCALAR_TYPES, Value, unwrapped
from torch_onnx_legacy.foreign.graph import ForeignGraph
from torch_onnx_legacy.foreign.redirecting import redirected
from torch_onnx_legacy.foreign.values import ForeignValue
from torch_onnx_legacy.lowering import verbatim
from torch_onnx_legacy.lowering.compound import Compound
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.dispatch import Fallback
from torch_onnx_legacy.source.graph import FunctionCall, Node, Opaque

Symbolic = Callable[..., Any]
_CUDNN_FLAGS = [False, False, True, True]  # benchmark, deterministic, cudnn_enabled and allow_tf32, by default.


def call_operator(function: Symbolic, g: GraphContext, node: Node, args: list[Any], fallback: Fallback) -> list[Any]:
    """Each of the schema's arguments is a graph value, and goes by position."""
    counts = node.operator.returns_list and "_outputs" in inspect.signature(function).parameters
    keywords = {"_outputs": len(node.outputs)} if counts else {}
    results = _call(function, ForeignGraph(g, node, args, fallback), [ForeignValue(g, arg) for arg in args], keywords)
    is_bare = all(isinstance(result, Value) and not result.has_rank for result in results)
    if is_bare and all(output.hint is None for output in node.outputs):  # As in a script, which has no traced types.
        return verbatim.with_types(g, node, args, results)
    return results


def call_convolution(function: Symbolic, g: GraphContext, node: Node, args: list[Any], fallback: Fallback) -> list[Any]:
    return call_operator(function, g, node, [*args, *_CUDNN_FLAGS], fallback)


def call_method(
    function: Symbolic, g: GraphContext, node: Node, args: list[Any], fallback: Fallback, **keywords: Any
) -> list[Any]:
    """A Function's `symbolic` gets graph values for tensors, and any other argument as it was passed."""
    given = [_as_passed(g, arg) for arg in args]
    return _call(function, ForeignGraph(g, node, args, fallback), given, keywords)


def call_python_op(function: Symbolic, g: GraphContext, node: Node, args: list[Any], fallback: Fallback) -> list[Any]:
    assert isinstance(node.operator, FunctionCall)
    owner = node.operator.owner
    return call_method(function, g, node, args, fallback, name=owner.__name__, module=owner.__module__, inplace=0)


def _as_passed(g: GraphContext, arg: Any) -> Any:
    if isinstance(arg, list):
        return [item if isinstance(item, (int, float)) else _as_passed(g, item) for item in arg]
    return arg.value if isinstance(arg, Opaque) else ForeignValue(g, arg)


def _call(function: Symbolic, graph: ForeignGraph, args: list[Any], keywords: dict[str, Any]) -> list[Any]:
    g, outputs = graph.native, graph.original_node.source.outputs
    g.output_count = len(outputs)
    with redirected(g):
        result = unwrapped(function(graph, *args, **keywords))
    if result is None:
        refuse("Its symbolic returned None, and so has no form for these arguments.")
    results = list(result) if isinstance(result, (list, tuple)) else [result]
    if len(results) > len(outputs):  # A Function may also return what is no tensor.
        results = [item for item in results if item is not None]
    if len(results) != len(outputs):
        refuse(f"Its symbolic returned {len(results)} results, but it has {len(outputs)}.")
    for item in results:
        if item is not None and not isinstance(item, (Value, Compound, *SCALAR_TYPES)):
            refuse(f"Its symbolic returned a {type(item).__name__}. Return values that g.op has made.")
    return [_as_result(g, item, output.number) for item, output in zip(results, outputs)]


def _as_result(g: GraphContext, item: Any, number: Any) -> Any:
    if item is None:
        return MISSING
    if number is None:
        return g.tensor(item) if isinstance(item, SCALAR_TYPES) else item
    return g.as_scalar(item) if isinstance(item, Value) else item
