"""Replacements for the functions in `torch.onnx.symbolic_opset9` and its successors.

Most are named after an ATen operator and take its arguments, so `symbolic_opset9.relu(g, x)` lowers `aten::relu`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims, unchecked
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Value, known_ints, python_type, unwrapped
from torch_onnx_legacy.capture import synonyms
from torch_onnx_legacy.capture.schemas import decode_enums, operator_of, schema_of, schemas_named
from torch_onnx_legacy.foreign.graph import ForeignGraph
from torch_onnx_legacy.foreign.values import ForeignValue, wrap_tensors
from torch_onnx_legacy.lowering import verbatim
from torch_onnx_legacy.lowering.compound import Compound
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.dispatch import lower_call
from torch_onnx_legacy.source.graph import Node, Parameter, Var

_OPERATOR_NAMES = {"_any": "any", "_all": "all", **{f"__{name}_": f"__{name}__" for name in ("and", "or", "xor")}}


class _Misfit(Exception):
    """An argument is of a kind that this overload does not take."""


def replacement(name: str, signature: inspect.Signature | None) -> Callable[..., Any] | None:
    """`signature` is that of torch's function, whose parameters a caller may name."""
    if name in _OWN_FORMS:
        return _OWN_FORMS[name]
    name = _OPERATOR_NAMES.get(name, name)
    if not schemas_named(f"aten::{name}"):
        return None

    def function(g: ForeignGraph, /, *args: Any, _outputs: int | None = None, **kwargs: Any) -> Any:
        if signature is not None:
            bound = signature.bind(g, *args, **kwargs)
            bound.apply_defaults()
            _outputs, args = bound.arguments.pop("_outputs", None) or _outputs, bound.args[1:]
        elif kwargs:
            refuse(f"Its symbolic passes {min(kwargs)} to {name} by name. Pass it by position.")
        return call(g, name, args, _outputs)

    return function


def call(graph: ForeignGraph, name: str, args: Sequence[Any], count: int | None = None) -> Any:
    """`aten::<name>`, in the overload that fits best. `count` is the number of results, if they are a list."""
    g, given = graph.native, [_plain(graph.native, arg) for arg in unwrapped(args)]
    if any(map(unchecked.is_untyped, given)):
        refuse(f"Its symbolic calls {name} on a custom operator's result. Give that a type with setType first.")
    packet, fits = getattr(torch.ops.aten, name), []
    for overload in map(functools.partial(getattr, packet), packet.overloads()):
        if not schema_of(overload).is_mutable and "Tensor" in str(schema_of(overload)):
            try:
                fits.append((*_bound(g, overload, given), overload))
            except _Misfit:
                continue
    if not fits:
        refuse(f"Its symbolic calls {name} with {given}, which fit no overload of aten::{name}.")
    _, bound, overload = min(fits, key=lambda fit: fit[0])
    operator, bound = synonyms.rename(operator_of(overload), decode_enums(operator_of(overload), bound))
    if operator.returns_list and not (count := count or len(verbatim.on_meta_device(operator, bound) or ())):
        refuse(f"Its symbolic calls {name} without _outputs, the number of results.")
    outputs = [Var() for _ in range(count if count and operator.returns_list else len(schema_of(overload).returns))]
    source = graph.original_node.source
    results = lower_call(g, Node(operator, bound, outputs, source.scope, source.stack), bound, graph.fallback)
    wrapped = [ForeignValue(g, result) for result in results]
    return wrapped if operator.returns_list else wrapped[0] if len(wrapped) == 1 else tuple(wrapped)


def _plain(g: GraphContext, arg: Any) -> Any:
    if isinstance(arg, (list, tuple)):
        return [_plain(g, item) for item in arg]
    return g.constant(arg) if isinstance(arg, torch.Tensor) else arg


def _bound(g: GraphContext, overload: Any, given: list[Any]) -> tuple[tuple[int, int], list[Any]]:
    """How badly the arguments fit, by their kinds and then by their number, and all of them in the schema's order."""
    arguments, parameters = schema_of(overload).arguments, operator_of(overload).parameters
    if any(arg is not None and arg is not False for arg in given[len(arguments) :]):
        raise _Misfit
    bound, changes = [], 0
    for position, (argument, parameter) in enumerate(zip(arguments, parameters)):
        if (arg := given[position] if position < len(given) else None) is not None:
            bound.append(_converted(g, parameter, arg))
            changes += isinstance(arg, (Value, Compound)) != (parameter.type == "Tensor")
            changes += isinstance(arg, bool) != (parameter.type == "bool")
        elif argument.has_default_value() or str(argument.type).startswith("Optional"):
            bound.append(argument.default_value)
        else:
            raise _Misfit
    return (changes, abs(len(given) - len(arguments))), bound


