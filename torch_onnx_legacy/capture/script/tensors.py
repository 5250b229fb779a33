"""Interprets TorchScript's operators on tensors: each is run on the example, and recorded as a node."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torch_onnx_legacy.capture import quantized, synonyms
from torch_onnx_legacy.capture.schemas import decode_enums
from torch_onnx_legacy.capture.script.lists import NEEDS_LENGTH, writing
from torch_onnx_legacy.capture.script.recording import Recording
from torch_onnx_legacy.capture.script.values import (
    List,
    Tensor,
    Unreachable,
    Varying,
    argument_of,
    example_of,
    is_number,
    of_example,
)
from torch_onnx_legacy.source import numbers, sequences
from torch_onnx_legacy.source.graph import Node, Operator, Var, hint_of

_PLACEHOLDERS = {"BoolType": False, "IntType": 1, "FloatType": 1.0, "NumberType": 1.0}
_ON_SIZES = {"aten::add": "add", "aten::sub": "sub", "aten::mul": "mul", "aten::floor_divide": "floordiv"}
# Given the rank of the list's tensors, and the operator's other arguments.
_JOINING: dict[str, Callable[..., tuple[Operator, Any] | None]] = {
    "aten::cat": lambda rank, axis: (sequences.CAT, axis),
    "aten::stack": lambda rank, axis: (sequences.STACK, axis),
    "aten::vstack": lambda rank: (sequences.CAT if rank > 1 else sequences.STACK, 0) if rank else None,
    "aten::hstack": lambda rank: (sequences.CAT if rank else sequences.STACK, int(rank > 1)),
}


def call(
    rec: Recording, operator: Operator, values: list[Any], kinds: list[str], count: int | None = None
) -> list[Any]:
    """The operator's results, which have the TorchScript types `kinds`. A list among them has `count` items."""
    operator, values = synonyms.rename(operator, decode_enums(operator, list(values)))
    is_joining = operator.full_name in _JOINING and isinstance(values[0].read(), Varying)
    if is_joining and (joined := _joined(rec, operator, values[0].read(), *values[1:])) is not None:
        return [joined]
    if kinds == ["ListType"] and count is None and (pieces := _pieces(rec, operator, values)) is not None:
        return [pieces]
    values = [rec.items(value, NEEDS_LENGTH) if isinstance(value, List) else value for value in values]
    operator, examples = quantized.without_observing(operator), example_of(values)
    written = [x for p, value in zip(operator.parameters, values) if p.is_written for x in _listed(value)]
    for tensor in written:
        rec.before_write(tensor)
    try:
        result = _run(operator, examples)
    except Exception as error:
        if rec.is_real:
            raise
        result = _made_up(rec, operator, values, kinds, count, example_of(written), error)
    results: list[Any] = [x if x is None else of_example(x) for x in _listed(result)] if kinds else []
    if kinds == ["ListType"] and count not in (None, len(results)) and not rec.is_real:
        results = [of_example(x) for x in _made_up(rec, operator, values, kinds, count, [], None)]
    with writing(rec, written[0]) if len(written) == 1 and rec.picked_from else contextlib.nullcontext():
        rec.emit(operator, values, [Var() if x is None else argument_of(x) for x in results])
    if written:
        results[: len(written)] = [_after_write(rec, *pair) for pair in zip(written, results)]
    elif operator.name in _ON_SIZES or operator.name == "aten::div":
        results[0].number = _held_size(rec, operator, values)
    return [List(results)] if kinds == ["ListType"] else results


def call_one(rec: Recording, operator: Operator, *values: Any) -> Any:
    return call(rec, operator, list(values), ["TensorType"])[0]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]


def _run(operator: Operator, examples: list[Any]) -> Any:
    if operator.function is None:
        raise TypeError(f"{operator.name} is an operator of TorchScript's own that cannot be exported")
    try:
        return operator.run(examples)
    except RuntimeError:
        # A traced module has numbers where only some operators' schemas accept them in place of a tensor.
        given = [
            torch.tensor(x) if p.type == "Tensor" and isinstance(x, (bool, int, float)) else x
            for p, x in zip(operator.parameters, examples)
        ]
        if all(a is b for a, b in zip(given, examples)):
            raise
        return operator.run(given)


def _made_up(
    rec: Recording,
    operator: Operator,
    values: list[Any],
    kinds: list[str],
    count: int | None,
    written: list[torch.Tensor],
    error: Exception | None,
) -> list[Any]:
    """Results for an operator that fails on the example, in a block that the example does not run."""
    if written or all(kind in _PLACEHOLDERS for kind in kinds):
        return written or [_PLACEHOLDERS[kind] for kind in kinds]
    outputs = [Var() for _ in range(count or len(kinds))]
    with _disable_current_modes():
        hints = rec.recorder.foresight.guess(
            Node(operator, argument_of(values), outputs, rec.recorder.reader.scope, "")
        )
    if hints is None:
        raise TypeError(
            f"{operator.name} fails on the example in a block that the example does not run ({error}), and its "
            "result cannot be inferred. Export with an example that comes this way"
        )
    device = next((x.example.device for x in values if isinstance(x, Tensor)), None)
    return [torch.zeros(hint.sizes, dtype=hint.dtype, device=device) for hint in hints]


