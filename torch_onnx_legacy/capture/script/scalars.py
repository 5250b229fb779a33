"""Interprets TorchScript's operators on numbers and on lists of numbers, which may be known only at run time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.capture.recording.recorder import number_tensor
from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.capture.script.recording import Recording
from torch_onnx_legacy.capture.script.values import List, Tensor, Varying, example_of, is_number
from torch_onnx_legacy.source import numbers, sequences
from torch_onnx_legacy.source.graph import Var

_SAME_NAME = "add sub mul neg abs eq ne lt le gt ge floordiv pow floor ceil sqrt round min max"
_NUMBER_NAMES = {
    **{name: name for name in _SAME_NAME.split()},
    "div": "truediv",
    "remainder": "mod",
    "__not__": "not",
    "__lshift__": "lshift",
    "__rshift__": "rshift",
    "fabs": "abs",
}
_LOGICAL = {"__and__": "and", "__or__": "or", "__xor__": "ne"}
_SEARCHES = {"__contains__": "any", "count": "sum", "index": "argmax"}
_REDUCTIONS = ("sum", "min", "max", "all", "any", *_SEARCHES)
_SCALAR_TENSOR = operator_of(torch.ops.aten.scalar_tensor.default)
_TO = operator_of(torch.ops.aten.to.dtype)
_NEEDS_LENGTH = "It needs to know how long a list of numbers is, which depends on the inputs. Use a tensor."


def as_tensor(rec: Recording, number: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A 0-d tensor, by default of the dtype that holds the number exactly."""
    example = number_tensor(example_of(number)).to(dtype)
    return rec.derive(_SCALAR_TENSOR, [number, example.dtype, None, None, None], example)


def converted(rec: Recording, number: Any, kind: str) -> Any:
    """The number as one of the TorchScript type `kind`."""
    have = type(example_of(number))
    if kind == "BoolType" and have is not bool:
        return rec.compute("ne", number, 0)
    if kind == "IntType" and have is not int:
        return rec.compute("trunc", number)
    return rec.compute("float", number) if kind == "FloatType" and have is not float else number


def range_length(rec: Recording, start: Any, stop: Any, step: Any) -> Any:
    return rec.compute("max", rec.compute("neg", rec.compute("floordiv", rec.compute("sub", start, stop), step)), 0)


def _folded(name: str, rec: Recording, items: list[Any], *first: Any) -> Any:
    return functools.reduce(functools.partial(rec.compute, name), items, *first)


def _all(rec: Recording, items: list[Any]) -> Any:
    return _folded("and", rec, [converted(rec, item, "BoolType") for item in items], True)


def _any(rec: Recording, items: list[Any]) -> Any:
    return _folded("or", rec, [converted(rec, item, "BoolType") for item in items], False)


def _equal(rec: Recording, a: list[Any], b: list[Any]) -> Any:
    return len(a) == len(b) and _all(rec, [rec.compute("eq", *pair) for pair in zip(a, b)])


def _index(rec: Recording, items: list[Any], sought: Any) -> Any:
    """The first match's position is the number of items before which none has matched."""
    position, differs = 0, True
    for item in items:
        differs = rec.compute("and", differs, rec.compute("ne", item, sought))
        position = rec.compute("add", position, differs)
    if example_of(differs) and rec.is_real:
        raise ValueError(f"{example_of(sought)} is not in the list")
    return position


def _with_defaults(rec: Recording, sizes: list[Any], defaults: list[Any]) -> List:
    return List([default if size is None else size for size, default in zip(sizes, defaults[-len(sizes) :])])


def _broadcast(rec: Recording, a: list[Any], b: list[Any]) -> List:
    a, b = [1] * (len(b) - len(a)) + a, [1] * (len(a) - len(b)) + b
    steps = (rec.compute("mul", rec.compute("eq", m, 1), rec.compute("sub", n, 1)) for m, n in zip(a, b))
    return List([rec.compute("add", m, step) for m, step in zip(a, steps)])


