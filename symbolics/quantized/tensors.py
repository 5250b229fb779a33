"""Operators on quantized tensors that have no packed weights: dequantize, compute in float, quantize."""

import dataclasses
from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.lowering.compound import INTEGER_DTYPES, Quantized
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, quantized_args, refuse, symbolic
from torch_onnx_legacy.tensors.quantization import Grid

from .static_layers import call_float, wants_integer_operators


def _integer_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in INTEGER_DTYPES:
        refuse(f"ONNX has no tensors of {dtype} at these opsets. Use torch.quint8 or torch.qint8.")
    return INTEGER_DTYPES[dtype]


@symbolic("aten::quantize_per_tensor.default", "aten::quantize_per_tensor.tensor_qparams")
def quantize_per_tensor(g: GraphContext, x: Value, scale: Any, zero_point: Any, dtype: torch.dtype) -> Quantized:
    return g.quantize(x, scale, zero_point, dtype=_integer_dtype(dtype))


@symbolic("aten::quantize_per_channel")
def quantize_per_channel(
    g: GraphContext, x: Value, scale: Value, zero_point: Value, axis: int, dtype: torch.dtype
) -> Quantized:
    if not zero_point.is_floating:
        return g.quantize(x, scale, zero_point, axis, _integer_dtype(dtype))
    # Embeddings have zero points between the integers, which QuantizeLinear cannot take.
    axis, (scale, zero_point) = axis % x.rank, (g.cast(g.settled(v), torch.float32) for v in (scale, zero_point))
    steps = x * g.along(1 / scale, axis, x.rank) + g.along(zero_point, axis, x.rank)
    return Quantized(g.quantize(steps, 1.0, 0, dtype=_integer_dtype(dtype)).integers, scale, zero_point, axis)


@symbolic("aten::_make_per_tensor_quantized_tensor", "aten::_make_per_channel_quantized_tensor")
def from_integers(g: GraphContext, integers: Value, scale: Any, zero_point: Any, axis: int | None = None) -> Quantized:
    return g.quantized(integers, scale, zero_point, axis)


@symbolic("aten::dequantize", "quantized_tensor::dequantize")
def dequantize(g: GraphContext, x: Any) -> Any:
    if isinstance(x, list):
        return [dequantize(g, item) for item in x]
    return g.cast(g.dequantize(x), torch.float32)


symbolic("quantized_tensor::int_repr")(lambda g, x: x.integers)
symbolic("quantized_tensor::size")(lambda g, x, dim: x.shape[dim])
symbolic("quantized_tensor::numel")(lambda g, x: x.numel)
symbolic("quantized_tensor::assign")(lambda g, target, result, may_resize: result)


symbolic("quantized_tensor::q_scale")(lambda g, x: g.as_scalar(x.scale))
symbolic("quantized_tensor::q_zero_point")(lambda g, x: g.as_scalar(x.zero_point))


@symbolic(*(f"quantized_tensor::{name}" for name in "alias clone contiguous detach dropout feature_dropout".split()))
def identity(g: GraphContext, x: Quantized, p: float = 0, train: bool = False) -> Quantized:
    if train and p:
        refuse("Dropout of a quantized tensor is exported in evaluation mode only.")
    return x


symbolic("quantized::dropout")(lambda g, x, scale, zero_point, p=0.5, training=False: identity(g, x, p, training))


def _same_grid(name: str, g: GraphContext, x: Any, *args: Any) -> Any:
    return quantized_args(*[True] * (1 + len(args)))(partial(call_float, name))(g, x, *args)


def _move(name: str, g: GraphContext, x: Quantized, *args: Any) -> Any:
    if not wants_integer_operators(g) or x.axis is not None:
        return _same_grid(name, g, x, *args)
    result = g.call(f"aten::{name}", x.integers, *(arg.integers if isinstance(arg, Quantized) else arg for arg in args))
    if isinstance(result, Value):
        return dataclasses.replace(x, integers=result)
    return [dataclasses.replace(x, integers=piece) for piece in result]


