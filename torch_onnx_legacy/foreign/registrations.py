"""`register_custom_op_symbolic`, and the look-up of the registered symbolic that applies to an operator."""

import functools
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.lowering import registry
from torch_onnx_legacy.lowering.context import CURRENT
from torch_onnx_legacy.source.graph import FunctionCall, Operator

PYTHON_OP = "prim::PythonOp"
# The built-in exporter's names for operators that capture renames.
_OTHER_NAMES = {
    "aten::convolution": "aten::_convolution",
    **{f"aten::bitwise_{name}": f"aten::__{name}_" for name in ("and", "or", "xor")},
}

Table = dict[str, dict[int, Callable[..., Any]]]
"""Symbolics by operator, and by the opset from which each applies."""
_registered: Table = {}
further_tables: list[Callable[[], Table]] = []
"""While torch is patched, what reads the symbolics that were registered through torch."""


def register_custom_op_symbolic(symbolic_name: str, symbolic_fn: Callable[..., Any], opset_version: int) -> None:
    """Export the operator `symbolic_name` through `symbolic_fn`, from `opset_version` on.

    The name is `namespace::name`, and `::name` means `aten::name`. The function is called as PyTorch's built-in
    exporter calls it: with a graph context, and a graph value for each argument of the operator.
    """
    register_in(_registered, symbolic_name, symbolic_fn, opset_version)


def unregister_custom_op_symbolic(symbolic_name: str, opset_version: int) -> None:
    """Take back what `register_custom_op_symbolic` did for this name and opset, if anything."""
    unregister_from(_registered, symbolic_name, opset_version)


def is_in_onnx_export() -> bool:
    """Whether an export is running the model or a symbolic in this thread."""
    return torch.onnx.is_in_onnx_export() or CURRENT.get() is not None


def register_in(table: Table, symbolic_name: str, symbolic_fn: Callable[..., Any], opset_version: int) -> None:
    name, opset = _checked(symbolic_name, opset_version)
    if not callable(symbolic_fn):
        raise InvalidArgumentError(f"The symbolic for {name} must be a function, not {symbolic_fn!r}.")
    table.setdefault(name, {})[opset] = symbolic_fn


def unregister_from(table: Table, symbolic_name: str, opset_version: int) -> None:
    name, opset = _checked(symbolic_name, opset_version)
    table.get(name, {}).pop(opset, None)


def _checked(name: Any, opset: Any) -> tuple[str, int]:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]*::[^\W\d][\w.-]*", name):
        raise InvalidArgumentError(f"An operator's name has the form 'namespace::name', which {name!r} has not.")
    if name.startswith("onnx::"):
        raise InvalidArgumentError(f"{name} is an operator of ONNX. Register a symbolic for one of PyTorch's.")
    if not isinstance(opset, numbers.Integral) or isinstance(opset, bool) or int(opset) < 1:
        raise InvalidArgumentError(f"opset_version must be an opset's number, not {opset!r}.")
    return f"aten{name}" if name.startswith("::") else name, int(opset)


class Registered:
    """The foreign symbolics as they are when an export starts."""

    def __init__(self) -> None:
        self._ours = {name: dict(versions) for name, versions in _registered.items() if versions}
        self._torchs = {name: versions for read in further_tables for name, versions in read().items() if versions}

    def takes_functions(self, opset: int) -> bool:
        return any(_newest(table, PYTHON_OP, opset) for table in (self._ours, self._torchs))

    def function_for(self, name: str, opset: int) -> Callable[..., Any] | None:
        """For an operator, or one of its overloads."""
        keys = name, name.partition(".")[0]
        return next(filter(None, (_newest(t, key, opset) for t in (self._ours, self._torchs) for key in keys)), None)

    def find(self, operator: Operator, opset: int) -> Callable[..., Any] | None:
        if isinstance(operator, FunctionCall):
            if (method := getattr(operator.owner, "symbolic", None)) is not None:
                return _adapted("call_method", method)
            handler = _newest(self._ours, PYTHON_OP, opset) or _newest(self._torchs, PYTHON_OP, opset)
            return handler and _adapted("call_python_op", handler)
        if operator.name.startswith("onnx_symbolic::"):
            from torch_onnx_legacy.foreign.onnx_ops import lower_requested

            return lower_requested
        if not self._ours and not self._torchs:
            return None
        for table in (self._ours, self._torchs):
            for name in (operator.full_name, operator.name, _OTHER_NAMES.get(operator.name, "")):
                if (function := _newest(table, name, opset)) is None:
                    continue
                if table is self._torchs and _has_users_symbolic(operator, opset):
                    return None
                return _adapted("call_convolution" if name == "aten::_convolution" else "call_operator", function)
        return None


def _has_users_symbolic(operator: Operator, opset: int) -> bool:
    entry = registry.lookup(operator.name, operator.overload, opset)
    return entry is not None and not entry.is_built_in


def _newest(table: Mapping[str, Mapping[int, Any]], name: str, opset: int) -> Any:
    usable = [since for since in table.get(name, ()) if since <= max(opset, registry.BASE_OPSET)]
    return table[name][max(usable)] if usable else None


def _adapted(convention: str, function: Callable[..., Any]) -> Callable[..., Any]:
    from torch_onnx_legacy.foreign import calling

    return functools.partial(getattr(calling, convention), function)
