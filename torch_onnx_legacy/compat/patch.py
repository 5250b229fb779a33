"""`patch_torch`: sends `torch.onnx.export` here, for code that cannot be edited."""

import contextlib
import functools
import inspect
import os
import sys
import types
from typing import Any

import torch.onnx

from torch_onnx_legacy import symbolic_helper
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute
from torch_onnx_legacy.capture.libraries import builtin_exporter
from torch_onnx_legacy.compat.torch_export import export
from torch_onnx_legacy.foreign import registrations
from torch_onnx_legacy.options import settings
from torch_onnx_legacy.options.settings import MIN_OPSET, TORCHS_OPSET, OperatorExportTypes, TrainingMode

_open: dict["Patch", None] = {}  # In the order in which they were opened.
_undo = contextlib.ExitStack()


class Patch:
    """Torch stays patched for as long as any of these has not been undone."""

    def __init__(self, defaults: dict[str, Any]) -> None:
        self._defaults = defaults

    def undo(self) -> None:
        with builtin_exporter.ONE_AT_A_TIME:
            _open.pop(self, None)
            if not _open:
                _undo.close()

    def __enter__(self) -> "Patch":
        return self._opened()

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _opened(self) -> "Patch":
        with builtin_exporter.ONE_AT_A_TIME:
            if not _open:
                with contextlib.ExitStack() as undo:
                    _apply(undo)
                    _undo.push(undo.pop_all())
            _open[self] = None
        return self


def patch_torch(
    *,
    target: str | os.PathLike[str] | None = None,
    assume_finite: bool = False,
    allow_frozen_values: bool = False,
    state: bool | None = None,
) -> Patch:
    """From now on `torch.onnx.export` exports with this package, by the built-in exporter's conventions.

    Use it in a `with` statement, or call `undo()` on the result, to put torch back as it was. The options are those
    of `export`, and are the defaults of every export meanwhile. Of nested patches, the innermost counts.
    """
    given = {
        "target": settings.checked_target(target),
        "assume_finite": settings.checked_assume_finite(assume_finite) or None,
        "allow_frozen_values": allow_frozen_values or None,
        "state": settings.checked_state(state),
    }
    return Patch({name: value for name, value in given.items() if value is not None})._opened()


@functools.wraps(export)
def _export(*args: Any, **options: Any) -> Any:
    return export(*args, **{name: value for patch in list(_open) for name, value in patch._defaults.items()} | options)


def _apply(undo: contextlib.ExitStack) -> None:
    # Swapping the bodies also reaches those who imported the function by name, or wrapped it.
    for module in filter(None, (torch.onnx, builtin_exporter.torch_module("utils"))):
        if builtin_exporter.is_torchs(function := inspect.unwrap(getattr(module, "export", export))):
            replace_body(undo, function, lambda _, /, *args, **kwargs: _export(*args, **kwargs))
        else:
            set_attribute(undo, module, "export", _export)
    _read_symbolics_from(undo, builtin_exporter.registered_symbolics)
    _fill_gaps(undo)


def _read_symbolics_from(undo: contextlib.ExitStack, read: Any) -> None:
    registrations.further_tables.append(read)
    undo.callback(registrations.further_tables.remove, read)


def _fill_gaps(undo: contextlib.ExitStack) -> None:
    """Stand in for what a release of torch has dropped along with its exporter."""
    table: registrations.Table = {}
    _read_symbolics_from(undo, lambda: {name: dict(versions) for name, versions in table.items()})
    members = {
        "register_custom_op_symbolic": functools.partial(registrations.register_in, table),
        "unregister_custom_op_symbolic": functools.partial(registrations.unregister_from, table),
        "OperatorExportTypes": OperatorExportTypes,
        "TrainingMode": TrainingMode,
    }
    for name, member in members.items():
        if not hasattr(torch.onnx, name):
            set_attribute(undo, torch.onnx, name, member)
    if builtin_exporter.torch_module("symbolic_helper") is None:
        for name in ("symbolic_helper", *(f"symbolic_opset{opset}" for opset in range(MIN_OPSET, TORCHS_OPSET + 1))):
            module = sys.modules[f"torch.onnx.{name}"] = types.ModuleType(f"torch.onnx.{name}")
            vars(module)["__getattr__"] = functools.partial(_stand_in, name)
            undo.callback(sys.modules.pop, module.__name__)
            set_attribute(undo, torch.onnx, name, module)


def _stand_in(module: str, name: str) -> Any:
    from torch_onnx_legacy.foreign import helper_functions, redirecting

    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(name)
    if module != "symbolic_helper":
        return redirecting.operator_call(module, name, None)
    if name in helper_functions.HELPERS or name in symbolic_helper.__all__:
        return helper_functions.HELPERS.get(name) or getattr(symbolic_helper, name)
    return redirecting.unsupported_call(f"{module}.{name}")
