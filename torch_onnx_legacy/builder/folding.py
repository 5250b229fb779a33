"""Computes a node at export, in place of writing it: a constant from constants, a weight from weights.

Most nodes on weights are folded later, by `passes/fold_weights.py`. Those that the file may not have cannot wait.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.shape_inference import infer_shapes
from torch_onnx_legacy.builder.store import ValueStore
from torch_onnx_legacy.builder.values import NodeSpec, Origin, Value
from torch_onnx_legacy.options.settings import MAX_OPSET, Options
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, is_plain
from torch_onnx_legacy.tensors.evaluation import EVALUATORS, recipe
from torch_onnx_legacy.tensors.weights import Weight, weight_of

FOLD_LIMIT = 1 << 18
"""A folded result has at most this many elements, or as many as its inputs."""


def fold_constants(store: ValueStore, node: NodeSpec) -> Sequence[Value] | None:
    """The outputs, if they need no node."""
    op_type, inputs, attributes, _, _ = node
    if op_type == "Cast" and FROM_ONNX.get(attributes["to"]) == inputs[0].dtype:
        return inputs
    if op_type == "Shape" and not attributes and inputs[0].has_rank and dims.is_static(inputs[0].shape):
        return [store.constant(list(inputs[0].shape), torch.int64)]
    for x in inputs:
        if x is not None and x.const is None:
            return None
    if op_type not in EVALUATORS or (op_type == "Cast" and not is_plain(FROM_ONNX.get(attributes["to"]))):
        return None
    if op_type == "Split" and "split" not in attributes and len(inputs) == 1:
        return None
    if (schema := schema_at(op_type, MAX_OPSET)) is not None:
        shape = infer_shapes(schema, node)[0]
        limit = max(FOLD_LIMIT, sum(x.const.numel() for x in inputs if x is not None))
        if shape is not None and None not in shape and dims.product(shape) > limit:  # type: ignore[arg-type]
            return None
    try:
        result = EVALUATORS[op_type](*(x if x is None else x.const for x in inputs), **attributes)
    except (RuntimeError, IndexError, TypeError):
        return None  # PyTorch has no kernel for this dtype or form, so the node stays.
    return [store.constant(tensor) for tensor in ([result] if isinstance(result, torch.Tensor) else result)]


def folds(options: Options, values: Sequence[Value | None]) -> bool:
    """Whether what is computed from these values becomes a weight."""
    return options.do_constant_folding and not options.weights_are_inputs and all(map(is_foldable, values))


def is_foldable(value: Value | None) -> bool:
    if value is None or value.const is not None:
        return True
    if value.origin > Origin.PARAMETER:
        return False
    if value.producer is None:
        return weight_of(value.handle) is not None
    return value.producer.op_type in EVALUATORS and all(map(is_foldable, value.producer.inputs))


def fold_weights(store: ValueStore, node: NodeSpec, room: int = 0) -> list[Value] | None:
    """The outputs as new weights, for inputs that `folds` accepts. None if they outgrow the inputs and `room`."""
    origin = max((x.origin for x in node.inputs if x is not None), default=Origin.CONSTANT)
    if node.op_type not in EVALUATORS or node.op_type == "Identity" or origin is Origin.CONSTANT:
        return None
    if node.op_type == "Cast" and not is_plain(FROM_ONNX.get(node.attributes["to"])):
        return None
    try:
        operands = recipes_of(node.inputs)
        results = _applied(node, operands)
    except (RuntimeError, IndexError, TypeError):
        return None
    if sum(r.weight.numel for r in results) > max(room, sum(x.weight.numel for x in operands if x is not None)):
        return None
    return [store.initializer(result.weight, f"{result.name}.{node.op_type}", origin) for result in results]


class Recipe(NamedTuple):
    weight: Weight
    example: torch.Tensor
    """Of the right dtype and shape, which only evaluation tells. Its elements are right if it is a constant."""
    name: str


def recipes_of(values: Sequence[Value | None]) -> list[Any]:
    """How to compute each of these values from the model's weights. None stays None."""

    @functools.cache
    def of(value: Any) -> Recipe | None:
        if value is None:
            return None
        if value.const is not None:
            return Recipe(Weight.of(value.const, is_constant=True), value.const, "")
        if (weight := weight_of(value.handle)) is not None:
            ones = torch.ones((), dtype=weight.torch_dtype).expand(weight.sizes)
            return Recipe(weight, ones, value.handle.meta["name"])
        return _applied(value.producer, [*map(of, value.producer.inputs)])[value.handle.index]

    return [*map(of, values)]


def _applied(node: NodeSpec, operands: Sequence[Recipe | None]) -> list[Recipe]:
    op_type, _, attributes = node[:3]
    examples = EVALUATORS[op_type](*(x and x.example for x in operands), **attributes)
    name = next((x.name for x in operands if x and x.name), "")
    weights = [x and x.weight for x in operands]
    return [
        Recipe(recipe(op_type, attributes, weights, index, example.dtype, example.shape), example, name)
        for index, example in enumerate([examples] if isinstance(examples, torch.Tensor) else examples)
    ]