_MOVES = (
    "view.default reshape _unsafe_view view_as reshape_as flatten ravel unflatten squeeze unsqueeze permute transpose "
    "t numpy_T mT movedim expand expand_as repeat tile slice select narrow split split_with_sizes chunk unbind flip "
    "roll index index_select gather unfold pixel_shuffle pixel_unshuffle channel_shuffle "
    "diagonal tensor_split hsplit vsplit dsplit broadcast_to take_along_dim max_pool1d max_pool2d max_pool3d"
)
_SAME_GRID = (
    "relu relu6 hardtanh clamp clamp_min clamp_max leaky_relu threshold gelu pad constant_pad_nd masked_fill cat stack "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d "
    "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d _upsample_nearest_exact3d "
    "upsample_bilinear2d max.default min.default max.dim min.dim topk sort.default sort.stable hstack vstack dstack "
    "fill index_put _upsample_nearest_exact1d eq ne lt le gt ge"
)
for _names, _form in ((_MOVES, _move), (_SAME_GRID, _same_grid)):
    for _name in _names.split():
        symbolic(f"quantized_tensor::{_name}")(partial(_form, _name))
for _name in ("clamp", "threshold"):
    symbolic(f"quantized::{_name}")(partial(_same_grid, _name))
for _count in (1, 2, 3):
    _names = f"quantized::max_pool{_count}d quantized_tensor::quantized_max_pool{_count}d"
    symbolic(*_names.split())(partial(_move, f"max_pool{_count}d"))
symbolic("quantized::relu6")(lambda g, x, inplace=False: _same_grid("relu6", g, x))
symbolic("quantized_tensor::mean")(lambda g, x, *args, dtype=None: _same_grid("mean", g, x, *args))


