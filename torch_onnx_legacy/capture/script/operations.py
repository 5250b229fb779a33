"""Dispatches a TorchScript operator by its arguments: to `lists`, `scalars`, `builtins` or `tensors`."""

import enum
import functools
from typing import Any

from torch_onnx_legacy.capture.script import control_flow, lists, scalars, tensors
from torch_onnx_legacy.capture.script.builtins import BUILTINS, FIXED_FACTS
from torch_onnx_legacy.capture.script.merging import Maybe
from torch_onnx_legacy.capture.script.recording import Recording
from torch_onnx_legacy.capture.script.statements import Statement
from torch_onnx_legacy.capture.script.values import (
    UNSET,
    Box,
    Dict,
    List,
    Tensor,
    Text,
    Unreachable,
    Varying,
    example_of,
    is_number,
)
from torch_onnx_legacy.source.graph import Var

_NUMBER_KINDS = ("BoolType", "IntType", "FloatType")


def run(rec: Recording, statement: Statement, values: list[Any]) -> list[Any]:
    kind = statement.kind
    if any(value is UNSET for value in values):
        raise Unreachable
    if "mkldnn" in kind.lower() and kind != "prim::is_mkldnn":
        raise TypeError(f"{kind} comes from optimize_for_inference. Export the module as it was before that")
    if kind in ("aten::format", "aten::str", "aten::percentFormat"):
        return [_text(statement, values)]
    if (handler := _container_handler(statement, values)) is not None:
        return [handler(rec, *values)]
    if statement.involves_tensors and (choice := _choice(rec, statement, values)) is not None:
        index, condition, *options = choice
        runs = (functools.partial(run, rec, statement, [*values[:index], x, *values[index + 1 :]]) for x in options)
        return control_flow.branch(rec, condition, *runs)
    values = [unwrapped(rec, value) for value in values]
    if not statement.involves_tensors:
        return _on_plain_values(rec, statement, values)
    if kind in FIXED_FACTS or kind.startswith("prim::is_"):
        return [statement.operator.run(example_of([scalars.as_tensor(rec, x) if is_number(x) else x for x in values]))]
    if kind in BUILTINS and (result := BUILTINS[kind](rec, statement, *values)) is not NotImplemented:
        return list(result) if len(statement.outputs) > 1 else [result]
    kinds = [result.kind() for result in statement.types]
    count = statement.unpacked_count if kinds == ["ListType"] else None
    return tensors.call(rec, statement.operator, values, kinds, count)


def _choice(rec: Recording, statement: Statement, values: list[Any]) -> tuple[int, Any, Any, Any] | None:
    """An argument that no one ONNX node can take: its position, a condition, and its value if that holds and if not."""
    for index, (value, parameter) in enumerate(zip(values, statement.operator.parameters)):
        if isinstance(value, Maybe):
            return index, value.is_present, value.value, None
        if parameter.name == "is_causal" and isinstance(value, Var):
            return index, value, True, False
    return None


def unwrapped(rec: Recording, value: Any) -> Any:
    """An optional value, for a use that must know whether it is None."""
    if not isinstance(value, Maybe):
        return value
    reason = "It uses a value that is None for some inputs only. Test it with `is None`, and use it in that branch."
    return value.value if rec.pin(value.is_present, reason) else None


def _container_handler(statement: Statement, values: list[Any]) -> Any:
    if values and isinstance(values[0], Dict):
        return lists.ON_DICTS.get(statement.kind)
    if statement.kind == "aten::dict" and not values:
        return lambda rec: Dict({})
    is_repeat = statement.kind == "aten::mul" and isinstance(values[1], List)
    return lists.ON_LISTS.get(statement.kind) if is_repeat or (values and isinstance(values[0], List)) else None


def _variables(value: Any) -> list[Var]:
    if isinstance(value, Box):
        return _variables(value.read())
    if isinstance(value, (list, tuple, dict)):
        return [var for item in (value.values() if isinstance(value, dict) else value) for var in _variables(item)]
    if isinstance(value, (Tensor, Varying)):
        return [value.var]
    return [value] if isinstance(value, Var) else value.sources if isinstance(value, Text) else []


def _text(statement: Statement, values: list[Any]) -> str:
    shown = ["..." if isinstance(value, (Tensor, Maybe)) else example_of(value) for value in values]
    if statement.kind == "aten::str":
        text = str(shown[0])
    elif statement.kind == "aten::format":
        first, *rest = shown[0].split("{}")
        text = first + "".join(f"{item}{after}" for item, after in zip(shown[1:], rest))
    else:
        text = shown[0] % tuple(shown[1:])
    return _with_sources(text, _variables(values))


def _with_sources(text: str, sources: list[Var]) -> str:
    if not sources:
        return text
    result = Text(text)
    result.sources = sources
    return result


def _on_plain_values(rec: Recording, statement: Statement, values: list[Any]) -> list[Any]:
    name, kinds = statement.kind.partition("::")[2], [result.kind() for result in statement.types]
    if name in ("eq", "ne") and isinstance(values[0], enum.Enum):
        return [(values[0] == values[1]) == (name == "eq")]
    if (sources := _variables(values)) or (values and isinstance(values[0], List)):
        if kinds == ["StringType"] and name == "add":
            return [_with_sources(values[0] + values[1], sources)]
        if (result := scalars.compute(rec, name, values)) is not None:
            results = list(result) if len(kinds) > 1 else [result]
            return [scalars.converted(rec, x, kind) if kind in _NUMBER_KINDS else x for x, kind in zip(results, kinds)]
    if statement.operator.function is None:
        raise TypeError(f"{statement.kind} is an operator of TorchScript's own that cannot be exported")
    reason = f"It calls {statement.kind} on a value that depends on the inputs, which has no ONNX form. Use a tensor."
    try:
        result = statement.operator.run(rec.pin(values, reason))
    except RuntimeError:
        if rec.is_real:
            raise
        raise Unreachable from None
    return [_as_value(x) for x in (result if len(kinds) > 1 else [result])]


def _as_value(result: Any) -> Any:
    if isinstance(result, list):
        return List([_as_value(item) for item in result])
    return tuple(map(_as_value, result)) if isinstance(result, tuple) else result
