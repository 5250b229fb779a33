"""Folds what is computed from weights while it is built, where the pass over the finished graph could not."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim
from torch_onnx_legacy.builder.values import Number, Origin, Value
from torch_onnx_legacy.lowering.compound import Compound
from torch_onnx_legacy.source.graph import Operator
from torch_onnx_legacy.tensors.evaluation import EVALUATORS, SMALL_BYTES, recipe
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


def fold_call(g: Any, operator: Operator, args: list[Any], result: Value, nodes: Sequence[ir.Node]) -> Value:
    """The result of a call on weights, as a recipe that runs PyTorch's operator, if `nodes` cannot be evaluated."""
    unknown = [node.op_type for node in nodes if node.op_type not in EVALUATORS]
    if not unknown or operator.function is None or operator.is_random or not operator.name.startswith("aten::"):
        return result
    leaves = [leaf for arg in args for leaf in (arg if isinstance(arg, list) else [arg])]
    values = [leaf for leaf in leaves if isinstance(leaf, Value)]
    if "quant" in operator.name or any(isinstance(leaf, (Dim, Number, Compound)) for leaf in leaves):
        return result
    if not result.has_rank or not dims.is_static(result.shape) or not g.folds(values):
        return result
    try:
        recipes = functools.cache(lambda value: _recipe(value, recipes))
        operands: list[Any] = [recipes(value) for value in values]
        template = _with_tensors(args, itertools.repeat(_TENSOR))

        def compute(*tensors: torch.Tensor) -> torch.Tensor:
            return operator.run(_with_tensors(template, iter(tensors)))

        example = compute(*(operand.example.contiguous() for operand in operands))
    except (RuntimeError, IndexError, TypeError):
        return result
    if not isinstance(example, torch.Tensor) or (example.dtype, example.shape) != (result.dtype, result.shape):
        return result
    weight = Weight(compute, [operand.weight for operand in operands], example.dtype, example.shape)
    if weight.byte_count > max(SMALL_BYTES, sum(operand.weight.byte_count for operand in operands)):
        return result
    name = next(operand.name for operand in operands if operand.name)
    return g.initializer(weight, f"{name}.{unknown[-1]}", result.origin)


_TENSOR = object()


def _with_tensors(args: list[Any], tensors: Iterator[Any]) -> list[Any]:
    return [
        _with_tensors(arg, tensors)
        if isinstance(arg, list)
        else next(tensors)
        if arg is _TENSOR or isinstance(arg, Value)
        else arg
        for arg in args
    ]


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
    return _applied(op_type, [recipes(x) for x in inputs], attributes)[value.handle.index]


def _applied(op_type: str, operands: Sequence[_Recipe | None], attributes: dict[str, Any]) -> list[_Recipe]:
    examples = EVALUATORS[op_type](*(x and x.example for x in operands), **attributes)
    name = next((x.name for x in operands if x and x.name), "")
    weights = [x and x.weight for x in operands]
    return [
        _Recipe(recipe(op_type, attributes, weights, index, example.dtype, example.shape), example, name)
        for index, example in enumerate([examples] if isinstance(examples, torch.Tensor) else examples)
    ]
