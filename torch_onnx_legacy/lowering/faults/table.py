"""The detours round faults that a profile switches on by name."""

from collections.abc import Callable
from typing import Any

from torch_onnx_legacy.options.targets.vocabulary import FAULTS

Detour = Callable[..., Any]
"""Takes the operator's name, inputs and attributes, and returns its output, or None if the fault does not strike."""

DETOURS: dict[str, list[tuple[str, Detour]]] = {}


def detour(fault: str, op_types: str) -> Callable[[Detour], Detour]:
    assert fault in FAULTS

    def register(function: Detour) -> Detour:
        for op_type in op_types.split():
            DETOURS.setdefault(op_type, []).append((fault, function))
        return function

    return register
