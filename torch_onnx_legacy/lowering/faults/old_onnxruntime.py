"""Detours round the faults of ONNX Runtime 1.2 to 1.10."""

from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.lowering.faults.table import detour
from torch_onnx_legacy.lowering.substitutes import substitute
from torch_onnx_legacy.lowering.substitutes.table import ints
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext


def _made_by(x: Any, op_type: str) -> Any:
    """The inputs of the node that makes `x`, if it is of this type."""
    return x.producer.inputs if x is not None and x.producer and x.producer.op_type == op_type else None


def _hidden(g: "GraphContext", x: Value) -> Value:
    """`x` behind nodes that the optimizer does not see through. They copy nothing."""
    return g.squeeze(g.unsqueeze(x, [0]), [0])


@detour("cast-pairs", "Cast")
def _cast(g: "GraphContext", op_type: str, x: Value, to: int) -> Value | None:
    if (source := _made_by(x, "Cast")) is None or source[0].dtype != FROM_ONNX[to]:
        return None
    return g.plain(op_type, _hidden(g, x), to=to)


@detour("floor-through-int32", "Floor")
def _floor(g: "GraphContext", op_type: str, x: Value) -> Value | None:
    return None if x.dtype == torch.float64 else -g.op("Ceil", -x)


@detour("sqrt-of-infinity", "Sqrt")
def _sqrt(g: "GraphContext", op_type: str, x: Value) -> Value | None:
    is_variance = (terms := _made_by(x, "Add")) and _made_by(terms[0], "ReduceMean")  # Left for the runtime to fuse.
    if x.dtype == torch.float64 or is_variance or x.origin <= Origin.PARAMETER:
        return None
    return g.op("Where", x > torch.finfo(x.dtype).max, x, g.plain(op_type, x))


@detour("erf-of-nan", "Erf")
def _erf(g: "GraphContext", op_type: str, x: Value) -> Value:
    return g.op("Where", g.op("IsNaN", x), x, g.plain(op_type, x))


@detour("extreme-of-nan", "Max Min")
def _extreme(g: "GraphContext", op_type: str, *values: Value) -> Value | None:
    unknown = [x for x in values if x.const is None or x.const.isnan().any()]
    if not values[0].is_floating:
        return None
    result = g.plain(op_type, *unknown, *(x for x in values if x not in unknown))
    if len(unknown) == 1 and all(x.numel == 1 for x in values if x not in unknown):
        return result  # The first operand's NaN is kept.
    for x in unknown:
        result = g.op("Where", g.op("IsNaN", x), x, result)
    return result


@detour("layer-norm-fusion", "Pow")
def _square(g: "GraphContext", op_type: str, x: Value, y: Value) -> Value | None:
    return x * x if _mean_taken_from(x) is not None and y.const is not None and y.const.tolist() == 2 else None


@detour("layer-norm-fusion-axes", "Pow")
def _square_unless_last_axis(g: "GraphContext", op_type: str, x: Value, y: Value) -> Value | None:
    mean = _mean_taken_from(x)
    return None if mean is None or mean.attributes.get("axes") == (x.rank - 1,) else _square(g, op_type, x, y)


def _mean_taken_from(x: Value) -> Any:
    terms = _made_by(x, "Sub")
    return terms[1].producer if terms and _made_by(terms[1], "ReduceMean") else None


@detour("bias-gelu-fusion", "Add")
def _bias_last(g: "GraphContext", op_type: str, a: Value, b: Value) -> Value | None:
    return b + a if a.is_floating and a.has_rank and b.has_rank and a.rank == 1 < b.rank else None


@detour("float64-matmul-fusion", "MatMul")
def _matmul(g: "GraphContext", op_type: str, a: Value, b: Value) -> Value | None:
    return _hidden(g, g.plain(op_type, _hidden(g, a), _hidden(g, b))) if a.dtype == torch.float64 else None


@detour("scatter-index-count", "ScatterElements Scatter")
def _scatter(g: "GraphContext", op_type: str, x: Value, indices: Value, updates: Value, axis: int = 0) -> Value | None:
    axis %= x.rank
    size, count = x.shape[axis], indices.shape[axis]
    if dims.at_least(size, count):
        return None
    room = g.full([count if other == axis else n for other, n in enumerate(x.shape)], 0, x.dtype)
    result = g.plain(op_type, g.concat([x, room], axis), g.wrap_index(indices, size), updates, axis=axis)
    return g.narrow(result, axis, 0, size)


def _may_be_emptied(size: dims.Size) -> bool:
    if isinstance(size, int):
        return size == 0
    return any(
        not symbol.axes if symbol.kind == "leaf" else any(map(_may_be_emptied, symbol.operands))
        for symbol in dims.symbols_of(size)
    )


@detour("empty-sum", "ReduceSum")
def _sum(g: "GraphContext", op_type: str, x: Value, *operands: Value, **attributes: Any) -> Value | None:
    """Only where the data decides the size, as after a mask. Padding every dynamic axis would cost too much."""
    axes = ints(g, operands[0] if operands else attributes.get("axes")) or range(x.rank)
    risky = [axis % x.rank for axis in axes if _may_be_emptied(x.shape[axis])]
    for axis in risky:
        x = g.concat([x, g.full([1 if other == axis else n for other, n in enumerate(x.shape)], 0, x.dtype)], axis)
    return g.plain(op_type, x, *operands, **attributes) if risky else None


@detour("narrow-integer-layers", "QLinearConv")
def _integer_convolution(g: "GraphContext", op_type: str, *inputs: Value, **attributes: Any) -> Value | None:
    results = substitute(g, op_type, inputs, attributes) if inputs[4].numel != 1 else None
    return results[0] if results else None


@detour("narrow-integer-layers", "MatMulInteger")
def _integer_product(
    g: "GraphContext", op_type: str, a: Value, b: Value, a_zero: Any = None, b_zero: Any = None
) -> Value | None:
    if b.dtype != torch.int8:
        return None
    b, b_zero = (g.cast(g.cast(0 if x is None else x, torch.int32) + 128, torch.uint8) for x in (b, b_zero))
    return g.op(op_type, a, b, a_zero, b_zero)
