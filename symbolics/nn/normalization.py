"""Normalization layers. Half precision is widened inside them, as PyTorch does: a variance overflows float16."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, product
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype


def _moments(g: GraphContext, x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value]:
    """The mean and the standard deviation, in the order of operations that ONNX Runtime fuses back into one node."""
    x = g.cast(x, compute_dtype(x.dtype))
    mean = g.reduce("ReduceMean", x, axes, keepdim=True)
    return mean, g.op("Sqrt", g.reduce("ReduceMean", g.op("Pow", x - mean, 2), axes, keepdim=True) + eps)


def _standardize(g: GraphContext, x: Value, axes: Sequence[int], eps: float) -> Value:
    mean, deviation = _moments(g, x, axes, eps)
    return (g.cast(x, mean.dtype) - mean) / deviation


def _statistics(g: GraphContext, x: Value, axes: Sequence[int], eps: float, *parameters: Value | None) -> list[Value]:
    """The mean and the inverse deviation that the `native_*` forms also return, in the parameters' dtype."""
    mean, deviation = _moments(g, x, axes, eps)
    dtype = next(tensor.dtype for tensor in (*parameters, x) if tensor is not None)
    return [g.cast(mean, dtype), g.cast(g.op("Reciprocal", deviation), dtype)]


def _affine(g: GraphContext, x: Value, weight: Value | None, bias: Value | None, dtype: torch.dtype) -> Value:
    shape = x.shape
    x = x if weight is None else x * g.cast(weight, x.dtype)
    x = x if bias is None else x + g.cast(bias, x.dtype)
    return g.cast(g.assume_shape(x, shape), dtype)


def _per_channel(g: GraphContext, vector: Value | None, rank: int) -> Any:
    return None if vector is None else g.unsqueeze(vector, range(1, rank - 1))


def _or_default(g: GraphContext, vector: Value | None, default: int, like: Value) -> Value:
    return g.full([like.shape[1]], default, like.dtype) if vector is None else g.cast(vector, like.dtype)


