"""The package's own operators, as users look them up: from which opset each exports, and within what limits."""

import functools
import inspect
import json
import re
from pathlib import Path
from typing import Any

from torch_onnx_legacy.lowering import registry

MEASURED = Path(__file__).with_name("lowest_opsets.json")
"""Written by `python -m tools.tables.operators --measure`."""
_QUANTIZED_SINCE = 10
# Operators that only the source graph has: no user calls them.
_INTERNAL = re.compile(r"(number|alias|sequence)::.*|(?!aten)\w+::(assign|put|positions|narrow_scatter|retype)")


@functools.cache
def operators() -> dict[str, list[registry.Entry]]:
    """The symbolics of all overloads, by the operator's name, in order."""
    found: dict[str, list[registry.Entry]] = {}
    for key, versions in sorted(registry.built_in_table().items()):
        if not _INTERNAL.fullmatch(name := key.partition(".")[0]):
            found.setdefault(name, []).extend(versions.values())
    return found


@functools.cache
def _measured() -> dict[str, int]:
    return json.loads(MEASURED.read_text(encoding="utf-8"))


def lowest_opset(name: str) -> int:
    """As measured on the operator database's float32 samples, or else as registered."""
    if "quant" in name.replace("quantile", ""):
        return _QUANTIZED_SINCE
    return _measured().get(name) or min(entry.since for entry in operators()[name])


def limits(name: str) -> str:
    """The symbolics' docstrings, which are kept for what users must know."""
    return " ".join(dict.fromkeys(filter(None, (_docstring(entry.function) for entry in operators()[name]))))


def _docstring(function: Any) -> str:
    while isinstance(function, functools.partial) and "__doc__" not in vars(function):
        function = function.func
    return " ".join(inspect.cleandoc(function.__doc__ or "").split())
