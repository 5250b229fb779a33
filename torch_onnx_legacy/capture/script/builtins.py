"""Interprets the tensor operators that only TorchScript has, or that give no tensor: `size`, `item`, `tolist`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.capture.script import scalars, tensors
from torch_onnx_legacy.capture.script.lists import NEEDS_LENGTH, handles
from torch_onnx_legacy.capture.script.recording import Recording
from torch_onnx_legacy.capture.script.statements import Statement
from torch_onnx_legacy.capture.script.tensors import call, call_one
from torch_onnx_legacy.capture.script.values import List, Tensor, Varying, example_of, is_number
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import Var
from torch_onnx_legacy.tensors.dtypes import SCALAR_TYPES

aten = torch.ops.aten
_CLONE, _STACK, _TO = map(operator_of, (aten.clone.default, aten.stack.default, aten.to.dtype))
_ELEMENT_DTYPES = {"int": torch.int64, "bool": torch.bool, "complex": torch.complex64}

Builtin = Callable[..., Any]
"""(recording, statement, *arguments) -> the result, or NotImplemented for an overload that is an ordinary operator."""
BUILTINS: dict[str, Builtin] = {}

# What these tell of a tensor is the same for all inputs.
FIXED_FACTS = frozenset(
    [f"aten::{name}" for name in "dim is_floating_point is_complex is_signed element_size get_device".split()]
    + [f"aten::{name}" for name in "result_type is_conj is_neg is_inference is_leaf".split()]
    + [f"prim::{name}" for name in "dtype device layout requires_grad itemsize name grad".split()]
)


_builtin = functools.partial(handles, BUILTINS)


@_builtin("size sym_size prim::shape")
def _size(rec: Recording, _: Statement, x: Any, *axis: Any) -> Any:
    if is_number(x):
        return List([])
    return tensors.size(rec, x, *axis) if axis else List([tensors.size(rec, x, i) for i in range(x.example.dim())])


@_builtin("len")
def _len(rec: Recording, _: Statement, x: Any) -> Any:
    return tensors.size(rec, x, 0)


@_builtin("numel sym_numel")
def _numel(rec: Recording, _: Statement, x: Any) -> Any:
    return 1 if is_number(x) else rec.derive(numbers.NUMEL, [x], x.example.numel())


@_builtin("item Int Float Bool IntImplicit FloatImplicit ScalarImplicit is_nonzero _local_scalar_dense")
def _item(rec: Recording, statement: Statement, x: Any) -> Any:
    return scalars.converted(rec, tensors.item(rec, x), statement.types[0].kind())


@_builtin("prim::NumToTensor")
def _number_to_tensor(rec: Recording, _: Statement, number: Any) -> Any:
    tensor = scalars.as_tensor(rec, number)
    tensor.number = number if type(example_of(number)) is int else None
    return tensor


@_builtin("equal")
def _equal(rec: Recording, _: Statement, a: Tensor, b: Tensor) -> Any:
    """Flat, and cut to one length, so that tensors of any two shapes can be compared."""
    has_same_shape = scalars.compute(rec, "eq", [_size(rec, _, a), _size(rec, _, b)])
    count = rec.compute("min", _numel(rec, _, a), _numel(rec, _, b))
    flat = (call_one(rec, operator_of(aten.flatten.using_ints), x, 0, -1) for x in (a, b))
    cut = [call_one(rec, operator_of(aten.slice.Tensor), x, 0, 0, count, 1) for x in flat]
    return rec.compute("and", has_same_shape, _all(rec, call_one(rec, operator_of(aten.eq.Tensor), *cut)))


@_builtin("allclose")
def _allclose(rec: Recording, _: Statement, *args: Any) -> Any:
    return _all(rec, call_one(rec, operator_of(aten.isclose.default), *args))


def _all(rec: Recording, mask: Tensor) -> Any:
    return tensors.item(rec, call_one(rec, operator_of(aten.all.default), mask))


@_builtin("is_contiguous")
def _is_contiguous(rec: Recording, statement: Statement, x: Tensor, *layout: Any) -> Any:
    """As in a trace, it is the example's: code asks only to choose between ways that give the same values."""
    return statement.operator.run(example_of([x, *layout]))


@_builtin("to cpu cuda")
def _to(rec: Recording, statement: Statement, x: Tensor, *args: Any) -> Any:
    operator = statement.operator
    if operator.name == "aten::to" and not operator.overload.startswith("prim_"):
        return NotImplemented
    given = dict(zip((parameter.name for parameter in operator.parameters[1:]), args))
    dtype = x.example.dtype if given.get("dtype") is None else given["dtype"]
    result = call_one(rec, _TO, x, dtype, False, given.get("copy", False), None)
    result.example = result.example.to(given.get("device") if args else operator.name.removeprefix("aten::"))
    return result


