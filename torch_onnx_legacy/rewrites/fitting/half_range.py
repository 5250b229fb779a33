"""Keeps constants within float16, for a target that computes in it: masks and bounds shrink, and epsilons grow.

A mask of -1e9 would become -infinity there, and then NaN in `(1 - keep) * mask` or in a row that is masked whole.
"""

from collections.abc import Collection

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.rewrites.fitting.judging import target_of
from torch_onnx_legacy.tensors.weights import weight_of

_LARGEST = torch.finfo(torch.float16).max
_MASK = -(2.0**14)  # Three of them and a score still add up to a finite number.
_LEAST = 2.0**-24
_PASSING_MASKS = frozenset(
    "Add Sub Mul Where Max Min Concat Expand Gather Pad Reshape Slice Split Tile Transpose".split()
)
_ABSORBING_MASKS = frozenset("Softmax Sigmoid Exp Relu ArgMax".split())


def limit_constants(g: Builder, live: Collection[ir.Node], outputs: Collection[ir.Value]) -> dict[ir.Node, str]:
    """Returns the nodes whose constants cannot be changed without changing the result, with the reason."""
    refused, absorbed = {}, set()
    for node in reversed(list(live)):
        users = [user for value in node.outputs for user, _ in value.uses if user in live]
        is_kept = any(value in outputs for value in node.outputs) or not all(user in absorbed for user in users)
        if node.op_type in _ABSORBING_MASKS or (node.op_type in _PASSING_MASKS and not is_kept):
            absorbed.add(node)
        for index, value in enumerate(node.inputs):
            if (weight := weight_of(value)) is None or not weight.is_constant or weight.torch_dtype != torch.float32:
                continue
            tensor = weight.evaluate()
            limited = _limited(node.op_type, tensor, node in absorbed)
            if (beyond := limited[limited.isfinite() & (limited.abs() > _LARGEST)]).numel():
                refused[node] = (
                    f"{target_of(g).name} computes in float16, which cannot hold the constant {beyond[0]:.3g}. "
                    f"Keep numbers within {_LARGEST:.0f}."
                )
            elif not torch.equal(limited, tensor):
                node.set_input(index, g.handle(g.constant(limited)))
    return refused


def _limited(op_type: str, tensor: torch.Tensor, is_mask: bool) -> torch.Tensor:
    if is_mask and op_type != "Clip":
        tensor = tensor.where(tensor.isinf() | (tensor >= -_LARGEST), _MASK)
    if op_type in ("Clip", "Max", "Min"):
        tensor = tensor.where(tensor.isinf() & (op_type != "Clip"), tensor.clamp(-_LARGEST, _LARGEST))
    if op_type in ("Add", "Clip", "Max") and tensor.numel() == 1 and 0 < tensor.item() < _LEAST:
        return torch.full_like(tensor, _LEAST)
    return tensor
