"""Other spellings for nodes that are valid, but that a runtime or its optimizer would turn into something wrong."""

from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering.faults import current, old_onnxruntime, opencv  # noqa: F401
from torch_onnx_legacy.lowering.faults.table import DETOURS


def avoid(g: Any, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Value | None:
    """The node's output, built in another way. None if the node can stay as it is."""
    for fault, detour in DETOURS.get(op_type, ()):
        if fault in g.options.faults and (result := detour(g, op_type, *inputs, **attributes)) is not None:
            return result
    return current.avoid(g, op_type, inputs, attributes)


def may_expand_constant(g: Any) -> bool:
    """Whether a constant that repeats can be stored once and expanded in the file."""
    return g.options.permits("Expand" if g.opset >= 8 else "Tile") and "limited-broadcasting" not in g.options.faults
