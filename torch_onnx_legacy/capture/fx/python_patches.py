"""Gives Python code under `torch.export` the answers that it gets in eager PyTorch, where export's would differ."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._export import non_strict_utils
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch_onnx_legacy.capture import bytecode
from torch_onnx_legacy.capture.builtin_numbers import keep_numbers
from torch_onnx_legacy.capture.common_patches import DATA, patch_data
from torch_onnx_legacy.capture.isolation.patching import set_attribute, shadow_builtins

_PLAIN = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def patch_python(undo: ExitStack) -> None:
    extreme, as_bool, copy = non_strict_utils._tensor_min_max, torch.Tensor.__bool__, torch.Tensor.__deepcopy__

    def min_or_max(*args: Any, **kwargs: Any) -> Any:
        """Export's own compares more than two arguments, which is a branch."""
        is_symbolic = len(args) > 2 and any(isinstance(arg, torch.SymInt) for arg in args)
        return extreme(args, **kwargs) if is_symbolic and len(kwargs) == 2 else extreme(*args, **kwargs)

    def truth(x: torch.Tensor) -> bool:
        """A check of the values is left out, as it is from a trace."""
        outcome = bytecode.passing_outcome(sys._getframe(1)) if isinstance(x, FakeTensor) else None
        return as_bool(x) if outcome is None else outcome

    def deep_copy(x: torch.Tensor, memo: Any) -> torch.Tensor:
        return x.clone() if _is_recorded(x) else copy(x, memo)

    set_attribute(undo, non_strict_utils, "_tensor_min_max", min_or_max)
    set_attribute(undo, torch.Tensor, "__bool__", truth)
    set_attribute(undo, torch.Tensor, "__deepcopy__", deep_copy)
    patch_data(undo, _is_recorded, _assign_data)
    set_attribute(undo, torch.SymInt, "__divmod__", lambda a, b: (a // b, a % b))
    set_attribute(undo, torch.SymInt, "__rdivmod__", lambda b, a: (a // b, a % b))
    set_attribute(undo, torch.SymInt, "__pos__", lambda a: a)
    keep_numbers(undo, _symbolic_result, {"isinstance": _is_instance})
    for kind in _PLAIN:
        set_attribute(undo, kind, "__format__", _formatted)


def shadow_isinstance(undo: ExitStack, function: Callable[..., Any]) -> None:
    shadow_builtins(undo, function, {"isinstance": _is_instance})


def _is_instance(value: Any, kind: Any, /) -> bool:
    """A symbolic size is an int, too."""
    return isinstance(value, kind) or (isinstance(value, (*_PLAIN,)) and isinstance(_PLAIN[type(value)], kind))


def _symbolic_result(name: str, frame: Any, x: Any, *others: Any) -> Any:
    """The result of a built-in as a symbolic number. Export itself follows the functions of `math` that are left."""
    if torch.compiler.is_dynamo_compiling() or not isinstance(x, (FakeTensor, *_PLAIN)):
        return None
    if name == "len":
        return x.shape[0] if isinstance(x, FakeTensor) and x.dim() else None
    convert: Any = {"int": torch.sym_int, "float": torch.sym_float, "sqrt": torch.sym_sqrt}.get(name)
    return convert and convert(x.item() if isinstance(x, FakeTensor) else x)


def _formatted(number: Any, form: str) -> str:
    return format(number.node.hint, form) if number.node.hint is not None else str(number)


def _is_recorded(x: Any) -> bool:
    """Whether export is running the model's code on it, and not one of its own steps."""
    return isinstance(x, FakeTensor) and _is_recording() and not torch.compiler.is_dynamo_compiling()


def _is_recording() -> bool:
    return get_proxy_mode() is not None


def _assign_data(x: torch.Tensor, value: torch.Tensor) -> None:
    if not _is_recorded(value):
        DATA.__set__(x, value)
    elif x.dtype == value.dtype and x.shape == value.shape:
        x.copy_(value)
    else:
        raise TypeError("torch.export cannot follow an assignment to .data that changes the dtype or the shape")
