"""Fits comparisons, logic, `Where` and small integers as float32 arithmetic, with 1 for true and 0 for false."""

import math
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.fitting.judging import target_of, write_anyway
from torch_onnx_legacy.rewrites.fitting.ranges import MOVING, bound_after, bound_of, is_whole, risky_steps
from torch_onnx_legacy.rewrites.fitting.views import (
    as_numbers,
    counts_to,
    first_that_fits,
    fitting,
    from_numbers,
    reshaped_from,
    sizes,
    view,
)
from torch_onnx_legacy.rewrites.operands import is_all
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX

_PARTIAL = frozenset("Acos Acosh Asin Atanh Div Log Mod Pow Reciprocal Sqrt".split())
_GROWING = frozenset("Cosh Exp Sinh".split())
_FLAG_TABLE = 256


def is_positive(g: Builder, x: Value) -> Value:
    """1 where `x` is above 0, however little, and else 0. Two factors take the least number to 1."""
    factor = 2.0**12 if target_of(g).precision == "float16" else 2.0**75
    if g.has("Sign") and (flags := first_that_fits(lambda y: g.op("Relu", g.op("Sign", y)), [x])) is not None:
        return flags
    return g.clip(g.clip(g.clip(x, 0, 1) * factor, 0, 1) * factor, 0, 1)


def _is_countable(g: Builder, *values: Value) -> bool:
    return all(x.dtype == torch.float32 or (not x.is_floating and bound_of(g, x) <= counts_to(g)) for x in values)


def _exceeds(g: Builder, a: Value, b: Value) -> Value:
    """An infinite constant is replaced by the largest finite number, since the difference of two is NaN."""
    largest = torch.finfo(torch.float32).max
    if is_all(b, -math.inf):
        return 1 - is_positive(g, -largest - g.expand(a, torch.broadcast_shapes(sizes(a), sizes(b))))
    if is_all(a, math.inf):
        return _exceeds(g, -b, -a)
    if is_all(b, math.inf) or is_all(a, -math.inf):
        return g.full(torch.broadcast_shapes(sizes(a), sizes(b)), 0, torch.float32)
    if g.may_be_infinite(a) and g.may_be_infinite(b):
        refuse("Both sides may be infinite.")
    return is_positive(g, a if b.const is not None and not b.rank and not b.const.item() else a - b)


@fitting("Greater Less GreaterOrEqual LessOrEqual Equal")
def _compare(g: Builder, a: Value, b: Value, *, node: NodeSpec) -> Value | None:
    op_type = node.op_type
    # Rounding a larger integer does not change its side of a small one.
    has_small_side = not a.is_floating and min(bound_of(g, a), bound_of(g, b)) < counts_to(g)
    if not (has_small_side or _is_countable(g, a, b)) or g.may_be_nan(a) or g.may_be_nan(b):
        return None
    a, b = (as_numbers(g, x) for x in ((b, a) if op_type in ("Less", "GreaterOrEqual") else (a, b)))
    if op_type == "Equal" and not (g.may_be_infinite(a) or g.may_be_infinite(b)):
        flags = is_positive(g, g.op("Abs", a - b))
    else:
        flags = _exceeds(g, a, b) + _exceeds(g, b, a) if op_type == "Equal" else _exceeds(g, a, b)
    return from_numbers(g, 1 - flags if "Equal" in op_type else flags, torch.bool)


@fitting("Not And Or Xor")
def _logic(g: Builder, *values: Value, node: NodeSpec) -> Value:
    a, b = as_numbers(g, values[0]), as_numbers(g, values[-1])
    ways = {"Not": lambda: 1 - a, "And": lambda: a * b, "Or": lambda: a + b - a * b, "Xor": lambda: (a - b) * (a - b)}
    return from_numbers(g, ways[node.op_type](), torch.bool)


