"""Exact stand-ins for nodes that an opset lacks, or whose dtype it forbids or the runtime has no kernel for.

Symbolics build the plain node, and the builder comes here when it cannot be written as it is.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.builder.schemas import Schema
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext

# Each takes the node's inputs and attributes, and returns its outputs, or None if it does not apply to them.
REWRITES: dict[str, Callable[..., Any]] = {}

# These only move, pick or compare elements, so any type that holds every value gives the same result.
_SELECTING = frozenset(
    "Abs ArgMax ArgMin Clip Compress Concat DepthToSpace Equal Expand Flatten Gather GatherElements GatherND Greater "
    "GreaterOrEqual Identity Less LessOrEqual Max MaxPool Min NonZero Pad ReduceMax ReduceMin Relu Reshape "
    "ReverseSequence Scatter ScatterElements ScatterND Shape Sign Size Slice SpaceToDepth Split Squeeze Tile TopK "
    "Transpose Trilu Unique Unsqueeze Where".split()
)
# Computed in a wider integer and cut down, these overflow as the narrow type does.
_WRAPPING = frozenset(
    "Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CumSum Div Einsum MatMul Mod Mul Neg Range Sub".split()
)
_SMALL = (torch.int32, torch.int64, torch.float32, torch.float64)
_WIDER: dict[torch.dtype, Sequence[torch.dtype]] = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16), _SMALL),
    **dict.fromkeys((torch.int32, torch.uint32), (torch.int64, torch.float64)),
    **dict.fromkeys(HALF_PRECISION, (torch.float32, torch.float64)),
    torch.float32: (torch.float64,),
}


def wider_dtype(schema: Schema, variable: str, dtype: torch.dtype) -> torch.dtype | None:
    """A dtype in which the node runs and gives the same result."""
    options = [option for option in _WIDER.get(dtype, ()) if option in schema.runnable[variable]]
    if not dtype.is_floating_point and schema.op_type not in _SELECTING:
        options = [option for option in options if schema.op_type in _WRAPPING and not option.is_floating_point]
    return options[0] if options else None


def _rewrite(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: REWRITES.setdefault(op_type, function)


def _order_or_equal(strict: str, opposite: str, g: "GraphContext", a: Value, b: Value) -> Value:
    if a.is_floating:
        return g.op(strict, a, b) | g.op("Equal", a, b)  # Negating the opposite would be true for NaN.
    return ~g.op(opposite, a, b)


REWRITES["LessOrEqual"] = functools.partial(_order_or_equal, "Less", "Greater")
REWRITES["GreaterOrEqual"] = functools.partial(_order_or_equal, "Greater", "Less")


@_rewrite("Equal")
def _equal(g: "GraphContext", a: Value, b: Value) -> Value | None:
    if not a.is_floating or g.opset >= 11:
        return None
    unordered = (g.op("IsNaN", x) for x in (a, b) if x.const is None or x.const.isnan().any())
    return ~functools.reduce(operator.or_, unordered, (a < b) | (a > b))


def _extreme(comparison: str, g: "GraphContext", *values: Value) -> Value | None:
    if values[0].is_floating:
        return None
    return functools.reduce(lambda a, b: g.op("Where", g.op(comparison, a, b), a, b), values)


REWRITES["Max"] = functools.partial(_extreme, "Greater")
REWRITES["Min"] = functools.partial(_extreme, "Less")


@_rewrite("Clip")
def _clip(g: "GraphContext", x: Value, low: Any = None, high: Any = None, **bounds: float) -> Value | None:
    if x.dtype in HALF_PRECISION:
        return None
    low, high = bounds.get("min", low), bounds.get("max", high)
    x = x if low is None else g.op("Max", x, low)
    return x if high is None else g.op("Min", x, high)


@_rewrite("Relu")
def _relu(g: "GraphContext", x: Value) -> Value | None:
    return None if x.is_floating else g.op("Max", x, 0)


@_rewrite("Neg")
def _neg(g: "GraphContext", x: Value) -> Value | None:
    return None if x.is_floating else 0 - x


@_rewrite("Where")
def _where(g: "GraphContext", condition: Value, a: Value, b: Value) -> Value | None:
    return (condition & a) | (~condition & b) if a.dtype == torch.bool else None


@_rewrite("Gemm")
def _gemm(
    g: "GraphContext", a: Value, b: Value, c: Value | None = None, alpha: float = 1, beta: float = 1, **flips: int
) -> Value | None:
    if a.is_floating:
        return None
    a, b = (g.swap_axes(x, 0, 1) if flips.get(flip) else x for x, flip in ((a, "transA"), (b, "transB")))
    product = g.scale(g.op("MatMul", a, b), int(alpha))
    return product if c is None else product + g.scale(c, int(beta))


@_rewrite("Range")
def _range(g: "GraphContext", start: Value, end: Value, step: Value) -> Value | None:
    if g.opset >= 11:
        return None
    count = g.as_size(
        g.cast(g.op("Ceil", g.cast(end - start, torch.float64) / g.cast(step, torch.float64)), torch.int64)
    )
    return g.cast(g.arange(count), start.dtype) * step + start


@_rewrite("Round")
def _round(g: "GraphContext", x: Value) -> Value | None:
    if g.has("Round"):
        return None
    below = g.op("Floor", x)
    fraction, is_odd = x - below, g.op("Floor", below / 2) * 2 < below
    return g.op("Where", (fraction > 0.5) | (~(fraction < 0.5) & is_odd), below + 1, below)


def quotient(g: "GraphContext", a: Value, b: Value) -> Value:
    """`Div`, safe from ONNX Runtime's optimizer, which turns `1 / b * c` into `c / b` for integers too."""
    if a.is_floating or a.const is None or a.numel != 1 or a.const.item() != 1:
        return a / b
    return g.op("Where", g.op("Equal", g.op("Abs", b), a), b, 0)


