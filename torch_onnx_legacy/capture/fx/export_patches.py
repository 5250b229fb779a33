"""Patches `torch.export`'s own steps, so that it keeps sizes dynamic and leaves checking them to `guards.py`."""

import contextlib
import importlib
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch._dynamo.utils
import torch.export._trace
import torch.fx.experimental._config
from torch.fx.experimental import proxy_tensor

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.common_patches import patch_modes
from torch_onnx_legacy.capture.fx.cache_cleanup import forget_compiled_code, forget_symbols
from torch_onnx_legacy.capture.fx.cond_strides import merged_results
from torch_onnx_legacy.capture.fx.silencing import silence
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute
from torch_onnx_legacy.capture.transforms import stop_at_transforms


def patch_for_export(undo: ExitStack, has_transforms: bool) -> None:
    thread = threading.get_ident()
    patch_modes(undo, lambda: threading.get_ident() == thread)
    if not has_transforms:
        stop_at_transforms(undo, lambda: threading.get_ident() == thread and not _is_in_an_operator())
    # Without this, sizes count as 2 or more: an example of size 1 is fixed, and `n == 1` is silently false.
    releases.find("torch.fx.experimental._config:backed_size_oblivious")
    undo.enter_context(torch.fx.experimental._config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
    # That pass restates each size that the model reads as a formula, which holds only where the example's guards do.
    _replace(undo, torch.export._trace, "apply_runtime_assertion_pass", _without_assertions)
    # `Guards` does this step's work, in the user's own terms, and without a slow solver.
    _replace(undo, torch.export._trace, "produce_guards_and_solve_constraints", lambda **_: None)
    replace_body(undo, importlib.import_module("torch._higher_order_ops.cond")._merge_output, merged_results)
    forget_symbols(undo)
    forget_compiled_code(undo)
    # `scan` copies its operands with this, which fails on a tensor that is not fake, such as a global.
    _replace(undo, torch._dynamo.utils, "clone_input", lambda x, dtype=None: x.to(dtype or x.dtype, copy=True))
    silence(undo)


def _replace(undo: ExitStack, module: Any, name: str, function: Any) -> None:
    getattr(module, name)  # Were it gone, the patch would silently do nothing.
    set_attribute(undo, module, name, function)


def _is_in_an_operator() -> bool:
    """Torch's own steps for `torch.cond` and its like may use transforms."""
    return any("_higher_order_ops" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))


def _without_assertions(module: Any, signature: Any) -> tuple[Any, Any]:
    module.recompile()
    signature.user_outputs = [getattr(node, "name", node) for node in module.graph.output_node().args[0]]
    return module, signature


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Within an export, let torch run as it does outside one."""
    with releases.outside_fake_mode(), proxy_tensor.disable_proxy_modes_tracing():
        yield
