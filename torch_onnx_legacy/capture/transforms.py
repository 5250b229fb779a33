"""Notices autograd and `torch.func`'s transforms in a model, and lets PyTorch turn them into plain operators.

Both front ends record above autograd and `vmap`, where a derivative would keep the example's sizes and saved tensors.
So the first such call ends the capture, and `torch.export` runs the model again, recording below them.
"""

import dis
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from traceback import walk_tb
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute
from torch_onnx_legacy.errors import CaptureError, UnsatisfiedDependencyError
from torch_onnx_legacy.source.location import failing_line

_FLEX_ATTENTION = "torch.nn.attention.flex_attention"
_NEED_GRADIENTS = frozenset(("retain_grad", "register_hook", "register_post_accumulate_grad_hook"))
# Nothing but its words tells this error from the model's own. If they change, the user gets that error.
_LIST_OF_NUMBERS = "Tracing a list of arbitrary type"


class UsesTransforms(BaseException):
    """Ends a capture. No `except Exception` of the model's catches it."""


def stop_at_transforms(undo: ExitStack, is_recording: Callable[[], Any]) -> None:
    def stop(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_recording():
            raise UsesTransforms
        return original(*args, **kwargs)

    for function in (
        torch.autograd.grad,
        torch.autograd.backward,
        torch.autograd.forward_ad.make_dual,
        *releases.transform_entries(),
    ):
        replace_body(undo, function, stop)


def patch_functional_call(undo: ExitStack, is_ours: Callable[[], Any], adopt: Callable[[nn.Module], Any]) -> None:
    """`adopt` gets the module while it still has its own weights. PyTorch's function also refuses to be traced."""

    def call(original: Any, module: nn.Module, tensors: Any, args: Any = None, kwargs: Any = None, **how: bool) -> Any:
        if not is_ours() or isinstance(module, torch.jit.ScriptModule):
            return original(module, tensors, args, kwargs, **how)
        adopt(module)
        with nn.utils.stateless._reparametrize_module(module, tensors, **how):
            return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))

    replace_body(undo, nn.utils.stateless._functional_call, call)


def stops_the_tracer(error: Exception) -> bool:
    """Whether a model failed in a way that it will not under `torch.export`."""
    if _LIST_OF_NUMBERS in str(error):
        if releases.has_export():
            return True
        raise CaptureError(
            f"The tracer cannot record this call's list of numbers.{failing_line(error)}\n"
            "  Make a call for each number. `torch.gradient(...)` works too, unless it is imported by name."
        ) from error
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    compiled = getattr(frames[-1].f_locals.get("fn"), "__module__", None)  # What `torch.compile` has wrapped.
    return _FLEX_ATTENTION in (compiled, *(x.f_globals.get("__name__") for x in frames)) or needs_grad_mode(error)


def needs_grad_mode(error: BaseException | None) -> bool:
    """Whether a model failed in a call that needs gradients, which it may count on its caller to leave on."""
    return isinstance(error, RuntimeError) and any(
        frame.f_globals is vars(torch.autograd) or _asks_for_gradients(frame, line)
        for frame, line in walk_tb(error.__traceback__)
    )


def _asks_for_gradients(frame: FrameType, line: int) -> bool:
    """Read from the bytecode, since a method that is written in C leaves no frame."""
    if _NEED_GRADIENTS.isdisjoint((code := frame.f_code).co_names):
        return False
    offsets = [x.offset for x in dis.get_instructions(code) if x.opcode in dis.hasname and x.argval in _NEED_GRADIENTS]
    return any(own == line and start <= offset < end for start, end, own in code.co_lines() for offset in offsets)


def unfuse_flex_attention(undo: ExitStack) -> bool:
    """`flex_attention` runs its reference form, a `vmap` of `score_mod`. False if it is not imported."""
    if (module := sys.modules.get(_FLEX_ATTENTION) if releases.has_export() else None) is None:
        return False
    try:
        reference = releases.find("torch._higher_order_ops.flex_attention:math_attention")
        for name, value in (("flex_attention_hop", reference), ("_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)):
            releases.find(f"{_FLEX_ATTENTION}:{name}")
            set_attribute(undo, module, name, value)
    except UnsatisfiedDependencyError as error:
        # Only for a model that calls it. Others would lose their comparison with eager PyTorch, which forgives errors.
        replace_body(undo, module.flex_attention, functools.partial(_fail, error))
    return True


def _fail(error: Exception, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise error
