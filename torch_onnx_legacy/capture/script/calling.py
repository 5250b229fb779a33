"""Interprets a call of a scripted function or method that traced Python code makes."""

from types import FrameType
from typing import Any

import torch

from torch_onnx_legacy.capture.recording.recorder import Recorder
from torch_onnx_legacy.capture.script.interpreter import Interpreter
from torch_onnx_legacy.capture.script.statements import Body
from torch_onnx_legacy.source.location import format_stack


def call(recorder: Recorder, frame: FrameType, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(callee, torch.ScriptMethod):
        args = (callee.owner, *args)
    given = _bound(callee.schema, args, kwargs)
    with recorder.paused():
        interpreter = Interpreter(recorder, format_stack(frame))
        values = [
            interpreter.boundary.enter(value, parameter.type, f"the argument {parameter.name!r} of {callee.name}()")
            for parameter, value in zip(callee.schema.arguments, given)
        ]
        graph = callee.graph
        return interpreter.boundary.finish(interpreter.call(interpreter.body(graph, lambda: Body.of(graph)), values))


def _bound(schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    parameters = schema.arguments
    rest = parameters[len(args) :]
    if len(args) > len(parameters):
        raise TypeError(f"there are too many arguments for {schema}")
    if unknown := set(kwargs) - {parameter.name for parameter in rest}:
        raise TypeError(f"the keyword argument {min(unknown)!r} does not fit {schema}")
    if missing := [p.name for p in rest if p.name not in kwargs and not p.has_default_value()]:
        raise TypeError(f"the argument {missing[0]!r} is missing for {schema}")
    return [*args, *(kwargs.get(parameter.name, parameter.default_value) for parameter in rest)]
