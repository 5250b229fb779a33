"""Opens what is given as the model (a module, a function, an `ExportedProgram`, a file), and picks its `capture`."""

import io
import os
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture import PROGRAM
from torch_onnx_legacy.errors import InvalidArgumentError


def opened(model: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The model as something to call, and its example: an exported program, or a file of one, brings its own."""
    if isinstance(model, (str, os.PathLike)) and str(os.fspath(model)).lower().endswith(".pt2"):
        releases.require_export("A .pt2 file")
        from torch_onnx_legacy.capture.fx.archives import load_archive

        model = load_archive(model)
    elif isinstance(model, (str, os.PathLike, io.IOBase)):
        from torch_onnx_legacy.capture.script import archives

        model = archives.load_archive(model)
    if isinstance(model, torch.jit.ScriptModule) and not hasattr(model, "forward"):
        raise InvalidArgumentError(
            "The scripted module has no forward method, or an overloaded one as an LSTM has. "
            "Export one of its methods, or script a module that calls it."
        )
    if isinstance(model, torch.export.ExportedProgram):
        releases.require_export("An ExportedProgram")
        from torch_onnx_legacy.capture.fx.given_programs import as_module

        return as_module(model, args, kwargs)
    if not callable(model) or isinstance(model, type):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InvalidArgumentError(f"model must be a module or a function, not {what}.")
    return model, args, kwargs


def program_of(model: Any) -> Any:
    """The `ExportedProgram` that `opened` has made this model of, or None."""
    return getattr(model, "__dict__", {}).get(PROGRAM)


def checked_capture(capture: Any, model: Any) -> str:
    if capture is not None and (not isinstance(capture, str) or capture not in ("trace", "export")):
        raise InvalidArgumentError(f"capture must be 'trace' or 'export', not {capture!r}.")
    if program_of(model) is not None:
        return "export"
    if capture == "export" and isinstance(
        model, (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod)
    ):
        raise InvalidArgumentError("torch.export cannot take TorchScript. Leave capture out for this model.")
    if capture == "export" or (capture is None and _needs_export(model)):
        releases.require_export('capture="export"' if capture else "An FX graph with control flow or PT2E quantization")
        return "export"
    return "trace"


def _needs_export(model: Any) -> bool:
    """Whether it is an FX graph with control flow or regions, which the tracer would run and not record."""
    nodes = model.graph.nodes if isinstance(model, torch.fx.GraphModule) else ()
    return any(getattr(node.target, "namespace", None) in ("higher_order", "quantized_decomposed") for node in nodes)