def _converted(g: GraphContext, parameter: Parameter, arg: Any) -> Any:
    kind = parameter.type
    if kind in ("Device", "Layout", "MemoryFormat"):
        return _fitting(None, isinstance(arg, (torch.device, str)) == (kind == "Device"))
    if kind.startswith("List") and "Tensor" in kind:
        return _fitting(arg, isinstance(arg, list))
    if kind == "Tensor":
        return _fitting(arg, isinstance(arg, (Value, Compound, *SCALAR_TYPES)))
    if kind == "str":
        return _fitting(arg, isinstance(arg, str))
    if kind.startswith("List"):
        _fitting(arg, "str" not in kind and isinstance(arg, (list, Value, int, Dim)))
        return sizes_of(g, arg) if "int" in kind.lower() else g.require_constant(arg)
    if isinstance(arg, Value):
        arg = g.as_scalar(_fitting(arg, arg.has_rank and arg.numel == 1))
    _fitting(arg, isinstance(arg, (torch.dtype, *SCALAR_TYPES)))
    if kind in ("int", "SymInt", "ScalarType"):
        return _fitting(arg, isinstance(arg, torch.dtype) or python_type(arg) is not float)
    return bool(arg) if kind == "bool" and isinstance(arg, int) else arg


def _fitting(arg: Any, fits: bool) -> Any:
    if not fits:
        raise _Misfit
    return arg


def sizes_of(g: GraphContext, arg: Any) -> list[Size]:
    """A list of sizes, from one, from a list, or from a vector of the graph."""
    if isinstance(arg, (list, tuple)):
        return [size for item in arg for size in sizes_of(g, item)]
    if not isinstance(arg := _plain(g, arg), Value):
        return [arg]
    if (known := known_ints(arg)) is not None:
        return list(known)
    if arg.is_floating or arg.rank > 1:
        raise _Misfit
    return [g.as_size(g.gather(arg, 0, i)) for i in range(arg.shape[0])] if arg.rank else [g.as_size(arg)]


# The functions below also take tensors of unknown rank, and arguments that the ATen operator would not.


def size(g: ForeignGraph, self: Any, dim: Any = None) -> Any:
    if dim is None:
        return g.op("Shape", self)
    if self.has_rank and isinstance(axis := sizes_of(g.native, unwrapped(dim))[0], int):
        return g.tensor(self.shape[axis])
    return g.op("Gather", g.op("Shape", self), g.tensor(dim), axis_i=0)


def numel(g: ForeignGraph, self: Any) -> Any:
    return g.tensor(self.numel) if self.has_rank else g.op("Size", self)


def select(g: ForeignGraph, self: Any, dim: Any, index: Any) -> Any:
    """An index that is a vector keeps the axis."""
    return g.gather(self, int(dim), index) if _is_known(self) else g.op("Gather", self, g.tensor(index), axis_i=dim)


def squeeze(g: ForeignGraph, self: Any, dim: Any = None) -> Any:
    """A size that only the run can tell is taken to be 1."""
    if dim is None:
        return call(g, "squeeze", [self]) if _is_known(self) else g.op("Squeeze", self)
    axes = [int(axis) for axis in sizes_of(g.native, unwrapped(dim))]
    if _is_known(self) and (not self.rank or all(dims.example(self.shape[axis]) is not None for axis in axes)):
        return call(g, "squeeze", [self, axes[0] if len(axes) == 1 else axes])
    return change_axes(g, "Squeeze", self, axes)


def change_axes(graph: ForeignGraph, op_type: str, value: Any, axes: Any) -> Any:
    """Squeeze or Unsqueeze."""
    g = graph.native
    x, fixed = g.tensor(unwrapped(value)), [int(axis) for axis in sizes_of(g, unwrapped(axes))]
    if _is_known(x):
        return wrap_tensors(g, (g.squeeze if op_type == "Squeeze" else g.unsqueeze)(x, fixed))
    return wrap_tensors(g, g.versioned(op_type, x, {"axes_i": fixed}))


def slice_axes(
    g: ForeignGraph, input: Any, axes: Any, starts: Any, ends: Any, steps: Any = None, dynamic_slice: bool = False
) -> Any:
    axes, starts, ends = (sizes_of(g.native, unwrapped(arg)) for arg in (axes, starts, ends))
    steps = None if unwrapped(steps) is None else sizes_of(g.native, unwrapped(steps))
    if not _is_known(input):
        operands = {"starts_i": starts, "ends_i": ends, "axes_i": axes, "steps_i": steps}
        return wrap_tensors(g.native, g.native.versioned("Slice", input.native, operands))
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes)):
        input = g.slice(input, axis, start, end, step)
    return input


def _reshape(g: ForeignGraph, self: Any, shape: Any = None, size: Any = None) -> Any:
    shape = size if shape is None else shape
    has_length = not isinstance(vector := unwrapped(shape), Value) or (vector.has_rank and dims.is_static(vector.shape))
    return call(g, "reshape", [self, shape]) if _is_known(self) and has_length else g.op("Reshape", self, shape)


def _is_known(value: Any) -> bool:
    return value.has_rank and value.dtype is not None


_OWN_FORMS: dict[str, Callable[..., Any]] = {
    "size": size,
    "numel": numel,
    "select": select,
    "squeeze": squeeze,
    "unsqueeze": lambda g, self, dim: change_axes(g, "Unsqueeze", self, [dim]),
    "reshape": _reshape,
    "view": _reshape,
    "_slice": slice_axes,
    "_shape_as_tensor": lambda g, input: g.op("Shape", input),
    "_reshape_from_tensor": lambda g, input, shape: _reshape(g, input, shape),
    "dim": lambda g, self: g.tensor(self.rank),
    "item": lambda g, self: self,
    "unused": lambda g: g.op("prim::Constant"),
}
