"""Folds a node of weights while it is built, for operators that must not reach the graph, where a pass would."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.lowering.values import Origin, Value
from torch_onnx_legacy.tensors.evaluation import EVALUATORS, recipe
from torch_onnx_legacy.tensors.weights import Weight, weight_of


def is_foldable(value: Value | None) -> bool:
    if value is None or value.const is not None:
        return True
    if value.origin > Origin.PARAMETER:
        return False
    if value.producer is None:
        return weight_of(value.handle) is not None
    return value.producer.op_type in EVALUATORS and all(map(is_foldable, value.producer.inputs))


def fold(g: Any, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Value] | None:
    """The outputs as new weights. None if they would be larger than the inputs."""
    if op_type not in EVALUATORS or op_type == "Identity" or not g.folds(inputs):
        return None
    origin = max((x.origin for x in inputs if x is not None), default=Origin.CONSTANT)
    if origin is Origin.CONSTANT:
        return None
    recipes = functools.cache(lambda value: _recipe(value, recipes))
    operands = [recipes(x) for x in inputs]
    try:
        results = _applied(op_type, operands, attributes)
    except (RuntimeError, IndexError, TypeError):
        return None
    if sum(r.weight.numel for r in results) > sum(x.weight.numel for x in operands if x is not None):
        return None
    return [g.initializer(result.weight, f"{result.name}.{op_type}", origin) for result in results]


class _Recipe(NamedTuple):
    weight: Weight
    example: torch.Tensor
    """Of the right dtype and shape, which only evaluation tells. Its elements are right if it is a constant."""
    name: str


def _recipe(value: Any, recipes: Any) -> _Recipe | None:
    if value is None:
        return None
    if value.const is not None:
        return _Recipe(Weight.of(value.const, is_constant=True), value.const, "")
    if (weight := weight_of(value.handle)) is not None:
        return _Recipe(weight, torch.ones((), dtype=weight.torch_dtype).expand(weight.sizes), value.handle.meta["name"])
    op_type, inputs, attributes = value.producer
    return _applied(op_type, [recipes(x) for x in inputs], attributes)[value.handle.index()]


def _applied(op_type: str, operands: Sequence[_Recipe | None], attributes: dict[str, Any]) -> list[_Recipe]:
    examples = EVALUATORS[op_type](*(x and x.example for x in operands), **attributes)
    name = next((x.name for x in operands if x and x.name), "")
    weights = [x and x.weight for x in operands]
    return [
        _Recipe(recipe(op_type, attributes, weights, index, example.dtype, example.shape), example, name)
        for index, example in enumerate([examples] if isinstance(examples, torch.Tensor) else examples)
    ]
