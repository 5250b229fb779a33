"""What an export must know about torchvision's detectors and symbolics. This module does not import torchvision."""

import functools
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import replace_body
from torch_onnx_legacy.capture.recording.intercepts import forgiving
from torch_onnx_legacy.capture.recording.recorder import active
from torch_onnx_legacy.source.graph import Frozen

_NOT_TRACING = types.SimpleNamespace(_is_tracing=lambda: False)
# If a release lacks a private function that is patched below, only models with these modules are refused.
_PUBLIC_CALLERS = {"models.detection.transform": "GeneralizedRCNNTransform", "ops.poolers": "MultiScaleRoIAlign"}


def is_only_a_shortcut(stack: str) -> bool:
    """For a scripted branch that a trace forgives too: `BoxCoder.decode` skips a reshape when there are no boxes."""
    return "torchvision/models/detection/_utils.py" in stack.partition("\n")[0].replace("\\", "/")


def patch_detectors(undo: ExitStack) -> None:
    if "torchvision" not in sys.modules:
        return
    only_optimizes = functools.partial(forgiving, Frozen.BRANCH)
    for module, path, replacement in (
        ("models.detection.transform", "_resize_image_and_masks", _as_in_eager),
        # It skips a reshape for no boxes at all, and the file's reshape takes none too.
        ("models.detection._utils", "BoxCoder.decode", only_optimizes),
        # It compares the number of boxes with a limit, and then ignores that because it is being traced.
        ("ops.boxes", "batched_nms", only_optimizes),
        # It counts the regions for a tensor that its branch for tracing does not use.
        ("ops.poolers", "_multiscale_roi_align", functools.partial(forgiving, Frozen.NUMBER)),
        # The pooler keeps the scales of its first call for all later ones.
        ("ops.poolers", "_setup_scales", _once_and_for_all),
    ):
        function = functools.reduce(
            lambda owner, name: getattr(owner, name, None), path.split("."), sys.modules.get(f"torchvision.{module}")
        )
        if isinstance(function, types.FunctionType):
            replace_body(undo, function, replacement)
        elif module in _PUBLIC_CALLERS and (owner := sys.modules.get(f"torchvision.{module}")) is not None:
            replace_body(undo, getattr(owner, _PUBLIC_CALLERS[module]).forward, functools.partial(_refuse, path))


def _refuse(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if active():
        raise releases.lacking(name, "torchvision")
    return original(*args, **kwargs)


def _once_and_for_all(original: Callable[..., Any], features: Any, image_shapes: Any, *args: Any) -> Any:
    """Compute the pooler's scales from the example's sizes, unrecorded, so that they are constants."""
    if (recorder := active()) is None:
        return original(features, image_shapes, *args)
    with recorder.paused():
        return original(features, [[int(size) for size in shape] for shape in image_shapes], *args)


def _as_in_eager(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its branch for tracing works out the scale in float32, which makes some images a pixel smaller or larger."""
    names = {**original.__globals__, "torchvision": _NOT_TRACING}
    return types.FunctionType(original.__code__, names, argdefs=original.__defaults__)(*args, **kwargs)


def keeps_first_result(script_function: str) -> bool:
    """For the qualified name of a scripted function: the pooler keeps the scales of its first call for good."""
    return ".torchvision.ops.poolers." in script_function and script_function.endswith("._setup_scales")


def is_own_symbolic(function: Any) -> bool:
    """torchvision registers symbolics with `torch.onnx` when it is imported. We use ours, which are exact."""
    return (getattr(function, "__module__", None) or "").startswith("torchvision.")
