"""Folds a PyTorch operator on weights, such as `weight_norm`'s, whose ONNX nodes we cannot evaluate.

The file gets the result as a weight, which PyTorch's own operator computes when the file is written.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Dim
from torch_onnx_legacy.builder.folding import folds, recipes_of
from torch_onnx_legacy.builder.values import Number, Origin, Value, origin_of
from torch_onnx_legacy.lowering.compound import Compound
from torch_onnx_legacy.source.graph import Operator
from torch_onnx_legacy.tensors.evaluation import EVALUATORS, SMALL_BYTES
from torch_onnx_legacy.tensors.weights import Weight


def fold_call(g: Builder, operator: Operator, args: list[Any], result: Value, nodes: Sequence[ir.Node]) -> Value:
    """The result of a call on weights, as a recipe that runs PyTorch's operator, if `nodes` cannot be evaluated."""
    if args and type(args[0]) is Value and min(args[0].origin, result.origin) > Origin.PARAMETER:
        return result  # Most calls, told without a look at every argument.
    if (origin := min(result.origin, origin_of(args))) not in (Origin.BUFFER, Origin.PARAMETER):
        return result  # The result of a Loop has a later origin than its arguments.
    unknown = [node.op_type for node in nodes if node.op_type not in EVALUATORS]
    if not unknown or operator.function is None or operator.is_random or not operator.name.startswith("aten::"):
        return result
    leaves = [leaf for arg in args for leaf in (arg if isinstance(arg, list) else [arg])]
    values = [leaf for leaf in leaves if isinstance(leaf, Value)]
    if "quant" in operator.name or any(isinstance(leaf, (Dim, Number, Compound)) for leaf in leaves):
        return result
    if not result.has_rank or not dims.is_static(result.shape) or not folds(g.options, values):
        return result
    try:
        operands = recipes_of(values)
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
    return g.store.initializer(weight, f"{name}.{unknown[-1]}", origin)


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
