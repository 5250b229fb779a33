"""Changes to torch while `torch.export` runs."""

import contextlib
import io
import logging
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch._dynamo.utils
import torch.export._trace
import torch.fx.experimental._config
import torch.onnx
from torch import nn

from torch_onnx_legacy.capture.functions import warn_of_symbolics
from torch_onnx_legacy.capture.patching import replace_body, set_attribute
from torch_onnx_legacy.source.location import is_users


def patch_for_export(undo: ExitStack) -> None:
    thread = threading.get_ident()

    def here(value: Callable[..., Any]) -> Callable[..., Any]:
        return lambda original, *args, **kwargs: (value if threading.get_ident() == thread else original)(
            *args, **kwargs
        )

    warn_of_symbolics(undo)
    replace_body(undo, torch.onnx.is_in_onnx_export, here(lambda: True))
    # Attention's fast paths are fused operators on nested tensors.
    replace_body(undo, torch.backends.mha.get_fastpath_enabled, here(lambda: False))
    # It would look at the mask's values.
    replace_body(
        undo,
        nn.modules.transformer._detect_is_causal_mask,
        here(lambda mask, is_causal=None, size=None: bool(is_causal)),
    )
    # Without this, sizes count as 2 or more: an example of size 1 is fixed, and `n == 1` is silently false.
    undo.enter_context(torch.fx.experimental._config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
    # That pass restates each size that the model reads as a formula, which holds only where the example's guards do.
    set_attribute(undo, torch.export._trace, "apply_runtime_assertion_pass", _without_assertions)
    # `Guards` does this step's work, in the user's own terms, and without a slow solver.
    set_attribute(undo, torch.export._trace, "produce_guards_and_solve_constraints", lambda **_: None)
    set_attribute(undo, torch.fx.proxy.TracerBase, "_filter_traceback_frames", _users_frame)
    # `scan` copies its operands with this, which fails on a tensor that is not fake, such as a global.
    set_attribute(undo, torch._dynamo.utils, "clone_input", lambda x, dtype=None: x.to(dtype or x.dtype, copy=True))
    silence(undo)


def _without_assertions(module: Any, signature: Any) -> tuple[Any, Any]:
    module.recompile()
    signature.user_outputs = [getattr(node, "name", node) for node in module.graph.output_node().args[0]]
    return module, signature


def _users_frame(tracer: Any, stack: traceback.StackSummary) -> traceback.StackSummary:
    """FX would keep only functions that are named `forward`."""
    return traceback.StackSummary.from_list([frame for frame in stack if is_users(frame.filename)][-1:])


def silence(undo: ExitStack) -> None:
    """`torch.export` logs and prints the errors that it also raises, with whole graphs."""
    undo.callback(logging.disable, logging.root.manager.disable)
    logging.disable(max(logging.ERROR, logging.root.manager.disable))
    undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
    undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"torch\.(export|_export|_dynamo|fx|utils|_higher_order_ops)|copyreg")
    warnings.filterwarnings("ignore", message=".*assigned during export")