@_rewrite("Mod")
def _mod(g: "GraphContext", a: Value, b: Value, fmod: int = 0) -> Value | None:
    if g.has("Mod"):
        return None
    if a.is_floating:
        return None if a.dtype == torch.float64 else _float_mod(g, a, b)
    rest = a - quotient(g, a, b) * b
    return rest if fmod else g.op("Where", ((rest < 0) ^ (b < 0)) & ~g.op("Equal", rest, 0), rest + b, rest)


def _float_mod(g: "GraphContext", a: Value, b: Value) -> Value:
    """Long division in float64, in which a float32 times a digit of 28 bits is exact."""
    dividend, divisor = (g.op("Abs", g.cast(x, torch.float64)) for x in (a, b))
    least = 2.0**-149 if b.const is None else max(2.0**-149, b.const.abs().nan_to_num().min().item())
    rest = dividend
    for place in reversed(range(max(1, math.ceil((128 - math.log2(least)) / 28)))):
        unit = divisor * 2.0 ** (28 * place)
        rest = rest - g.op("Floor", rest / unit) * unit
    return g.op("Where", dividend < divisor, a, g.cast(rest, a.dtype) * g.op("Sign", a))


@_rewrite("IsInf")
def _is_inf(g: "GraphContext", x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    largest = torch.finfo(x.dtype).max
    if detect_negative and detect_positive:
        return g.op("Abs", x) > largest
    return x > largest if detect_positive else x < -largest


@_rewrite("HardSwish")
def _hard_swish(g: "GraphContext", x: Value) -> Value:
    return x * g.op("HardSigmoid", x, alpha_f=1 / 6, beta_f=0.5)


@_rewrite("Trilu")
def _trilu(g: "GraphContext", x: Value, k: Value | None = None, upper: int = 1) -> Value:
    rows, columns = g.unsqueeze(g.arange(x.shape[-2]), [1]), g.arange(x.shape[-1])
    diagonal = g.cast(0 if k is None else k, torch.int64)
    kept = columns > rows + (diagonal - 1) if upper else columns < rows + (diagonal + 1)
    return g.assume_shape(x & kept if x.dtype == torch.bool else g.op("Where", kept, x, 0), x.shape)


@_rewrite("ScatterElements")
def _scatter_elements(g: "GraphContext", x: Value, indices: Value, updates: Value, axis: int = 0, **more: Any) -> Any:
    if g.opset >= 11 or more:
        return None
    return g.op("Scatter", x, g.wrap_index(indices, x.shape[axis]), updates, axis_i=axis % x.rank)