@symbolic("quantized_tensor::std.dim", "quantized_tensor::std.correction")
def std(g: GraphContext, x: Quantized, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Quantized:
    return _same_grid("std.correction", g, x, dim, correction, keepdim)


def _write_integers(name: str, g: GraphContext, x: Quantized, *args: Any) -> Quantized:
    # A write through a view changes the base's integers and never its grid.
    plain = (arg.integers if isinstance(arg, Quantized) else arg for arg in args)
    return dataclasses.replace(x, integers=g.call(name, x.integers, *plain))


for _name in "aten::slice_scatter aten::select_scatter aten::diagonal_scatter alias::narrow_scatter alias::put".split():
    symbolic(f"quantized_tensor::{_name.partition('::')[2]}")(partial(_write_integers, _name))
symbolic("quantized_tensor::positions")(lambda g, x: g.call("alias::positions", x.integers))


@symbolic("quantized_tensor::copy")
def copy(g: GraphContext, x: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(x, Quantized):
        return g.call("aten::copy", x, g.dequantize(source))
    if not isinstance(source, Quantized):
        source = g.quantize(source, x.scale, x.zero_point, x.axis, x.integers.dtype)
    return dataclasses.replace(source, integers=g.call("aten::copy", x.integers, source.integers))


@symbolic("quantized_tensor::to")
def to(g: GraphContext, x: Any, *options: Any, dtype: torch.dtype | None = None, **_: Any) -> Quantized:
    dtypes = {getattr(option, "dtype", option) for option in (*options, dtype) if not isinstance(option, list)}
    if any(isinstance(other, torch.dtype) and other != x.dtype for other in dtypes):
        refuse("It changes the dtype of a quantized tensor. Call .dequantize() first.")
    return x


def _onto(g: GraphContext, y: Value, scale: Any, zero_point: Any, like: Quantized, relu: bool = False) -> Quantized:
    return g.quantize(g.op("Relu", y) if relu else y, scale, zero_point, dtype=like.integers.dtype)


def _bounded(name: str, low: float, g: GraphContext, x: Quantized) -> Quantized:
    # Onto the grid that spans the function's range, from `low` to 1.
    zero_point = (128 if low else 0) + (0 if x.integers.dtype == torch.uint8 else -128)
    return _onto(g, g.call(f"aten::{name}", g.dequantize(x)), (1 - low) / 256, zero_point, x)


for _name, _low in {"sigmoid": 0, "hardsigmoid": 0, "tanh": -1}.items():
    symbolic(f"quantized_tensor::{_name}")(partial(_bounded, _name, _low))


def _given_grid(name: str, place: int | None, relu: bool, g: GraphContext, x: Quantized, *args: Any) -> Quantized:
    # The result's scale and zero point stand at `place` among `args`, or last.
    place = len(args) - 2 if place is None else place
    others = [g.dequantize(arg) for arg in (*args[:place], *args[place + 2 :])]
    return _onto(
        g, _ADAPTED.get(name, partial(call_float, name))(g, g.dequantize(x), *others), *args[place : place + 2], x, relu
    )  # type: ignore[call-arg, misc]


def _batch_norm(g: GraphContext, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, eps: float) -> Value:
    return g.call("aten::batch_norm", x, weight, bias, mean, variance, False, 0.0, eps)


_ADAPTED: dict[str, Any] = {
    "batch_norm": _batch_norm,
    "instance_norm": lambda g, x, weight, bias, eps: call_float(
        "instance_norm", g, x, weight, bias, None, None, True, 0, eps
    ),
    "leaky_relu": lambda g, x, slope, inplace: call_float("leaky_relu", g, x, slope),
}
for _name in ("hardswish", "sigmoid", "softmax", "leaky_relu", "layer_norm", "group_norm", "instance_norm"):
    symbolic(f"quantized::{_name}")(partial(_given_grid, _name, None, False))
for _name in ("elu", "celu"):
    symbolic(f"quantized::{_name}")(partial(_given_grid, _name, 0, False))
symbolic("quantized_tensor::quantized_batch_norm")(partial(_given_grid, "batch_norm", None, False))


@symbolic("quantized::prelu")
def prelu(g: GraphContext, x: Quantized, weight: Quantized, scale: float, zero_point: int) -> Quantized:
    # PyTorch's kernel also puts the positive side's slope of 1 on the weight's grid, which may end far below 1.
    step, zero = g.require_constant([weight.scale, weight.zero_point])
    slope = torch.quantize_per_tensor(torch.ones(1), step, zero, weight.dtype).dequantize().item()
    y = g.dequantize(x)
    y = g.op("Where", y > 0, y * slope, g.call("aten::prelu", y, g.dequantize(weight)))
    return _onto(g, y, scale, zero_point, x)


def _cat(
    relu: bool, g: GraphContext, xs: list[Quantized], dim: int, scale: float | None, zero_point: int | None
) -> Quantized:
    joined = g.call("aten::cat", [g.dequantize(x) for x in xs], dim)
    grid = xs[0].scale if scale is None else scale, xs[0].zero_point if zero_point is None else zero_point
    return _onto(g, joined, *grid, xs[0], relu)


def _with_number(name: str, relu: bool, g: GraphContext, a: Any, b: Any) -> Quantized:
    x, number = (a, b) if isinstance(a, Quantized) else (b, a)
    scale, zero_point, number = g.require_constant([x.scale, x.zero_point, g.settled(number)])
    # PyTorch moves or stretches the grid and mostly keeps the integers. It tells the new grid on any one element.
    probe = Grid.per_tensor(scale, zero_point).apply(torch.zeros(1, dtype=x.integers.dtype))
    grid = Grid.of(getattr(torch.ops.quantized, f"{name}_scalar{'_relu' * relu}")(probe, number))
    y = g.dequantize(x) * number if name == "mul" else g.dequantize(x) + round(number / scale) * scale
    return _onto(g, y, grid.scale, grid.zero_point, x, relu)


for _suffix in ("", "_relu"):
    symbolic(f"quantized::cat{_suffix}")(partial(_cat, bool(_suffix)))
    for _rank in ("", "1d", "2d", "3d"):
        symbolic(f"quantized::batch_norm{_rank}{_suffix}")(partial(_given_grid, "batch_norm", None, bool(_suffix)))
    for _name in ("add", "mul"):
        _plain = f"quantized::{_name}{_suffix}"
        symbolic(f"{_plain}.default")(partial(_given_grid, _name, None, bool(_suffix)))
        symbolic(f"{_plain}.Scalar", f"{_plain}.Scalar2", f"quantized::{_name}_scalar{_suffix}")(
            partial(_with_number, _name, bool(_suffix))
        )
