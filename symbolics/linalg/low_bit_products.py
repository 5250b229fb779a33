"""Matrix products of int8 and float8 tensors."""

from typing import Any

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic


@symbolic("aten::_weight_int8pack_mm")
def int8_weight_mm(g: GraphContext, x: Value, weight: Value, scales: Value) -> Value:
    wide, rows, factors = (g.cast(part, torch.float32) for part in (x, weight, scales))
    return g.cast(g.call("aten::linear", wide, rows) * factors, x.dtype)


@symbolic("aten::_scaled_mm")
def scaled_mm(
    g: GraphContext,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    dtype: torch.dtype | None = None,
    fast: Any = False,
) -> Value:
    """With one scale for each tensor, row or column."""
    if scale_result is not None or any(x.rank == 2 and x.shape[axis] != 1 for x, axis in ((scale_a, 1), (scale_b, 0))):
        refuse("Scales for blocks, and scale_result, have no ONNX form here.")
    product = g.op("MatMul", a, b) * scale_a * scale_b
    return g.cast(product if bias is None else product + g.cast(bias, product.dtype), dtype)
