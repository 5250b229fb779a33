"""Rules for matrix products, convolutions, normalizations, pools and resizing."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.folding import folds
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.operands import hidden, inputs_of
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, compute_dtype


@rule("Gemm", rounds=True)
def _gemm(g: Builder, a: Value, b: Value, c: Any = None, alpha: float = 1, beta: float = 1, **flips: int) -> Value:
    a, b = (g.swap_axes(x, 0, 1) if flips.get(flip) else x for x, flip in ((a, "transA"), (b, "transB")))
    alpha, beta = (alpha, beta) if a.is_floating else (int(alpha), int(beta))
    product = g.scale(g.op("MatMul", a, b), alpha)
    return product if c is None else product + g.scale(c, beta)


@rule("MatMul")
def _matmul(g: Builder, a: Value, b: Value) -> Value | None:
    if b.rank != 2 or not a.is_floating:
        return None
    rows = g.reshape(a, [dims.product(a.shape[:-1]), a.shape[-1]])
    product = g.op("Gemm", rows, g.swap_axes(b, 0, 1), g.full([b.shape[1]], 0, a.dtype), transB_i=1)
    return g.reshape(product, [*a.shape[:-1], b.shape[1]])


@rule("MatMul", fault="float64-matmul-fusion")
def _unfused_matmul(g: Builder, a: Value, b: Value) -> Value | None:
    return hidden(g, g.plain("MatMul", hidden(g, a), hidden(g, b))) if a.dtype == torch.float64 else None


@rule("Conv ConvTranspose Gemm Add", When.ALWAYS, opsets=(10,))
def _bias_after_dequantize(g: Builder, *inputs: Value, node: NodeSpec, **attributes: Any) -> Value | None:
    """ONNX Runtime would quantize such a bias vector, with a Round node that this opset does not have."""
    op_type, product = node.op_type, inputs_of(inputs[0], "MatMul")
    if inputs[-1].rank != 1 or (op_type == "Add" and product is None):
        return None
    x = product[0] if op_type == "Add" else inputs[0]
    if inputs_of(x, "DequantizeLinear") is None or x.rank < 2:
        return None
    if op_type in ("Gemm", "Add"):
        return g.node(op_type, [*inputs[:-1], g.unsqueeze(inputs[-1], [0])], attributes, 1)[0]
    return g.node(op_type, inputs[:2], attributes, 1)[0] + g.along(inputs[2], 1, x.rank)


def _standardized(g: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centred = x - g.reduce("ReduceMean", x, axes, keepdim=True)
    return centred / g.op("Sqrt", g.reduce("ReduceMean", centred * centred, axes, keepdim=True) + epsilon)


@rule("LayerNormalization", rounds=True)
def _layer_norm(g: Builder, x: Value, gain: Value, bias: Any = None, axis: int = -1, epsilon: float = 1e-5) -> Value:
    scaled = _standardized(g, x, range(axis % x.rank, x.rank), epsilon) * gain
    return scaled if bias is None else scaled + bias


@rule("InstanceNormalization", rounds=True)
def _instance_norm(g: Builder, x: Value, gain: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    return _standardized(g, x, range(2, x.rank), epsilon) * g.along(gain, 1, x.rank) + g.along(bias, 1, x.rank)


@rule("BatchNormalization", rounds=True)
def _batch_norm(g: Builder, x: Value, *vectors: Value, epsilon: float = 1e-5) -> Value:
    gain, bias, mean, variance = vectors
    gain, layer = gain / g.op("Sqrt", variance + epsilon), x.producer
    if layer and layer.op_type == "Conv" and folds(g.options, [*layer.inputs[1:], *vectors]):
        image, weight, *own_bias = layer.inputs
        shift = bias + gain * (own_bias[0] - mean if own_bias and own_bias[0] is not None else -mean)
        return g.node("Conv", [image, weight * g.along(gain, 0, x.rank), shift], layer.attributes, 1)[0]
    return (x - g.along(mean, 1, x.rank)) * g.along(gain, 1, x.rank) + g.along(bias, 1, x.rank)


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool_by_reduction(g: Builder, x: Value, node: NodeSpec) -> Value:
    return g.reduce("ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean", x, range(2, x.rank), True)


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool_by_window(g: Builder, x: Value, node: NodeSpec) -> Value:
    return g.op(node.op_type.removeprefix("Global"), x, kernel_shape_i=g.require_constant(x.shape[2:]))


@rule("AveragePool", fault="ignored-attributes")
def _average_pool(g: Builder, x: Value, count_include_pad: int = 0, **attributes: Any) -> Value | None:
    if not count_include_pad or not any(pads := attributes.pop("pads", ())):
        return None
    return g.plain("AveragePool", g.pad(x, [0, 0, *pads[: x.rank - 2]], [0, 0, *pads[x.rank - 2 :]]), **attributes)


@rule("MaxPool Resize", fault="ignored-attributes")
def _unread_attribute(g: Builder, *inputs: Any, node: NodeSpec, **attributes: Any) -> None:
    if "dilations" in attributes or attributes.get("mode") == "cubic":
        refuse(f"The target has no {'dilated' if node.op_type == 'MaxPool' else 'cubic'} {node.op_type}.")


@rule("Upsample", When.ALWAYS, opsets=(7, 8))
def _upsample_with_attributes(
    g: Builder, x: Value, factors: Value | None = None, mode: str = "nearest", **_: Any
) -> Value | None:
    return None if factors is None else g.op("Upsample", x, scales_f=g.require_constant(factors), mode_s=mode)


@rule("Gemm", When.OTHER_VERSION)
def _gemm_of_any_version(
    g: Builder, a: Value, b: Value, c: Any = None, broadcast: int = 0, **options: Any
) -> Value | None:
    """Opset 29 allows `a` any rank."""
    if a.has_rank and a.rank != 2:
        a = g.swap_axes(a, -1, -2) if options.pop("transA") and a.rank > 1 else a
        return _gemm(g, a, b, c if options["beta"] else None, **options)
    if c is None and g.opset < 11:
        c = g.constant([0], a.dtype)
    return g.node("Gemm", [a, b, c], options, 1)[0]


@rule("LayerNormalization", When.OTHER_VERSION)
def _layer_norm_of_any_version(
    g: Builder,
    x: Value,
    gain: Value,
    bias: Any = None,
    *,
    node: NodeSpec,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    """ONNX Runtime has had it since opset 1. The further outputs are the mean and the inverse deviation."""
    if g.has("LayerNormalization") and (node.outputs > 1 or stash_type != 1):
        return g.node("LayerNormalization", [x, gain, bias], node.attributes, node.outputs)
    result = g.op("LayerNormalization", x, gain, bias, axis_i=axis, epsilon_f=epsilon)
    if node.outputs == 1:
        return result
    wide, axes = g.cast(x, FROM_ONNX[stash_type]), range(axis % x.rank, x.rank)
    centred = wide - (mean := g.reduce("ReduceMean", wide, axes, keepdim=True))
    return (
        result,
        mean,
        g.op("Reciprocal", g.op("Sqrt", g.reduce("ReduceMean", centred * centred, axes, True) + epsilon)),
    )


@rule("BatchNormalization", When.OTHER_VERSION)
def _batch_norm_of_any_version(
    g: Builder, x: Value, *vectors: Value, node: NodeSpec, epsilon: float, momentum: float, **flags: int
) -> Any:
    gain, bias, mean, variance = (g.cast(vector, x.dtype) for vector in vectors)
    if not flags.get("spatial", 1) and gain.rank > 1:
        return (x - mean) / g.op("Sqrt", variance + epsilon) * gain + bias
    if not flags.get("training_mode") and node.outputs == 1:
        return g.op("BatchNormalization", x, gain, bias, mean, variance, epsilon_f=epsilon)
    if not flags.get("training_mode") or g.opset >= 14:
        return None
    wide, axes = g.cast(x, compute_dtype(x.dtype)), [0, *range(2, x.rank)]
    centred = wide - g.along(own_mean := g.reduce("ReduceMean", wide, axes), 1, x.rank)
    own = own_mean, g.reduce("ReduceMean", centred * centred, axes)
    result = g.op("BatchNormalization", x, gain, bias, *(g.cast(vector, x.dtype) for vector in own), epsilon_f=epsilon)
    return result, *(old * momentum + g.cast(new, old.dtype) * (1 - momentum) for old, new in zip(vectors[2:], own))


@rule("GroupNormalization", When.OTHER_VERSION)
@rule("GroupNormalization", rounds=True)
def _group_norm(
    g: Builder,
    x: Value,
    gain: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: NodeSpec,
) -> Value | None:
    """Before opset 21, the gain and the bias have an element for each group, and from then on for each channel."""
    is_by_group = (node.opset or 21) < 21
    if not is_by_group and g.has("GroupNormalization") and not g.replacing:
        return None
    groups = g.reshape(x, [x.shape[0], num_groups, dims.product(x.shape[1:]) // num_groups])
    own = (gain, bias) if is_by_group else (g.full([num_groups], fill, x.dtype) for fill in (1, 0))
    result = g.reshape(g.op("InstanceNormalization", groups, *own, epsilon_f=epsilon), x.shape)
    return result if is_by_group else result * g.along(gain, 1, x.rank) + g.along(bias, 1, x.rank)


@rule("Dropout", When.OTHER_VERSION)
def _dropout_of_any_version(
    g: Builder, x: Value, ratio: Any = None, is_training: Any = None, *, node: NodeSpec, **_: Any
) -> Any:
    """Outside training it does nothing. Before opset 12, runtimes never train."""
    if is_training is not None and (is_training.const is None or is_training.const.any()):
        return None
    return x if node.outputs == 1 else (x, g.full(x.shape, 1, torch.bool if (node.opset or 10) >= 10 else x.dtype))


@rule("GRU LSTM RNN", When.OTHER_VERSION)
def _recurrent_of_any_version(g: Builder, *inputs: Any, node: NodeSpec, **given: Any) -> Sequence[Value]:
    """With `layout=1`, the batch comes first in the input, the states and the results."""
    given = {name: value for name, value in given.items() if name not in ("layout", "output_sequence") and value != 0}
    given.setdefault("hidden_size", int(inputs[2].shape[2]))
    if not node.attributes.get("layout"):
        return g.node(node.op_type, inputs, given, node.outputs)
    swapped = [g.swap_axes(x, 0, 1) if x is not None and place in (0, 5, 6) else x for place, x in enumerate(inputs)]
    sequence, *states = g.node(node.op_type, swapped, given, node.outputs)
    return [g.transpose(sequence, [2, 0, 1, 3]), *(g.swap_axes(state, 0, 1) for state in states)]
