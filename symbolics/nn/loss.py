"""Loss functions."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.values import Scalar
from torch_onnx_legacy.rewrites.algorithms.primitives import (
    absolute,
    equal,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    sqrt,
    where,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, parse_args, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype

_NONE, _MEAN, _SUM = range(3)  # PyTorch's numbers for `reduction`.


def _sum(g: GraphContext, x: Value, axis: int | None = None) -> Value:
    return g.call("aten::sum", x, None if axis is None else [axis])


def _reduced(g: GraphContext, losses: Value, reduction: int, divisor: Any = None) -> Value:
    if reduction == _NONE:
        return losses
    if reduction == _SUM:
        return _sum(g, losses)
    if divisor is None:
        return g.call("aten::mean", losses)
    total = _sum(g, g.cast(losses, compute_dtype(losses.dtype)))
    return g.cast(total / g.tensor(divisor, total.dtype), losses.dtype)


def _weighted(g: GraphContext, x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * g.cast(weight, x.dtype)


def _register_elementwise(name: str, losses: Callable[..., Value]) -> None:
    @symbolic(f"aten::{name}", promote=floating(0, 1, wide=True))
    def loss(g: GraphContext, x: Value, target: Value, reduction: int = _MEAN, *options: Scalar) -> Value:
        return _reduced(g, losses(g, x, target, *(g.tensor(option, x.dtype) for option in options)), reduction)


def _smooth_l1(g: GraphContext, x: Value, target: Value, beta: Value) -> Value:
    gap = absolute(x - target)
    return where(gap < beta, gap * gap * 0.5 / beta, gap - beta * 0.5)


def _huber(g: GraphContext, x: Value, target: Value, delta: Value) -> Value:
    gap = absolute(x - target)
    return where(gap < delta, gap * gap * 0.5, (gap - delta * 0.5) * delta)


_register_elementwise("mse_loss", lambda g, x, target: (x - target) * (x - target))
_register_elementwise("l1_loss", lambda g, x, target: absolute(x - target))
_register_elementwise("smooth_l1_loss", _smooth_l1)
_register_elementwise("huber_loss", _huber)
_register_elementwise("soft_margin_loss", lambda g, x, target: log1p(exp(-x * target)))


@symbolic("aten::binary_cross_entropy", promote=floating(0, 1, wide=True))
def binary_cross_entropy(g: GraphContext, x: Value, target: Value, weight: Any = None, reduction: int = _MEAN) -> Value:
    losses = (target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100)
    return _reduced(g, _weighted(g, losses, weight), reduction)


@symbolic("aten::binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    g: GraphContext, x: Value, target: Value, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Value:
    x, hits = (g.cast(tensor, compute_dtype(target.dtype)) for tensor in (x, target))
    emphasis = None if pos_weight is None else (g.cast(pos_weight, x.dtype) - 1) * hits + 1
    losses = (1 - hits) * x + _weighted(g, g.call("aten::softplus", -x, 1, math.inf), emphasis)
    return g.cast(_reduced(g, _weighted(g, losses, weight), reduction), target.dtype)


@symbolic("aten::kl_div", promote=floating(0, 1, wide=True))
def kl_div(g: GraphContext, x: Value, target: Value, reduction: int = _MEAN, log_target: bool = False) -> Value:
    losses = exp(target) * (target - x) if log_target else g.call("aten::xlogy", target, target) - target * x
    return _reduced(g, losses, reduction)


@symbolic("aten::poisson_nll_loss", promote=floating(0, 1, wide=True))
def poisson_nll_loss(
    g: GraphContext, x: Value, target: Value, is_log: bool, full: bool, eps: Scalar, reduction: int
) -> Value:
    losses = exp(x) - target * x if is_log else x - target * log(x + eps)
    if full:
        losses = losses + where(target > 1, target * log(target) - target + log(target * math.tau) * 0.5, 0)
    return _reduced(g, losses, reduction)


def _class_axis(x: Value) -> int:
    return min(x.rank - 1, 1)


def _of_class(g: GraphContext, scores: Value, labels: Value) -> Value:
    """Each sample's score for its label."""
    axis = _class_axis(scores)
    return g.squeeze(g.call("aten::gather", scores, axis, g.unsqueeze(labels, [axis])), [axis])


def _over_classes(g: GraphContext, scores: Value, weight: Value | None) -> Value:
    per_class = None if weight is None else g.unsqueeze(weight, range(1, scores.rank - 1))
    return _sum(g, _weighted(g, scores, per_class), _class_axis(scores))


