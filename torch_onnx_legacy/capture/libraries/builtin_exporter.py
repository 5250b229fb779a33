"""Reads and sets the global state of PyTorch's TorchScript-based exporter, which a release of torch may lack."""

import contextlib
import importlib
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch.onnx

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.capture.libraries import torchvision
from torch_onnx_legacy.options.settings import OperatorExportTypes, TrainingMode

ONE_AT_A_TIME = threading.RLock()
"""Held while that state, which is process-wide, is changed."""

_PACKAGES = ("torch.onnx._internal.torchscript_exporter", "torch.onnx", "torch.onnx._internal")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_HOOKS = (
    "_export _model_to_graph _optimize_graph _create_jit_graph _trace_and_get_graph_from_model _run_symbolic_function "
    "_run_symbolic_method _decide_input_format _decide_constant_folding _decide_keep_init_as_input "
    "_set_input_and_output_names _validate_dynamic_axes _setup_trace_module_map _get_example_outputs"
).split()


def torch_module(name: str) -> Any:
    """A module of the built-in exporter, or None on a release that has dropped it."""
    for package in _PACKAGES:
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"{package}.{name}")
    return None


def is_torchs(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and function.__code__.co_filename.startswith(_TORCH)


def publish(
    undo: contextlib.ExitStack, opset: int, training: TrainingMode, kind: OperatorExportTypes, is_exporting: bool = True
) -> None:
    """Show an export's settings in torch's own globals."""
    if (state := getattr(torch_module("_globals"), "GLOBALS", None)) is None:
        return
    kinds = torch.onnx.OperatorExportTypes
    set_attribute(undo, state, "_export_onnx_opset_version", opset)
    set_attribute(undo, state, "_training_mode", getattr(torch.onnx.TrainingMode, training.name))
    set_attribute(undo, state, "export_training", training is TrainingMode.TRAINING)
    set_attribute(undo, state, "operator_export_type", getattr(kinds, kind.name, kinds.ONNX_FALLTHROUGH))
    set_attribute(undo, state, "_in_onnx_export", is_exporting)


def registered_symbolics() -> dict[str, dict[int, Callable[..., Any]]]:
    """The symbolics that users and libraries have registered with `torch.onnx`."""
    registry = getattr(torch_module("registration"), "registry", None)
    if registry is None and is_torchs(getattr(torch.onnx, "register_custom_op_symbolic", None)):
        raise releases.lacking("the registry of torch.onnx.register_custom_op_symbolic")
    return {
        name: {
            opset: function
            for opset, function in group._functions._overrides.items()
            if not torchvision.is_own_symbolic(function)
        }
        for name, group in (registry._registry.items() if registry else ())
    }


def replaced_hooks() -> list[str]:
    """The exporter's private functions that someone has put another in the place of."""
    modules = [vars(module) for package in _PACKAGES if (module := sys.modules.get(f"{package}.utils"))]
    hooks = {name for members in modules for name in _HOOKS if name in members and not is_torchs(members[name])}
    passes = (name for name in vars(torch._C) if name.startswith("_jit_pass_onnx"))
    return sorted(hooks) + [
        name for name in passes if not isinstance(getattr(torch._C, name), types.BuiltinFunctionType)
    ]