@fitting("Cast")
def _cast(g: Builder, x: Value, to: int, **_: int) -> Value | None:
    dtype, bound = FROM_ONNX[to], bound_of(g, x) if is_whole(x) else math.inf
    is_input = [*reshaped_from(g, x)][-1].producer is None
    if (x.dtype, dtype) == (torch.int64, torch.bool) and is_input and "integers-as-indices" in g.options.faults:
        return from_numbers(g, _flags_by_table(g, x), dtype)
    if dtype == torch.bool and (x.dtype == torch.float32 or not x.is_floating) and not g.may_be_nan(x):
        return from_numbers(g, is_positive(g, g.op("Abs", as_numbers(g, x))), dtype)
    if not bound <= counts_to(g) or (dtype == torch.float32 and x not in g.fitting.twins):
        return None
    if dtype == torch.float32:
        return as_numbers(g, x)
    return from_numbers(g, as_numbers(g, x), dtype, int(bound)) if dtype in (torch.int32, torch.int64) else None


def _flags_by_table(g: Builder, x: Value) -> Value:
    """Abs clears the sign bit there, and a greater index than the table has stops any other runtime with an error."""
    source = [*reshaped_from(g, x)][-1]
    [magnitudes] = write_anyway(g, node := NodeSpec("Abs", (source,), {}), g.bind(node), None)
    table = g.constant(torch.arange(_FLAG_TABLE).clamp(max=1).reshape(-1, 1), torch.float32)
    return view(g, g.op("Gather", table, magnitudes), sizes(x))


@fitting(f"{MOVING} Concat Add Sub Mul Neg Abs Max Min ReduceSum ReduceMax ReduceMin CumSum")
def _in_floats(g: Builder, *inputs: Value, node: NodeSpec, **attributes: Any) -> list[Value] | None:
    x, op_type = inputs[0], node.op_type
    count = len(inputs) if op_type in ("Concat", "Add", "Sub", "Mul", "Max", "Min") else 1
    if x.is_floating or not (bound := bound_after(g, node)) <= counts_to(g):
        return None
    if x.dtype not in (torch.bool, torch.int32, torch.int64) or not _is_countable(g, *inputs[:count]):
        return None
    results = g.node(op_type, [*(as_numbers(g, y) for y in inputs[:count]), *inputs[count:]], attributes, node.outputs)
    return [from_numbers(g, y, x.dtype, int(bound)) for y in results]


@fitting("Where")
def _where(g: Builder, condition: Value, a: Value, b: Value) -> Value | None:
    """By products where both sides are finite, and else as the greater of the two, each capped at an infinity.

    Neither hides a NaN on the side that is not chosen, as `where(x > 0, x.log(), 0)` needs.
    """
    if (
        not _is_countable(g, a, b)
        or g.may_be_nan(a)
        or g.may_be_nan(b)
        or any(_PARTIAL & risky_steps(x) for x in (a, b))
    ):
        return None
    chosen, first, second = (as_numbers(g, x) for x in (condition, a, b))
    if a.is_floating and any(g.may_be_infinite(x) or _GROWING & risky_steps(x) for x in (a, b)):
        signs = chosen - (1 - chosen)  # A tool chain would multiply `(chosen - 0.5) * inf` out.
        terms = [(x, signs * end) for x, end in ((a, math.inf), (b, -math.inf)) if not is_all(x, -math.inf)]
        parts = [g.op("Min", cap, x) for x, cap in terms]
        result = g.op("Max", *parts) if len(parts) == 2 else parts[0] if parts else a
    else:
        parts = [
            flags() * x for x, flags in ((first, lambda: chosen), (second, lambda: 1 - chosen)) if not is_all(x, 0)
        ]
        result = sum(parts[1:], parts[0]) if parts else first
    result = g.expand(result, torch.broadcast_shapes(sizes(condition), sizes(a), sizes(b)))
    return result if a.is_floating else from_numbers(g, result, a.dtype, int(max(bound_of(g, a), bound_of(g, b))))
