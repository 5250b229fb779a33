"""Lets whatever `torch.compile` has wrapped run as the plain Python that it was."""

import sys
from contextlib import ExitStack

import torch

from torch_onnx_legacy.capture.patching import set_attribute


def run_uncompiled(undo: ExitStack) -> None:
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    # A compiled function refuses to be traced even in that stance, so it must not find out.
    is_tracing = torch._C._is_tracing  # type: ignore[attr-defined]
    set_attribute(
        undo, torch._C, "_is_tracing", lambda: is_tracing() and sys._getframe(1).f_globals is not vars(frames)
    )
