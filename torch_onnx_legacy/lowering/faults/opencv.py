"""Detours round the limits of OpenCV's importer, which misreads many forms of the operators that it has."""

import math
from typing import TYPE_CHECKING, Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.lowering.faults.table import detour
from torch_onnx_legacy.lowering.substitutes import substitute

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext


_SMALL_BOUND = 8  # A shift by more would cost digits of the results near 0.


def _is_fixed(x: Value) -> bool:
    return x.origin <= Origin.PARAMETER


def _is_per_channel(x: Value, other: Value, batch: dims.Size) -> bool:
    shape = (1,) * (other.rank - x.rank) + x.shape
    return other.rank in (2, 4) and shape == (batch, other.shape[1], *[1] * (other.rank - 2))


@detour("limited-broadcasting", "Add Sub Mul Div Max Min")
def _elementwise(g: "GraphContext", op_type: str, a: Value, b: Value) -> Value | None:
    fixed = [x for x in (a, b) if _is_fixed(x)]
    if len(fixed) == 2 or (not fixed and a.shape == b.shape):
        return None
    if op_type in ("Max", "Min"):
        if fixed and fixed[0].const is not None and not fixed[0].rank:
            x = b if fixed[0] is a else a
            return g.clip(x, fixed[0]) if op_type == "Max" else g.clip(x, None, fixed[0])
    elif fixed:
        x = b if fixed[0] is a else a
        # It swaps the operands of Div, and inverts or negates a constant in place, under its other users.
        if op_type == "Div":
            return a * (g.op("Pow", b, -1) if x is b else g.op("Reciprocal", b))
        if op_type == "Sub":
            return a + -b
        if fixed[0].numel == 1 or _is_per_channel(fixed[0], x, 1) or (op_type == "Add" and a.shape == b.shape):
            return None
    elif op_type in ("Mul", "Div") and a.rank == b.rank == 4:
        if _is_per_channel(b, a, a.shape[0]) or (op_type == "Mul" and _is_per_channel(a, b, b.shape[0])):
            return None
        if op_type == "Mul" and (a.shape[0], 1, *a.shape[2:]) in (a.shape, b.shape) and a.shape[2:] == b.shape[2:]:
            return None
    refuse(f"The target cannot broadcast {a} with {b} in {op_type}. It takes equal shapes, or a value per channel.")


@detour("clip-bounds-as-inputs", "Clip")
def _clip(g: "GraphContext", op_type: str, x: Value, *bounds: Value | None, **attributes: float) -> Value | None:
    if not bounds:
        return None
    given = g.require_constant([*bounds, None][:2])
    low, high = (end if bound is None else bound for bound, end in zip(given, (-math.inf, math.inf)))
    if high == math.inf and low > -_SMALL_BOUND:
        return g.op("Relu", x - low) + low if low else g.op("Relu", x)
    if low == -math.inf and high < _SMALL_BOUND:
        return high - g.op("Relu", high - x)
    if -_SMALL_BOUND < low < high < math.inf:
        scaled = g.op("HardSigmoid", x, alpha_f=1 / (high - low), beta_f=-low / (high - low)) * (high - low)
        return scaled + low if low else scaled
    refuse("The target reads Clip's bounds only in their older form. Pass opset_version=10.")


@detour("power-fusion", "Pow")
def _power(g: "GraphContext", op_type: str, x: Value, y: Value) -> Value | None:
    return None if _is_fixed(x) else g.op("Reshape", g.plain(op_type, x, y), list(x.shape))


@detour("single-index-gather", "Gather")
def _gather(g: "GraphContext", op_type: str, x: Value, indices: Value, **attributes: Any) -> Value | None:
    if _is_fixed(indices) and (_is_fixed(x) or (indices.const is not None and not indices.rank)):
        return None
    results = substitute(g, op_type, [x, indices], attributes)
    return results[0] if results else refuse("The target's Gather takes only one index, which must be fixed.")


@detour("ignored-attributes", "AveragePool")
def _average_pool(
    g: "GraphContext", op_type: str, x: Value, count_include_pad: int = 0, **attributes: Any
) -> Value | None:
    if not count_include_pad or not any(pads := attributes.pop("pads", ())):
        return None
    return g.plain(op_type, g.pad(x, [0, 0, *pads[: x.rank - 2]], [0, 0, *pads[x.rank - 2 :]]), **attributes)


@detour("ignored-attributes", "MaxPool Resize")
def _unread_attribute(g: "GraphContext", op_type: str, *inputs: Any, **attributes: Any) -> None:
    if "dilations" in attributes or attributes.get("mode") == "cubic":
        refuse(f"The target has no {'dilated' if op_type == 'MaxPool' else 'cubic'} {op_type}.")
