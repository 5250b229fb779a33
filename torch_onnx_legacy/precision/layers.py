"""Finds the weights of products, convolutions and embeddings, which are all that is ever rounded to integers.

Norms and biases are too small to matter. Buffers and constants, such as rotary tables and filter banks, are not learnt,
and bear rounding badly.
"""

import math
from typing import NamedTuple

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.values import Origin
from torch_onnx_legacy.precision.copying import fixed
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION
from torch_onnx_legacy.tensors.weights import Weight

_MOVING = ("Cast", "Expand", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")


class Layer(NamedTuple):
    """A weight, seen as a matrix."""

    weight: Weight
    sizes: tuple[int, int]
    depth: int
    """The matrix's axis that a product sums over. The other one counts the channels."""
    reach: torch.Tensor
    """The greatest magnitude in each channel."""


def layers_of(graph: ir.Graph) -> dict[ir.Value, Layer]:
    """Reads each weight once."""
    layers = {}
    for x in graph.initializers.values():
        weight = fixed(x)
        if weight is None or weight.is_constant or weight.torch_dtype not in (torch.float32, *HALF_PRECISION):
            continue
        if len(weight.sizes) < 2 or not weight.numel or ("value" in x.meta and x.meta["value"].origin <= Origin.BUFFER):
            continue
        if (found := _matrix(x, len(weight.sizes))) is not None:
            cut, depth = found
            sizes = math.prod(weight.sizes[:cut]), math.prod(weight.sizes[cut:])
            if min(sizes) == 1:
                continue
            least, most = weight.evaluate().reshape(sizes).aminmax(dim=depth)
            if (reach := torch.maximum(-least, most).float()).isfinite().all():
                layers[x] = Layer(weight, sizes, depth, reach)
    return layers


def is_lookup(node: ir.Node) -> bool:
    """Whether it takes rows of a matrix, as an embedding does."""
    table = fixed(node.inputs[0]) if node.op_type == "Gather" and not node.domain else None
    return table is not None and len(table.sizes) == 2 and node.attribute("axis", 0) in (0, -2)


def is_table(x: ir.Value) -> bool:
    return any(index == 0 and is_lookup(node) for node, index in x.uses)


def _matrix(x: ir.Value, rank: int) -> tuple[int, int] | None:
    """How many axes of `x` make the matrix's rows, and its depth axis. None if no layer reads `x`."""
    rows = rank - 1, 1
    for node, index in sorted(x.uses, key=lambda use: not is_lookup(use[0])):
        use = None if node.domain else (node.op_type, index)
        if use in (("Conv", 1), ("ConvTranspose", 1)):
            return 1, int(node.op_type == "Conv" or node.attribute("group", 1) > 1)
        if use in (("Gemm", 0), ("Gemm", 1)):
            return 1, int(node.attribute("transB" if index else "transA", 0) == index)
        if use == ("MatMul", 1) and rank == 2:
            return 1, 0
        if use in (("Gather", 0), ("MatMul", 0), ("MatMul", 1)) or (use and node.op_type == "Einsum"):
            return rows
        if use and node.op_type in ("LSTM", "GRU", "RNN") and index in (1, 2):
            return rows
        if use == ("Transpose", 0) and (found := _matrix(node.outputs[0], rank)):
            return (1, 1 - found[1]) if rank == 2 else rows
        if use and node.op_type in _MOVING and index == 0 and any(_matrix(y, rank) for y in node.outputs):
            return rows
    return None