def _after_write(rec: Recording, target: Tensor, result: Tensor) -> Tensor:
    """An in-place operator returns its argument, which needs the new variable only if its shape has changed."""
    target.number = None
    if hint_of(target.example)[:3] != (target.var.hint or ())[:3] or _relabels(result):
        if target.serial < rec.block_serial and not rec.follows_example:
            raise TypeError("this changes in place the shape of a tensor from outside its block. Assign a new tensor")
        target.var = result.var
    return target


def _relabels(result: Tensor) -> bool:
    node = result.var.producer
    return node is not None and torch.Tag.inplace_view in getattr(node.operator.function, "tags", ())


def _held(rec: Recording, x: Tensor) -> Any:
    """In a block, a tensor from outside may hold another int by now: an earlier trip may have written it."""
    return x.number if x.serial >= rec.block_serial else None


def _held_size(rec: Recording, operator: Operator, values: list[Any]) -> Any:
    """The int in the result, if the operands hold ints."""
    operands = [_held(rec, value) if isinstance(value, Tensor) else value for value in values[:2]]
    if not all(type(example_of(operand)) is int for operand in operands):
        return None
    if operator.name != "aten::div":
        return rec.compute(_ON_SIZES[operator.name], *operands) if values[2:] in ([], [1]) else None
    is_natural = rec.recorder.foresight.is_natural
    is_floor = values[2:] == ["floor"] or (
        values[2:] == ["trunc"] and all(is_natural(x) if isinstance(x, Var) else x >= 0 for x in operands)
    )
    return rec.compute("floordiv", *operands) if is_floor else None


def size(rec: Recording, x: Any, axis: Any) -> Any:
    axis = rec.pin(axis, "It reads the size of an axis whose number depends on the inputs.")
    if not rec.is_real and not -x.example.dim() <= axis < x.example.dim():
        raise Unreachable
    return rec.derive(numbers.SIZE, [x, axis], x.example.size(axis))


def item(rec: Recording, x: Any) -> Any:
    if is_number(x) or _held(rec, x) is not None:
        return x if is_number(x) else x.number
    example = x.example if rec.is_real or x.example.numel() == 1 else x.example.new_ones(())
    return rec.derive(numbers.ITEM, [x], example.item())


def _joined(rec: Recording, operator: Operator, content: Varying, *rest: Any) -> Tensor | None:
    if (found := _JOINING[operator.name](content.sample.dim(), *rest)) is None:
        return None
    try:
        example = operator.run([content.examples, *example_of(rest)])
    except (RuntimeError, ValueError):
        if rec.is_real:
            raise
        example = operator.run([[content.sample], *example_of(rest)])
    return rec.derive(found[0], [content, found[1]], example)


def _chunk_size(rec: Recording, length: Any, chunks: Any) -> Any:
    return rec.compute("neg", rec.compute("floordiv", rec.compute("neg", length), chunks))


_BY_SIZES = ("aten::split.sizes", "aten::split_with_sizes", "aten::split")
_PIECE_SIZES: dict[str, Callable[..., Any]] = {
    "aten::unbind.int": lambda rec, length: None,
    "aten::split.Tensor": lambda rec, length, each: each,
    "aten::chunk": _chunk_size,
}


def _pieces(rec: Recording, operator: Operator, values: list[Any]) -> List | None:
    """The result of cutting a tensor, if the number of pieces depends on the inputs."""
    name = operator.full_name.replace("unsafe_", "")
    if name in _BY_SIZES and isinstance(values[1].read(), Varying):
        rec.emit(sequences.SPLIT, [values[0], values[2], values[1]], [var := Var()])
        return _cut(rec, operator, values, var, keeps_axis=True)
    if (piece_size := _PIECE_SIZES.get(name)) is None:
        return None
    x, *how, axis = values
    length = size(rec, x, axis)
    if all(rec.known(number) is not None for number in (length, *how)):
        return None
    each = piece_size(rec, length, *how)
    if "chunk" in operator.name:  # An empty axis gives as many chunks as were asked for.
        fewest = rec.compute("mul", rec.compute("eq", length, 0), how[0])
    else:
        fewest = int(each is not None)
    rec.emit(sequences.PIECES, [x, axis, each, fewest], [var := Var()])
    return _cut(rec, operator, values, var, keeps_axis=each is not None)


def _cut(rec: Recording, operator: Operator, values: list[Any], var: Var, keeps_axis: bool) -> List:
    x, axis, examples = values[0], values[-1], []
    with contextlib.suppress(*() if rec.is_real else (RuntimeError,)):
        examples = list(operator.run(example_of(values)))
    sample = examples[0] if examples else x.example.sum(example_of(axis), dtype=x.example.dtype, keepdim=keeps_axis)
    return List(Varying(var, examples, sample))
