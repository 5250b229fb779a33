"""Stand-ins for expressions whose result's size a capture cannot follow."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.onnx

from torch_onnx_legacy import releases
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic

__all__ = ["make_undefined_dimension", "patched_float_arange", "patched_selector", "register_patched_expressions"]

F = TypeVar("F", bound=Callable[..., Any])
_OWN_NAMESPACE = "torch_onnx_legacy"
_NAMES = ("float_arange", "patched_float_arange")
_lock = threading.Lock()


def make_undefined_dimension(i: int) -> Any:
    """A size that capture cannot know, for a custom operator's fake kernel. Outside a capture it is `i`."""
    if isinstance(i, bool) or not isinstance(i, (int, torch.SymInt, torch.Tensor)) or (type(i) is int and i < 0):
        raise InvalidArgumentError(f"i must be a size, which {i!r} is not.")
    try:
        return torch.library.get_ctx().new_dynamic_size()
    except (AttributeError, RuntimeError):  # No fake kernel is running, or it has no symbolic sizes.
        return torch.ones(i, dtype=torch.bool, device="cpu").nonzero().shape[0]


def patched_selector(fn: F, patched_fn: F) -> F:
    """`patched_fn` while the model is being exported, and `fn` otherwise. Call it inside `forward`."""
    if not callable(fn) or not callable(patched_fn):
        raise InvalidArgumentError(f"patched_selector takes two functions, not {fn!r} and {patched_fn!r}.")
    return patched_fn if torch.onnx.is_in_onnx_export() or releases.is_exporting() else fn


def patched_float_arange(start: Any, end: Any, step: Any) -> torch.Tensor:
    """`torch.arange` over tensors of one element, in their dtype. In a file, its length follows them at run time."""
    bounds = start, end, step
    tensors = [bound for bound in bounds if isinstance(bound, torch.Tensor)]
    if any(tensor.dim() > 1 or tensor.is_complex() for tensor in tensors):
        raise InvalidArgumentError("patched_float_arange takes real numbers, and tensors of one such element.")
    operator = getattr(torch.ops, _OWN_NAMESPACE).float_arange
    if len(tensors) == len(bounds):
        return operator(*bounds)
    # Rounding a Python number to the tensors' dtype could change the length.
    wide = (x.double() if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=torch.float64) for x in bounds)
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()] or [torch.get_default_dtype()]
    return operator(*wide).to(functools.reduce(torch.promote_types, floats))


def register_patched_expressions(namespace: str = "patched") -> None:
    """Make `patched_float_arange` the custom operator `torch.ops.<namespace>.float_arange`."""
    if not isinstance(namespace, str) or not (namespace.isidentifier() and namespace.isascii()):
        raise InvalidArgumentError(f"namespace must be a name such as 'patched', not {namespace!r}.")
    if namespace in ("aten", "prim", "prims", "onnx") or namespace.startswith("_"):
        raise InvalidArgumentError(f"The namespace {namespace!r} is reserved. Choose one of your own.")
    with _lock:
        _register(namespace)


@functools.cache
def _register(namespace: str) -> Any:
    """The operators last as long as the library that it returns, which the cache keeps."""
    for name in _NAMES:
        if hasattr(getattr(torch.ops, namespace), name):
            raise InvalidArgumentError(f"Other code has defined {namespace}::{name}. Choose another namespace.")
    library = torch.library.Library(namespace, "FRAGMENT")
    for name in _NAMES:
        library.define(f"{name}(Tensor start, Tensor end, Tensor step) -> Tensor")
        library.impl(name, _arange, "CompositeExplicitAutograd")
        releases.register_fake(f"{namespace}::{name}", _fake_arange)
        symbolic(f"{namespace}::{name}")(_export_arange)
    return library


def _dtype(*bounds: Any) -> torch.dtype:
    return functools.reduce(torch.promote_types, (bound.dtype for bound in bounds))


def _arange(start: torch.Tensor, end: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    return torch.arange(start.item(), end.item(), step.item(), dtype=_dtype(start, end, step), device=start.device)


def _fake_arange(start: torch.Tensor, end: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    return start.new_empty(make_undefined_dimension(2), dtype=_dtype(start, end, step))


def _export_arange(g: GraphContext, start: Value, end: Value, step: Value) -> Value:
    return g.call("aten::arange", *map(g.as_scalar, (start, end, step)), dtype=_dtype(start, end, step))


register_patched_expressions(_OWN_NAMESPACE)
