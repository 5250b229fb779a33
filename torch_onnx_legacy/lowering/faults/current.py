"""Detours round the faults of the current ONNX Runtime, which every file takes."""

from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.builder.values import Value


def avoid(g: Any, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Value | None:
    """The node's output, built in another way. None if the node can stay as it is."""
    # After DequantizeLinear it quantizes a bias vector, with a Round node that opset 10 does not have.
    if g.opset != 10 or op_type not in ("Conv", "ConvTranspose", "Gemm", "Add") or inputs[-1].rank != 1:
        return None
    layer = inputs[0].producer if op_type == "Add" else None
    if op_type == "Add" and (layer is None or layer.op_type != "MatMul"):
        return None
    x = layer.inputs[0] if layer else inputs[0]
    if x.producer is None or x.producer.op_type != "DequantizeLinear" or x.rank < 2:
        return None
    if op_type in ("Gemm", "Add"):
        return g.node(op_type, [*inputs[:-1], g.unsqueeze(inputs[-1], [0])], attributes, 1)[0]
    return g.node(op_type, inputs[:2], attributes, 1)[0] + g.along(inputs[2], 1, x.rank)
