"""Conv(Gather(Mul(Sub(pixels, offset), gain), order), w, b) -> Conv(pixels, w', b'), for the nodes of an image input.

The `Sub` stays before a convolution that pads: its zeros stand for normalized pixels, and would then be black ones.
"""

import functools
from typing import NamedTuple

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.passes.dead_nodes import remove_dead_nodes
from torch_onnx_legacy.tensors.weights import Weight, weight_of


class _Step(NamedTuple):
    op_type: str
    before: ir.Value
    per_channel: torch.Tensor


def note_step(result: ir.Value, op_type: str, before: ir.Value, per_channel: torch.Tensor) -> None:
    """Say what `result` is, whichever nodes a target has made of that."""
    if result is not before:
        result.meta["image_step"] = _Step(op_type, before, per_channel)


def fold_images(graph: ir.Graph) -> None:
    for x in reversed([x for node in graph for x in node.outputs if "image_step" in x.meta]):
        step = x.meta["image_step"]
        if not x.is_graph_output and all(index == 0 and _can_take(node, step) for node, index in x.uses):
            for node, _ in list(x.uses):
                _take(node, step)
            remove_dead_nodes(graph)


def _can_take(node: ir.Node, step: _Step) -> bool:
    if (node.domain, node.op_type) != ("", "Conv") or not all(weight_of(value) for value in node.inputs[1:]):
        return False
    if len(node.attribute("kernel_shape", ())) != 2:  # To a Conv1d, [C, H, W] is a batch, and H its channels.
        return False
    if step.op_type == "Sub":
        return not any(node.attribute("pads", ())) and node.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return step.op_type == "Mul" or node.attribute("group", 1) == 1


def _take(node: ir.Node, step: _Step) -> None:
    values = [value for value in node.inputs[1:] if value is not None]
    weight, *bias = (found for value in values if (found := weight_of(value)))
    name, groups = values[0].meta.get("name", "weight"), node.attribute("group", 1)
    if step.op_type == "Sub":
        compute = functools.partial(_bias, step.per_channel, groups)
        recipe = Weight(compute, (weight, *bias), weight.torch_dtype, weight.sizes[:1])
    else:
        compute = functools.partial(_scaled if step.op_type == "Mul" else _reordered, step.per_channel, groups)
        recipe = Weight(compute, (weight,), weight.torch_dtype, weight.sizes)
    node.set_input(0, step.before)
    node.set_input(1 + (step.op_type == "Sub"), ir.Value(const_value=recipe, meta={"name": f"{name}.{step.op_type}"}))


def _products(per_channel: torch.Tensor, groups: int, weight: torch.Tensor) -> torch.Tensor:
    """The weight is [outputs, inputs of one group, height, width]."""
    return (weight.double().unflatten(0, (groups, -1)) * per_channel.view(groups, 1, -1, 1, 1)).flatten(0, 1)


def _scaled(gain: torch.Tensor, groups: int, weight: torch.Tensor) -> torch.Tensor:
    return _products(gain, groups, weight).to(weight.dtype)


def _reordered(order: torch.Tensor, groups: int, weight: torch.Tensor) -> torch.Tensor:
    return weight[:, order.argsort()]


def _bias(offset: torch.Tensor, groups: int, weight: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    return (sum(b.double() for b in bias) - _products(offset, groups, weight).sum((1, 2, 3))).to(weight.dtype)
