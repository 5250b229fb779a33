"""Dropout, which does nothing outside training."""

import math

import torch

from torch_onnx_legacy.rewrites.algorithms.primitives import where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, check_training_mode, parse_args, refuse, symbolic

from ..creation.random import uniform

_SELU_FLOOR = -1.7580993408473766  # What SELU tends to, and alpha dropout drops to.


def _is_active(g: GraphContext, p: float, train: bool) -> bool:
    if not train or not p:
        return False
    if g.opset < 12:
        refuse("Dropout is active here, and this opset's Dropout does nothing. Pass training=self.training to it.")
    check_training_mode(train, "dropout")
    return True


def _dropped(g: GraphContext, x: Value, p: float) -> tuple[Value, Value]:
    if p == 1:
        return x * 0, g.full(x.shape, False, torch.bool)
    result, kept = g.op("Dropout", x, g.constant(p), g.constant(True), outputs=2)
    # ONNX Runtime's optimizer deletes a Dropout whose mask is unused, even in training mode.
    return result * g.cast(kept, x.dtype), kept


@symbolic("aten::dropout")
@parse_args("v", "f", "b")
def dropout(g: GraphContext, x: Value, p: float, train: bool) -> Value:
    """Training mode needs opset 12."""
    return _dropped(g, x, p)[0] if _is_active(g, p, train) else x


@symbolic("aten::native_dropout")
@parse_args("v", "f", "b")
def native_dropout(g: GraphContext, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    """Training mode needs opset 12."""
    return _dropped(g, x, p) if _is_active(g, p, train is not False) else (x, g.full(x.shape, True, torch.bool))


def _register_masked(name: str, per_channel: bool, keeps_moments: bool) -> None:
    @symbolic(name)
    @parse_args("v", "f", "b")
    def masked_dropout(g: GraphContext, x: Value, p: float, train: bool) -> Value:
        """Training mode needs opset 12."""
        if not _is_active(g, p, train):
            return x
        if p == 1:
            return x * 0
        dropped = uniform(g, [*x.shape[:2], *[1] * (x.rank - 2)] if per_channel else x.shape, torch.float32) < p
        if not keeps_moments:
            return x * (g.cast(~dropped, x.dtype) / (1 - p))
        return (where(dropped, _SELU_FLOOR, x) - _SELU_FLOOR * p) / math.sqrt((1 - p) * (1 + p * _SELU_FLOOR**2))


_register_masked("aten::feature_dropout", per_channel=True, keeps_moments=False)
_register_masked("aten::alpha_dropout", per_channel=False, keeps_moments=True)
_register_masked("aten::feature_alpha_dropout", per_channel=True, keeps_moments=True)
