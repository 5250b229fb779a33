"""Patches `nn.Module` so that each traced node knows its module, and installs the patches of layers and libraries."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from torch_onnx_legacy.capture import bytecode
from torch_onnx_legacy.capture.common_patches import patch_modes
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute, shadow_builtins
from torch_onnx_legacy.capture.libraries.torchvision import patch_detectors
from torch_onnx_legacy.capture.recording.recorder import active, in_tracing_thread
from torch_onnx_legacy.capture.trace.layer_patches import patch_layers
from torch_onnx_legacy.capture.trace.number_methods import BUILTINS
from torch_onnx_legacy.capture.transforms import patch_functional_call, stop_at_transforms
from torch_onnx_legacy.source.graph import Scope


def patch_torch(undo: ExitStack) -> None:
    set_attribute(undo, nn.Module, "_slow_forward", _forward_in_scope(undo))
    patch_modes(undo, in_tracing_thread)
    stop_at_transforms(undo, active)
    patch_functional_call(undo, active, _adopt)
    patch_layers(undo)
    patch_detectors(undo)
    replace_body(undo, torch._check_with, _check)
    undo.enter_context(warnings.catch_warnings())
    # The recorder reports the reads that matter; the tracer would warn of all.
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
    warnings.filterwarnings("ignore", message="To copy construct from a tensor")


def _forward_in_scope(undo: ExitStack) -> Callable[..., Any]:
    classes: set[type] = set()

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (recorder := active()) is None:
            return module.forward(*args, **kwargs)
        paths = recorder.state.paths
        if id(module) not in paths:
            recorder.adopt(lambda: recorder.state.adopt(module, type(module).__name__))
        if type(module) not in classes:
            classes.add(type(module))
            shadow_builtins(undo, getattr(type(module), "forward", None), BUILTINS)
        outer = recorder.reader.scope
        recorder.switch_scope(Scope(paths[id(module)], outer))
        try:
            return module.forward(*args, **kwargs)
        finally:
            recorder.switch_scope(outer)

    return forward


def _adopt(module: nn.Module) -> None:
    if (recorder := active()) is not None:
        recorder.adopt(lambda: recorder.state.adopt_template(module))


def _check(original: Callable[..., None], error_type: type, cond: Any, *args: Any, **kwargs: Any) -> None:
    """`torch._check` insists on a bool, which a comparison of traced sizes is not."""
    if (recorder := active()) is not None and isinstance(cond, torch.Tensor):
        with nullcontext() if bytecode.may_be_caught(sys._getframe()) else recorder.paused():
            cond = bool(cond)
    original(error_type, cond, *args, **kwargs)
