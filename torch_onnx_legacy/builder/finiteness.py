"""Which values may hold NaN or infinity. Without `assume_finite`, any floating value that is not a constant may.

With it, NaN comes from constants alone, and infinity from what the model itself writes, as in
`scores.masked_fill(hidden, -inf)`, or from an input whose example has one. Such a mask is followed through the
nodes that can pass it on.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.store import ValueStore
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.tensors.absence import is_absent
from torch_onnx_legacy.tensors.weights import absent_names, weight_of

# After these an infinity is gone, or it is no mask any more but a result that the option does not cover.
_ENDS_MASKS = frozenset(
    "AveragePool BatchNormalization Conv ConvTranspose Cos DequantizeLinear Einsum Elu Erf GRU Gemm GlobalAveragePool "
    "HardSigmoid InstanceNormalization LSTM LayerNormalization MatMul RNN Sigmoid Sign Sin Softmax Tanh".split()
)


def masks_among(leaves: Sequence[Any]) -> set[int]:
    """The positions of the example's tensors that hold an infinity, as an additive attention mask does."""
    dense = {index: x for index, x in enumerate(leaves) if torch.is_tensor(x) and x.layout is torch.strided}
    return {index for index, x in dense.items() if not is_absent(x) and not x.is_nested and _has_infinity(x)}


def may_be_infinite(store: ValueStore, x: Value) -> bool:
    """For an export with `assume_finite`."""
    pending, seen = [x], set()
    while pending:
        value = pending.pop()
        if value is None or value in seen or value in store.finite or not (value.dtype and value.is_floating):
            continue
        seen.add(value)
        if _is_source(value):
            return True
        if value.producer and value.producer.op_type not in _ENDS_MASKS:
            pending += value.producer.inputs
    store.finite |= seen
    return False


def _is_source(x: Value) -> bool:
    if x.const is not None:
        return _has_infinity(x.const)
    if (weight := weight_of(x.handle)) is not None:
        return bool(absent_names([weight])) or _has_infinity(weight.evaluate())
    if x.producer is None:  # What a `Loop` carries, or what an `If` gives.
        return True
    if x.producer.op_type == "Log":  # `mask.log()` makes an additive mask of a multiplicative one.
        return True
    fills = (x.producer.attributes.get(name) for name in ("value", "min", "max"))
    return any(_has_infinity(torch.as_tensor(fill)) for fill in fills if fill is not None)


def _has_infinity(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel() or tensor.dtype.itemsize == 1:
        return False
    return not all(map(math.isfinite, tensor.detach().aminmax()))  # A NaN could hide one.