@symbolic("aten::layer_norm")
@parse_args("v", "none", "v", "v", "f")
def layer_norm(g: GraphContext, x: Value, shape: list[Size], weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    # The operator's statistics and epsilon are float32, and ONNX Runtime's takes no empty axis.
    is_mixed = any(v is not None and v.dtype != x.dtype for v in (weight, bias))
    may_be_empty = weight is None and bias is None and not dims.at_least(dims.product(shape), 1)
    if g.opset < 17 or x.dtype == torch.float64 or is_mixed or may_be_empty:
        return _affine(g, _standardize(g, x, range(-len(shape), 0), eps), weight, bias, x.dtype)
    weight = g.full(shape, 1, x.dtype) if weight is None else weight
    return g.op("LayerNormalization", x, weight, bias, axis_i=-len(shape), epsilon_f=eps)


@symbolic("aten::native_layer_norm")
@parse_args("v", "none", "v", "v", "f")
def native_layer_norm(g: GraphContext, x: Value, shape: list[Size], weight: Any, bias: Any, eps: float) -> list[Value]:
    result = g.call("aten::layer_norm", x, shape, weight, bias, eps)
    return [result, *_statistics(g, x, range(-len(shape), 0), eps, weight, bias)]


@symbolic("aten::rms_norm")
@parse_args("v", "none", "v", "f")
def rms_norm(
    g: GraphContext, x: Value, shape: list[Size], weight: Value | None = None, eps: float | None = None
) -> Value:
    wide = g.cast(x, compute_dtype(x.dtype))
    mean_square = g.reduce("ReduceMean", g.op("Pow", wide, 2), range(-len(shape), 0), keepdim=True)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    return _affine(g, wide / g.op("Sqrt", mean_square + eps), weight, None, x.dtype)


def _training_node(
    g: GraphContext, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, momentum: Any, eps: float
) -> Value:
    # ONNX Runtime updates the running statistics in place, also where it has merged them with an equal weight or bias.
    # So it gets copies, made in a way that it cannot fold.
    either = g.reduce("ReduceSum", x) < 0
    copies = [g.op("Where", either, vector, vector) for vector in (mean, variance)]
    inputs = x, _or_default(g, weight, 1, x), _or_default(g, bias, 0, x), *copies
    # ONNX's momentum is the share of the old statistics, and PyTorch's that of the batch's.
    settings = {"epsilon_f": eps, "momentum_f": 1 - g.require_constant(momentum), "training_mode_i": 1}
    return g.assume_shape(g.op("BatchNormalization", *inputs, outputs=3, **settings)[0], x.shape)


@symbolic("aten::batch_norm")
@parse_args("v", "v", "v", "v", "v", "b", "none", "f")
def batch_norm(
    g: GraphContext,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: Any,
    eps: float,
    *_: Any,
) -> Value:
    """In training mode it uses the batch's statistics, and the file does not update the running ones."""
    is_float32 = all(v is None or v.dtype == torch.float32 for v in (x, weight, bias, mean, variance))
    if training and g.opset >= 14 and g.has("BatchNormalization") and mean is not None and is_float32:
        return _training_node(g, x, weight, bias, mean, variance, momentum, eps)
    if training:
        normal = _standardize(g, x, [0, *range(2, x.rank)], eps)
        return _affine(g, normal, _per_channel(g, weight, x.rank), _per_channel(g, bias, x.rank), x.dtype)
    wide = g.cast(x, torch.promote_types(x.dtype, variance.dtype))
    weight, bias = _or_default(g, weight, 1, wide), _or_default(g, bias, 0, wide)
    statistics = (g.cast(vector, wide.dtype) for vector in (mean, variance))
    return g.cast(g.op("BatchNormalization", wide, weight, bias, *statistics, epsilon_f=eps), x.dtype)


@symbolic("aten::native_batch_norm")
def native_batch_norm(g: GraphContext, x: Value, weight: Any, bias: Any, *rest: Any) -> list[Value]:
    mean, _, training, _, eps = rest
    result = g.call("aten::batch_norm", x, weight, bias, *rest)
    if not training:
        return [result, *[g.full([0], 0, mean.dtype)] * 2]
    axes = [0, *range(2, x.rank)]
    return [result, *(g.squeeze(value, axes) for value in _statistics(g, x, axes, eps, weight, bias, mean))]


symbolic("aten::_native_batch_norm_legit.no_stats")(
    lambda g, x, weight, bias, *rest: native_batch_norm(g, x, weight, bias, None, None, *rest)
)


@symbolic("aten::_native_batch_norm_legit_no_training")
def batch_norm_no_training(g: GraphContext, *args: Any) -> list[Value]:
    return native_batch_norm(g, *args[:5], False, *args[5:])


@symbolic("aten::_batch_norm_no_update")
def batch_norm_no_update(g: GraphContext, *args: Any) -> list[Value]:
    return [*batch_norm_no_training(g, *args), g.full([0], 0, torch.uint8)]


@symbolic("aten::_batch_norm_with_update")
def batch_norm_with_update(g: GraphContext, *args: Any) -> list[Value]:
    """The file does not update the running statistics."""
    return [*g.call("aten::native_batch_norm", *args[:5], True, *args[5:]), g.full([0], 0, torch.uint8)]


@symbolic("aten::instance_norm")
@parse_args("v", "v", "v", "v", "v", "b", "none", "f")
def instance_norm(g: GraphContext, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    mean, variance, own_statistics, momentum, eps = rest[:5]
    if not own_statistics:
        return g.call("aten::batch_norm", x, weight, bias, mean, variance, False, momentum, eps)
    if x.dtype == torch.float32 and x.rank > 2:
        return g.op("InstanceNormalization", x, _or_default(g, weight, 1, x), _or_default(g, bias, 0, x), epsilon_f=eps)
    normal = _standardize(g, x, range(2, x.rank), eps)
    return _affine(g, normal, _per_channel(g, weight, x.rank), _per_channel(g, bias, x.rank), x.dtype)


@symbolic("aten::group_norm")
@parse_args("v", "i", "v", "v", "f")
def group_norm(g: GraphContext, x: Value, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    grouped = g.cast(_grouped(g, x, groups), compute_dtype(x.dtype))
    normal = g.reshape(g.call("aten::instance_norm", grouped, None, None, None, None, True, 0, eps), x.shape)
    return _affine(g, normal, _per_channel(g, weight, x.rank), _per_channel(g, bias, x.rank), x.dtype)


def _grouped(g: GraphContext, x: Value, groups: int) -> Value:
    shape = [x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])]
    if dims.is_static(shape) and 0 not in shape and tuple(shape) != x.shape:  # As ncnn's converter knows it.
        return g.op("Reshape", x, [0, groups, -1])
    return g.reshape(x, shape)


@symbolic("aten::native_group_norm")
def native_group_norm(g: GraphContext, x: Value, weight: Any, bias: Any, *rest: Any) -> list[Value]:
    groups, eps = g.require_constant(rest[3:])
    statistics = _statistics(g, _grouped(g, x, groups), [2], eps, weight, bias)
    return [g.call("aten::group_norm", x, groups, weight, bias, eps), *(g.squeeze(value, [2]) for value in statistics)]


@symbolic("aten::norm_except_dim")
@parse_args("v", "f", "i")
def norm_except_dim(g: GraphContext, v: Value, order: float = 2, dim: int = 0) -> Value:
    axes = [axis for axis in range(v.rank) if dim == -1 or axis != dim % v.rank]
    if order == 2:
        return g.reduce("ReduceL2", v, axes, keepdim=dim != -1)
    return g.op("Pow", g.reduce("ReduceSum", g.op("Pow", g.op("Abs", v), order), axes, keepdim=dim != -1), 1 / order)


@symbolic("aten::_weight_norm")
@parse_args("v", "v", "i")
def weight_norm(g: GraphContext, v: Value, gain: Value, dim: int = 0) -> Value:
    return v * (gain / norm_except_dim(g, v, 2, dim))


@symbolic("aten::_weight_norm_interface")
@parse_args("v", "v", "i")
def weight_norm_interface(g: GraphContext, v: Value, gain: Value, dim: int = 0) -> tuple[Value, Value]:
    norm = norm_except_dim(g, g.cast(v, compute_dtype(v.dtype)), 2, dim)
    return weight_norm(g, v, gain, dim), g.reshape(norm, gain.shape)
