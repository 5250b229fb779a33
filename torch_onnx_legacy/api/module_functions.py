"""Reads `export_modules_as_functions`: which modules become functions, and with which attributes."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from torch_onnx_legacy.capture.isolation.model_state import reachable_modules
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.options.settings import ModuleFunction
from torch_onnx_legacy.tensors.dtypes import is_plain

_FUNCTIONS_SINCE = 15


def checked_functions(wanted: Any, model: Any, opset: int) -> dict[str, ModuleFunction]:
    """By the modules' paths."""
    is_collection = isinstance(wanted, Collection) and not isinstance(wanted, str)
    if wanted is not True and not (is_collection and all(map(_is_module_class, wanted))):
        raise InvalidArgumentError(
            f"export_modules_as_functions must be True, False or a set of module classes, not {wanted!r}."
        )
    if wanted and opset < _FUNCTIONS_SINCE:
        raise InvalidArgumentError(
            f"export_modules_as_functions needs opset {_FUNCTIONS_SINCE} or later, since a file of opset {opset} has "
            f"no local functions. Pass opset_version={_FUNCTIONS_SINCE}."
        )
    return {
        path: ModuleFunction(type(module), getattr(module, "original_name", type(module).__name__), _annotated(module))
        for path, module in reachable_modules(model)
        if wanted is True or type(module) in wanted
    }


def _is_module_class(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, nn.Module)


def _annotated(module: nn.Module) -> dict[str, Any]:
    """The attributes that the class annotates and a node can hold. Weights are inputs instead."""
    classes = [kind for kind in reversed(type(module).__mro__) if kind not in nn.Module.__mro__]
    names = [name for kind in classes for name in inspect.get_annotations(kind) if not name.startswith("_")]
    own = {name: vars(module).get(name, getattr(type(module), name, None)) for name in names if name != "training"}
    return {name: value for name, given in own.items() if (value := _as_attribute(given)) is not None}


def _as_attribute(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if is_plain(value.dtype) and value.layout == torch.strided and not value.is_meta else None
    items = value if isinstance(value, list) else [value]
    for kinds, convert in ((int, int), ((int, float), float), (str, str)):
        if all(isinstance(item, kinds) for item in items):  # type: ignore[arg-type]
            converted = tuple(map(convert, items))
            if convert is not int or all(-(2**63) <= item < 2**63 for item in items):
                return converted if isinstance(value, list) else converted[0]
    return None