def _likelihood(
    g: GraphContext, log_p: Value, target: Value, weight: Any, reduction: int, ignored: Any, smoothing: float = 0
) -> tuple[Value, Value]:
    """The loss, and the total weight of the samples that count."""
    target = g.cast(g.reshape(target, []) if log_p.rank == 1 else target, torch.int64)
    is_ignored = equal(target, ignored)
    labels = where(is_ignored, 0, target)
    weights = None if weight is None else g.op("Gather", weight, labels)
    scores = _weighted(g, _of_class(g, log_p, labels), weights)
    if smoothing:
        scores = (
            scores * (1 - smoothing) + _over_classes(g, log_p, weight) * smoothing / log_p.shape[_class_axis(log_p)]
        )
    total = _sum(g, _weighted(g, g.cast(~is_ignored, compute_dtype(log_p.dtype)), weights))
    return _reduced(g, where(is_ignored, 0, -scores), reduction, total), g.cast(total, log_p.dtype)


def _in_one_node(
    g: GraphContext, op_type: str, x: Value, target: Value, weight: Any, reduction: int, ignored: Any
) -> Value | None:
    """ONNX's own loss, where ONNX Runtime has it right: not on an empty batch, whose mean alone is not finite."""
    is_filled = dims.at_least(x.numel, 1) or (g.options.assume_finite and reduction == _MEAN)
    is_plain = x.dtype == torch.float32 and x.rank > 1 and target.dtype == torch.int64 and isinstance(ignored, int)
    if not (is_filled and is_plain and g.has(op_type)) or g.options.is_restricted:
        return None
    loss = g.op(op_type, x, target, weight, ignore_index_i=ignored, reduction_s=("none", "mean", "sum")[reduction])
    return g.assume_shape(loss, target.shape if reduction == _NONE else [])


@symbolic("aten::nll_loss", "aten::nll_loss2d", "aten::nll_loss_nd")
def nll_loss(g: GraphContext, *args: Any) -> Value:
    loss = _in_one_node(g, "NegativeLogLikelihoodLoss", *args)
    return _likelihood(g, *args)[0] if loss is None else loss


@symbolic("aten::nll_loss_forward", "aten::nll_loss2d_forward")
def nll_loss_forward(
    g: GraphContext, log_p: Value, target: Value, weight: Any, reduction: int, ignored: Any
) -> tuple[Value, Value]:
    loss, total = _likelihood(g, log_p, target, weight, reduction, ignored)
    return loss, g.constant(0, total.dtype) if reduction == _NONE and log_p.rank > 1 else total


@symbolic("aten::cross_entropy_loss")
@parse_args("v", "v", "v", "i", "none", "f")
def cross_entropy(
    g: GraphContext, x: Value, target: Value, weight: Any, reduction: int, ignored: Any, smoothing: float = 0
) -> Value:
    loss = None if smoothing else _in_one_node(g, "SoftmaxCrossEntropyLoss", x, target, weight, reduction, ignored)
    if loss is not None:
        return loss
    log_p = g.call("aten::log_softmax", x, _class_axis(x))
    if not target.is_floating:
        return _likelihood(g, log_p, target, weight, reduction, ignored, smoothing)[0]
    if smoothing:
        target = target * (1 - smoothing) + g.constant(smoothing, target.dtype) / x.shape[_class_axis(x)]
    return _reduced(g, -_over_classes(g, g.call("aten::mul", log_p, target), weight), reduction)


@symbolic("aten::margin_ranking_loss")
def margin_ranking_loss(g: GraphContext, a: Value, b: Value, order: Value, margin: Scalar, reduction: int) -> Value:
    violations = g.call("aten::mul", -order, g.call("aten::sub", a, b))
    return _reduced(g, maximum(g.call("aten::add", violations, margin), 0), reduction)


@symbolic("aten::hinge_embedding_loss", promote=floating(0, wide=True))
def hinge_embedding_loss(g: GraphContext, x: Value, target: Value, margin: Scalar, reduction: int) -> Value:
    apart = where(g.call("aten::ne", target, 1), maximum(g.tensor(margin, x.dtype) - x, 0), 0)
    return _reduced(g, apart + where(g.call("aten::ne", target, -1), x, 0), reduction)


@symbolic("aten::cosine_embedding_loss", promote=floating(0, 1, wide=True))
def cosine_embedding_loss(g: GraphContext, a: Value, b: Value, target: Value, margin: Scalar, reduction: int) -> Value:
    cosine = _sum(g, a * b, -1) / sqrt((_sum(g, a * a, -1) + 1e-12) * (_sum(g, b * b, -1) + 1e-12))
    apart = where(g.call("aten::eq", target, -1), maximum(cosine - margin, 0), 0)
    return _reduced(g, where(g.call("aten::eq", target, 1), 1 - cosine, apart), reduction)


@symbolic("aten::triplet_margin_loss")
def triplet_margin_loss(g: GraphContext, anchor: Value, positive: Value, negative: Value, *options: Any) -> Value:
    margin, order, eps, swap, reduction = options

    def distance(a: Value, b: Value) -> Value:
        return g.call("aten::pairwise_distance", a, b, order, eps)

    far = minimum(distance(anchor, negative), distance(positive, negative)) if swap else distance(anchor, negative)
    return _reduced(g, maximum(distance(anchor, positive) + margin - far, 0), reduction)


