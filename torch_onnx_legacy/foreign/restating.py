"""Builds a standard node that was written for another opset, exactly or not at all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import Value, known_ints
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.options.settings import MAX_OPSET

# The versions at which an operator's meaning changed although its inputs and attributes did not show it.
_SILENT_CHANGES = {
    **dict.fromkeys(("GatherElements", "Scatter", "OneHot", "Compress", "ConvTranspose", "Conv"), (11,)),
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool"), (11, 19, 22)),
    "Hardmax": (13,),
    "Resize": (11, 13),
    "RoiAlign": (16,),
    "GridSample": (20,),
    "GroupNormalization": (21,),
    "BatchNormalization": (7, 9, 14),
    "Dropout": (7, 10, 12),
    "DFT": (20,),
}
_NEW_CHOICES = {("mode", "wrap"): 19, ("reduction", "max"): 18, ("reduction", "min"): 18}
_CONSTANTS = {"value_float": torch.float32, "value_int": torch.int64}
_Form = Callable[..., Any]
_FORMS: dict[str, _Form] = {}


def restate(
    g: GraphContext, op_type: str, opset: int, inputs: Sequence[Any], attributes: dict[str, Any], count: int
) -> Sequence[Value]:
    """The outputs of a node as `opset` defines it."""
    if op_type == "Constant":
        ((name, value),) = attributes.items()
        return [g.constant(list(value) if isinstance(value, tuple) else value, _CONSTANTS.get(name.removesuffix("s")))]
    if op_type == "CastLike" and inputs[1].dtype is not None:
        return [g.cast(inputs[0], inputs[1].dtype)]
    if (own := schema_at(op_type, opset)) is None:
        refuse(f"Its ONNX function uses {op_type}, which opset {opset} does not have.")
    # Where this opset lacks the operator, the builder knows equivalents of its newest form.
    theirs, ours = own.onnx_schema, (schema_at(op_type, g.opset) or schema_at(op_type, MAX_OPSET) or own).onnx_schema
    if theirs.since_version == ours.since_version:
        return g.node(op_type, inputs, attributes, count)
    attributes = {**_defaults(theirs), **attributes}
    if (form := _FORMS.get(op_type)) and (results := form(g, opset, count, *inputs, **attributes)) is not None:
        return results if isinstance(results, (list, tuple)) else [results]
    if (kept := _same_meaning(theirs, ours, inputs, attributes)) is None:
        why = f"Its ONNX function is written for opset {opset}, where {op_type} differs from this opset's."
        refuse(why, since=opset if opset > g.opset else None)
    return g.node(op_type, inputs, kept, count)


def _defaults(schema: Any) -> dict[str, Any]:
    given = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
    values = {name: onnx.helper.get_attribute_value(default) for name, default in given.items()}
    return {
        name: value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value
        for name, value in values.items()
    }


def _same_meaning(theirs: Any, ours: Any, inputs: Sequence[Any], attributes: dict[str, Any]) -> dict[str, Any] | None:
    """The attributes for our version, if it differs only by dtypes and by options that the node does not use."""
    low, high = sorted((theirs.since_version, ours.since_version))
    changes = [version for version in _SILENT_CHANGES.get(theirs.name, ()) if low < version <= high]
    is_plain = attributes.get("auto_pad") in ("NOTSET", "VALID") and not attributes.get("ceil_mode")
    if (changes and not is_plain) or "broadcast" in theirs.attributes:
        return None
    if not ours.min_input <= len(inputs) <= ours.max_input:
        return None
    if any(attributes.get(name) == choice and low < since for (name, choice), since in _NEW_CHOICES.items()):
        return None
    defaults = _defaults(theirs)
    if any(name not in ours.attributes and value != defaults.get(name) for name, value in attributes.items()):
        return None
    kept = {name: value for name, value in attributes.items() if name in ours.attributes}
    if kept.get("axis", 0) < 0 and theirs.name != "OneHot":  # Older versions count axes only from the front.
        kept["axis"] += inputs[0].rank
    return kept


def _form(*op_types: str) -> Callable[[_Form], _Form]:
    """Registers how to build an operator from any of its versions. It returns None where it cannot."""

    def register(function: _Form) -> _Form:
        _FORMS.update({name: functools.partial(function, name) if op_types[1:] else function for name in op_types})
        return function

    return register


def _ints(given: Any) -> Sequence[Size] | None:
    """What one version takes as an attribute and another as an input."""
    if isinstance(given, Value) and (given := known_ints(given)) is None:
        refuse("Its ONNX function computes axes or bounds from values, which only its own opset can take.")
    return given


@_form("Softmax", "LogSoftmax")
def _softmax(op_type: str, g: GraphContext, opset: int, count: int, x: Value, axis: int) -> Value:
    name = "aten::softmax" if op_type == "Softmax" else "aten::log_softmax"
    if opset >= 13:
        return g.call(name, x, axis)
    return g.reshape(g.call(name, g.flatten(x, axis), -1), x.shape)


@_form(*(f"Reduce{name}" for name in "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split()))
def _reduce(op_type: str, g: GraphContext, opset: int, count: int, x: Value, axes: Any = None, **flags: int) -> Any:
    if not (chosen := _ints(axes)) and flags.get("noop_with_empty_axes"):
        return x if op_type.removeprefix("Reduce") in ("Sum", "Mean", "Max", "Min", "Prod") else None
    return g.reduce(op_type, x, [int(axis) for axis in chosen or range(x.rank)], bool(flags["keepdims"]))


@_form("Squeeze")
def _squeeze(g: GraphContext, opset: int, count: int, x: Value, axes: Any = None) -> Value:
    return g.op("Squeeze", x) if axes is None else g.squeeze(x, [int(axis) for axis in _ints(axes) or ()])


@_form("Unsqueeze")
def _unsqueeze(g: GraphContext, opset: int, count: int, x: Value, axes: Any) -> Value:
    return g.unsqueeze(x, [int(axis) for axis in _ints(axes) or ()])


@_form("Clip")
def _clip(g: GraphContext, opset: int, count: int, x: Value, min: Any = None, max: Any = None) -> Value:
    return g.clip(x, min, max)


@_form("Gather")
def _gather(g: GraphContext, opset: int, count: int, x: Value, index: Value, axis: int) -> Value:
    return g.gather(x, axis, g.wrap_index(index, x.shape[axis]) if g.opset < 11 else index)


@_form("Shape")
def _shape(g: GraphContext, opset: int, count: int, x: Value, start: int = 0, end: int | None = None) -> Value:
    return g.tensor(list(x.shape[start:end]), torch.int64)


@_form("Slice")
def _slice(
    g: GraphContext, opset: int, count: int, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value | None:
    if min(opset, g.opset) >= 11:
        return None
    starts, ends, axes, steps = map(_ints, (starts, ends, axes, steps))
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        x = g.slice(x, int(axis), start, end, step)
    return x


@_form("Split")
def _split(g: GraphContext, opset: int, count: int, x: Value, split: Any = None, *, axis: int, **_: int) -> list[Value]:
    each = (x.shape[axis] + count - 1) // count
    return g.split(x, _ints(split) or [*[each] * (count - 1), x.shape[axis] - each * (count - 1)], axis)
