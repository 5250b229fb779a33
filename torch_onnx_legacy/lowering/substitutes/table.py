"""Holds each operator's substitutes, and tries them in turn."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.builder.refusal import Refusal
from torch_onnx_legacy.builder.values import Value, known_ints
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext

Substitute = Callable[..., Any]
"""Takes the node's inputs and attributes, and returns its outputs, or None if it does not apply to them."""

_SUBSTITUTES: dict[str, list[tuple[Substitute, bool]]] = {}


def instead_of(op_type: str, *, rounds: bool = False) -> Callable[[Substitute], Substitute]:
    """Registers a substitute; earlier ones are preferred. One that `rounds` gets half precision as float32."""

    def register(function: Substitute) -> Substitute:
        _SUBSTITUTES.setdefault(op_type, []).append((function, rounds))
        return function

    return register


def substitute(g: Any, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Sequence[Value] | None:
    """The outputs of the first substitute that works. If all that apply are refused, so is this, as the first was."""
    refusals = []
    for function, rounds in _SUBSTITUTES.get(op_type, ()):
        try:
            if rounds and inputs[0].dtype in HALF_PRECISION:
                result = _in_float32(g, function, inputs, attributes)
            else:
                result = function(g, *inputs, **attributes)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        if result is not None:
            return [result] if isinstance(result, Value) else result
    if refusals:
        raise refusals[0]
    return None


def _in_float32(g: "GraphContext", function: Substitute, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    wide = [g.cast(x, torch.float32) if x is not None and x.is_floating else x for x in inputs]
    result = function(g, *wide, **attributes)
    return None if result is None else g.cast(result, inputs[0].dtype)


def ints(g: "GraphContext", operand: Any) -> Any:
    """Integers or sizes that are an attribute in older opsets and an input in later ones."""
    if not isinstance(operand, Value):
        return operand
    known = known_ints(operand)
    return [g.as_size(g.gather(operand, 0, i)) for i in range(int(operand.shape[0]))] if known is None else known