_ON_LISTS: dict[str, Callable[..., Any]] = {
    "min": functools.partial(_folded, "min"),
    "max": functools.partial(_folded, "max"),
    "sum": lambda rec, items: _folded("add", rec, items, 0),
    "all": _all,
    "any": _any,
    "eq": _equal,
    "ne": lambda rec, a, b: rec.compute("not", _equal(rec, a, b)),
    "__contains__": lambda rec, items, item: _any(rec, [rec.compute("eq", item, other) for other in items]),
    "count": lambda rec, items, item: _folded("add", rec, [rec.compute("eq", item, other) for other in items], 0),
    "index": _index,
    "list_with_default": _with_defaults,
    "_infer_size": _broadcast,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Int", "Float", "Bool"), lambda rec, number: number),
    "__range_length": range_length,
    "__derive_index": lambda rec, i, start, step: rec.compute("add", start, rec.compute("mul", i, step)),
    "degrees": lambda rec, angle: rec.compute("mul", angle, 180 / math.pi),
    "radians": lambda rec, angle: rec.compute("mul", angle, math.pi / 180),
    "divmod": lambda rec, a, b: (rec.compute("floordiv", a, b), rec.compute("mod", a, b)),
}


def compute(rec: Recording, name: str, values: list[Any]) -> Any:
    """The result of the operator with this short name, or None if it has no form in the graph."""
    if not all(map(is_number, values)):
        if name not in _ON_LISTS or not isinstance(values[0], List) or (name in ("min", "max") and values[1:]):
            return None
        if isinstance(values[0].read(), Varying) and name in _REDUCTIONS:
            return _reduced(rec, name, *values)
        operands = [rec.items(value, _NEEDS_LENGTH) if isinstance(value, List) else value for value in values]
        is_plain = all(is_number(item) or item is None for item in operands[0])
        return _ON_LISTS[name](rec, *operands) if is_plain else None
    if name in _ON_NUMBERS:
        return _ON_NUMBERS[name](rec, *values)
    if name == "pow" and (isinstance(values[1], Var) or values[1] < 0):  # A power of ints may be a fraction.
        values = [converted(rec, values[0], "FloatType"), values[1]]
    if name in _NUMBER_NAMES:
        return rec.compute(_NUMBER_NAMES[name], *values)
    if name in _LOGICAL and all(isinstance(example_of(value), bool) for value in values):
        return rec.compute(_LOGICAL[name], *values)
    if name == "log" and values[1:]:
        return rec.compute("truediv", *(compute(rec, name, [value]) for value in values))
    is_bitwise = name in _LOGICAL
    tensors = [as_tensor(rec, value, None if is_bitwise or name == "gcd" else torch.float64) for value in values]
    return _through_tensors(rec, f"bitwise_{name.strip('_')}" if is_bitwise else name, tensors)


def _reduced(rec: Recording, name: str, items: List, *sought: Any) -> Any:
    if isinstance(items.read().sample, torch.Tensor):
        return None
    vector = as_vector(rec, items.read())
    if sought:
        vector = _apply(rec, "eq", [vector, as_tensor(rec, sought[0])])
    if name == "index":
        vector = rec.derive(_TO, [vector, torch.int32, False, False, None], vector.example.int())
    return _through_tensors(rec, _SEARCHES.get(name, name), [vector])


def as_vector(rec: Recording, content: Varying) -> Tensor:
    examples = content.examples if content.examples or rec.is_real else [content.sample]
    return rec.derive(sequences.STACK, [content, 0], torch.tensor(examples, dtype=number_tensor(content.sample).dtype))


def _apply(rec: Recording, name: str, tensors: list[Tensor]) -> Any:
    packet = getattr(torch.ops.aten, name, None)
    function = getattr(packet, "Tensor" if tensors[1:] else "default", None) or getattr(packet, "default", None)
    operator = None if function is None else operator_of(function)
    if operator is None or sum(p.type == "Tensor" for p in operator.parameters) != len(tensors):
        return None
    args = [*tensors, *(False if p.type == "bool" else None for p in operator.parameters[len(tensors) :])]
    return rec.derive(operator, args, operator.run(example_of(args)))


def _through_tensors(rec: Recording, name: str, tensors: list[Tensor]) -> Any:
    """As for `math.log`, which the graph has only for tensors."""
    result = _apply(rec, name, tensors)
    return None if result is None else rec.derive(numbers.ITEM, [result], result.example.item())