@_builtin("prim::data")
def _data(rec: Recording, _: Statement, x: Tensor) -> Any:
    return call_one(rec, operator_of(aten.detach.default), x)


@_builtin("requires_grad_")
def _requires_grad(rec: Recording, _: Statement, x: Tensor, flag: Any) -> Any:
    return x


@_builtin("copy_")
def _copy(rec: Recording, statement: Statement, x: Tensor, source: Any, *rest: Any) -> Any:
    source = scalars.as_tensor(rec, source) if is_number(source) else source
    return call_one(rec, operator_of(aten.copy_.default), x, source, False)


@_builtin("tensor as_tensor")
def _tensor(rec: Recording, statement: Statement, data: Any, dtype: Any, device: Any, *_: Any) -> Any:
    if isinstance(data, Tensor):
        return data if dtype is None else call_one(rec, _TO, data, dtype, False, False, None)
    element = statement.node.inputsAt(0).type().str().replace("[]", "")
    dtype = _ELEMENT_DTYPES.get(element, torch.get_default_dtype()) if dtype is None else SCALAR_TYPES[dtype]
    return _from_numbers(rec, data, dtype, device)


def _from_numbers(rec: Recording, data: Any, dtype: torch.dtype, device: Any) -> Tensor:
    """`torch.tensor` of a number, or of nested lists of them."""

    def is_fixed(value: Any) -> bool:
        if isinstance(value, List):
            return not isinstance(value.read(), Varying) and all(map(is_fixed, value.read()))
        return not isinstance(value, Var)

    def build(value: Any) -> Tensor:
        if is_fixed(value):  # A copy, since each run of the statement makes a tensor of its own.
            return call_one(rec, _CLONE, rec.constant(torch.tensor(example_of(value), dtype=dtype)), None)
        if not isinstance(value, List):
            return scalars.as_tensor(rec, value, dtype)
        if isinstance(value.read(), Varying):
            return call_one(rec, _TO, scalars.as_vector(rec, value.read()), dtype, False, True, None)
        return call_one(rec, _STACK, List([build(item) for item in value.read()]), 0)

    result = build(data)
    result.example = result.example.to(device)
    return result


@_builtin("prim::tolist")
def _to_list(rec: Recording, statement: Statement, x: Tensor, *_: Any) -> Any:
    if x.example.dim() == 0:
        return tensors.item(rec, x)
    dtype = torch.float64 if x.example.is_floating_point() else torch.bool if x.example.dtype == torch.bool else None
    exact = call_one(rec, _TO, x, dtype or torch.int64, False, True, None)
    [rows] = call(rec, operator_of(aten.unbind.int), [exact, 0], ["ListType"])
    if isinstance(content := rows.read(), Varying) and x.example.dim() == 1:
        return List(Varying(content.var, [row.item() for row in content.examples], content.sample.item()))
    return List([_to_list(rec, statement, row) for row in rec.items(rows, NEEDS_LENGTH)])


@_builtin("prim::ConstantChunk")
def _constant_chunk(rec: Recording, statement: Statement, x: Tensor) -> Any:
    count, axis = statement.node.i("chunks"), statement.node.i("dim")
    pieces = call(rec, operator_of(aten.chunk.default), [x, count, axis], ["ListType"], count)[0].read()
    return tuple(pieces) if count > 1 else pieces[0]


@_builtin("__interpolate __upsample")
def _interpolate(
    rec: Recording, _: Statement, x: Tensor, size: Any, scale: Any, mode: str, corners: Any = None, *more: Any
) -> Any:
    """The form that `F.interpolate` has in archives from before it was itself scripted."""
    count = x.example.dim() - 2
    size, scale = (List([given] * count) if is_number(given) else given for given in (size, scale))
    if size is None and (mode == "area" or not more or more[0] is not False):
        lengths = (rec.compute("mul", tensors.size(rec, x, 2 + i), factor) for i, factor in enumerate(scale.read()))
        size, scale = List([rec.compute("floor", length) for length in lengths]), None
    if mode == "area":
        return call_one(rec, operator_of(getattr(aten, f"adaptive_avg_pool{count}d").default), x, size)
    operator = operator_of(getattr(aten, f"upsample_{mode}{count}d").vec)
    return call_one(rec, operator, x, size, *([] if mode == "nearest" else [bool(corners)]), scale)
