"""Traces a scripted function through the Python that it was made from."""

from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from torch_onnx_legacy.capture.intercepts import Method, intercept
from torch_onnx_legacy.capture.recorder import Recorder


def unscript_functions(undo: ExitStack) -> None:
    intercept(undo, torch._C.ScriptFunction, {"__call__": _call_original})
    # `script_if_tracing` compiles its function with this name.
    intercept(undo, torch.jit._trace, {"script": lambda recorder, frame, original, function: function})


def _call_original(
    recorder: Recorder, frame: FrameType, call: Method, scripted: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if (original := getattr(scripted, "_torchdynamo_inline", None)) is None:
        raise TypeError(f"the TorchScript function {scripted.name} has no Python source: call the original instead")
    return original(*args, **kwargs)