@symbolic("aten::multi_margin_loss", promote=floating(0, wide=True))
def multi_margin_loss(
    g: GraphContext, x: Value, target: Value, power: int, margin: Scalar, weight: Any, reduction: int
) -> Value:
    scores = x if x.rank == 2 else g.reshape(x, [1, x.numel])
    labels = g.reshape(target, scores.shape[:1])
    hinges = scores - g.unsqueeze(_of_class(g, scores, labels), [1]) + margin
    is_label = equal(g.unsqueeze(labels, [1]), g.arange(scores.shape[1]))
    losses = _sum(g, where(~is_label & (hinges > 0), hinges * hinges if power == 2 else hinges, 0), 1) / scores.shape[1]
    losses = _weighted(g, losses, None if weight is None else g.op("Gather", weight, labels))
    return _reduced(g, g.reshape(losses, target.shape), reduction)


@symbolic("aten::multilabel_margin_loss_forward")
def multilabel_margin_loss_forward(g: GraphContext, x: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    """With C classes, takes memory for C * C numbers for each sample."""
    scores, labels = (g.reshape(tensor, tensor.shape or [1]) for tensor in (x, target))
    classes = g.arange(scores.shape[-1])
    # The labels end at the first negative one.
    has_ended = g.unsqueeze(labels < 0, [-2]) & (classes <= g.unsqueeze(classes, [1]))
    labels = where(_sum(g, g.cast(has_ended, torch.float32), -1) > 0, -1, labels)
    counts = _sum(g, g.cast(equal(g.unsqueeze(labels, [-1]), classes), x.dtype), -2)
    margins = 1 - g.unsqueeze(scores, [-1]) + g.unsqueeze(scores, [-2])
    counted = (margins > 0) & g.unsqueeze(counts > 0, [-1]) & g.unsqueeze(counts < 1, [-2])
    losses = _sum(g, _sum(g, where(counted, margins, 0), -1) * counts, -1) / scores.shape[-1]
    return _reduced(g, losses, reduction), g.reshape(g.cast(counts > 0, x.dtype), target.shape)


symbolic("aten::multilabel_margin_loss")(lambda g, *args: multilabel_margin_loss_forward(g, *args)[0])


def _ctc_states(g: GraphContext, targets: Value, lengths: Value, blank: int) -> Value:
    """Each sample's labels with a blank before, between and after them."""
    if targets.rank == 2:
        longest, starts = targets.shape[1], g.arange(targets.shape[0]) * targets.shape[1]
    else:
        longest, starts = g.as_size(g.call("aten::amax", lengths, [0])), g.call("aten::cumsum", lengths, 0) - lengths
    dims.assume_at_least(longest, 0)
    states = g.arange(2 * longest + 1)
    is_label = (states / 2 * 2 < states) & (states / 2 < g.unsqueeze(lengths, [1]))
    labels = g.concat([g.cast(g.flatten(targets), torch.int64), g.constant([blank])], 0)
    return g.op("Gather", labels, where(is_label, g.unsqueeze(starts, [1]) + states / 2, targets.numel))


@symbolic("aten::ctc_loss")
def ctc_loss(g: GraphContext, log_p: Value, targets: Value, steps: Any, lengths: Any, *options: Any) -> Value:
    """Needs a static number of time steps, and takes about 50 nodes for each."""
    blank, reduction, zero_infinity = g.require_constant(options)
    scores = log_p if log_p.rank == 3 else g.unsqueeze(log_p, [1])
    steps, lengths = (g.reshape(g.cast(x, torch.int64), [scores.shape[1]]) for x in (steps, lengths))
    labels = _ctc_states(g, targets, lengths, blank)
    states = g.arange(labels.shape[1])

    def earlier(x: Value, count: int) -> Value:
        return g.op("Gather", x, where(states < count, 0, states - count), axis_i=1)

    may_skip = (states > 1) & ~equal(labels, earlier(labels, 2))
    paths = g.expand(where(states > 0, g.constant(-math.inf, log_p.dtype), 0), labels.shape)
    for step in range(scores.shape[0]):
        moved = where(states > 0, earlier(paths, 1), -math.inf), where(may_skip, earlier(paths, 2), -math.inf)
        arrived = g.call("aten::logaddexp", paths, g.call("aten::logaddexp", *moved))
        emitted = g.call("aten::gather", g.gather(scores, 0, step), 1, labels)
        paths = where(g.unsqueeze(steps, [1]) > step, arrived + emitted, paths)
    on_last_label = where(lengths > 0, _of_class(g, paths, maximum(lengths * 2 - 1, 0)), -math.inf)
    losses = -g.call("aten::logaddexp", _of_class(g, paths, lengths * 2), on_last_label)
    losses = where(equal(losses, math.inf), 0, losses) if zero_infinity else losses
    losses = losses / g.cast(maximum(lengths, 1), losses.dtype) if reduction == _MEAN else losses
    return _reduced(g, g.reshape(losses, log_p.shape[1:-1]), reduction)
