"""Folds a node of weights while it is built, for operators that must not reach the graph, where a pass would."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.lowering.values import Origin, Value
from torch_onnx_legacy.tensors.evaluation import EVALUATORS
from torch_onnx_legacy.tensors.weights import weight_of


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
    names: list[str] = []
    evaluate = functools.cache(lambda value: _evaluate(value, evaluate, names))
    tensors = [evaluate(x) for x in inputs]
    try:
        results = _listed(EVALUATORS[op_type](*tensors, **attributes))
    except (RuntimeError, IndexError, TypeError):
        return None
    if sum(result.numel() for result in results) > sum(tensor.numel() for tensor in tensors if tensor is not None):
        return None
    return [g.weight(result.clone(), f"{names[0]}.{op_type}", origin) for result in results]


def _listed(result: Any) -> Sequence[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else result


def _evaluate(value: Any, evaluate: Any, names: list[str]) -> torch.Tensor | None:
    if value is None or value.const is not None:
        return None if value is None else value.const
    if (weight := weight_of(value.handle)) is not None:
        names.append(value.handle.meta["name"])
        return weight.evaluate()
    op_type, inputs, attributes = value.producer
    return _listed(EVALUATORS[op_type](*map(evaluate, inputs), **attributes))[value.handle.index()]
