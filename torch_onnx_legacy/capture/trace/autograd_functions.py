"""Traces a `torch.autograd.Function`: as one node if it has a `symbolic`, or else as its `forward`'s operators."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torch_onnx_legacy.capture.autograd_functions import is_one_node, listed, patch_each_function
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.capture.recording.recorder import Recorder, active
from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.source.graph import FunctionCall, Opaque, Operator, Parameter, Var, hint_of


def patch_functions(undo: ExitStack, keeps_all: bool) -> None:
    """With `keeps_all`, a Function without a `symbolic` is a single node too."""

    def patch(function: type) -> None:
        if (forward := vars(function).get("forward")) is not None:
            wrapper = _traced_forward(getattr(forward, "__func__", forward), keeps_all)
            set_attribute(
                undo, function, "forward", (classmethod if isinstance(forward, classmethod) else staticmethod)(wrapper)
            )

    patch_each_function(undo, patch)


def _traced_forward(forward: Callable[..., Any], keeps_all: bool) -> Callable[..., Any]:
    """The tracer's own record of a Function's body is in the wrong order, and aborts on closures.

    So the Function's node moves behind its body, which leaves that record empty and the body in the main graph.
    """

    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        recorder = active()
        node = recorder.reader.last_node() if recorder else None
        if recorder is None or node is None or node.kind() != "prim::PythonOp" or node.outputsSize():
            return forward(*args, **kwargs)
        owner = node.pyobj().__self__
        if is_one_node(owner, keeps_all):
            given = [*args, *kwargs.values()]
            given = given[len(given) - len(node.cconv()) :]  # Without the class and the context.
            result, results = _as_one_node(recorder, owner, given, node, lambda: forward(*args, **kwargs))
        else:
            result = forward(*args, **kwargs)
            results = [recorder.arg(x) if isinstance(x, torch.Tensor) else x for x in listed(result)]
        recorder.reader.note_function(node, results)
        with recorder.paused():
            recorder.reader.move_to_end(node)
        return result

    return wrapper


def _as_one_node(
    recorder: Recorder, owner: type, given: list[Any], node: Any, run: Callable[[], Any]
) -> tuple[Any, list[Any]]:
    """The result of `forward`, and its variables. It runs unrecorded, since it is often only a dummy."""
    reader, name = recorder.reader, f"prim::PythonOp ({owner.__name__})"
    args = [_argument(recorder, arg) for arg in given]
    with recorder.paused():
        tensors = [(x, arg) for x, arg in zip(given, args) if isinstance(arg, Var) and not x.is_inference()]
        versions = [x._version for x, _ in tensors]
        result = run()
        results = [Var(hint_of(x)) if isinstance(x, torch.Tensor) else x for x in listed(result)]
        outputs, origin = [var for var in results if isinstance(var, Var)], (reader.scope, node.sourceRange())
        reader.append(FunctionCall(name, owner=owner), args, outputs, *origin)
        reader.from_inputs.update(outputs)
        for (x, arg), version in zip(tensors, versions):
            if x._version == version:
                continue
            # A written argument follows the result that it is returned as. Nothing tells what any other holds.
            if returned := [var for item, var in zip(listed(result), results) if item is x]:
                copy = operator_of(torch.ops.aten.copy_.default)
                reader.append(copy, [arg, returned[0], False], [Var(arg.hint)], *origin)
            else:
                reader.append(Operator(name, parameters=(Parameter("written", is_written=True),)), [arg], [], *origin)
    return result, results


def _argument(recorder: Recorder, arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return recorder.arg(arg)
    if isinstance(arg, (list, tuple)):
        items = [_argument(recorder, item) for item in arg]
        if not all(isinstance(item, Opaque) for item in items):
            return items
    return Opaque(arg)
