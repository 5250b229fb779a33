"""Hands scripted functions and methods to our own interpreter, since the tracer would record only that they ran."""

from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from torch_onnx_legacy.capture.recording.intercepts import Method, intercept
from torch_onnx_legacy.capture.recording.recorder import Recorder


def interpret_scripts(undo: ExitStack) -> None:
    for owner in (torch.ScriptFunction, torch.ScriptMethod):
        intercept(undo, owner, {"__call__": _interpret})
    # `script_if_tracing` compiles its function with the first of these.
    for module in (torch.jit._trace, torch.jit, torch.jit._script):
        if hasattr(module, "script"):
            intercept(undo, module, {"script": _compile})


def _interpret(recorder: Recorder, frame: FrameType, _: Method, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    from torch_onnx_legacy.capture.script.calling import call

    return call(recorder, frame, callee, args, kwargs)


def _compile(recorder: Recorder, frame: FrameType, script: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler knows torch's functions by identity, so it is told of the wrappers that stand in for some."""
    known = torch.jit._builtins._get_builtin_table()
    with recorder.paused(), ExitStack() as undo:
        for function in [x for module in (torch, torch._VF, torch.nn.functional) for x in vars(module).values()]:
            wrapped = getattr(function, "__dict__", {}).get("__wrapped__")
            if id(wrapped) in known and id(function) not in known:
                known[id(function)] = known[id(wrapped)]
                undo.callback(known.pop, id(function))
        return script(*args, **kwargs)
