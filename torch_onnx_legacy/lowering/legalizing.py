"""Finds another form for a node that cannot be written as it is, or says why there is none."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torch_onnx_legacy.builder.refusal import Refusal, refuse
from torch_onnx_legacy.builder.schemas import Binding, Schema
from torch_onnx_legacy.builder.shape_inference import Call, infer_shapes
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering import eager_folding, equivalents
from torch_onnx_legacy.lowering.substitutes import substitute
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import TO_ONNX, dtype_name

_DEEPEST = 10  # Forms within forms. The search for one would otherwise take exponential time to fail.


class _Circular(Refusal):
    """A form leads back to the operator that it is for."""


class _RuledOut(Refusal):
    def __init__(self, reason: str, obstacle: str) -> None:
        super().__init__(reason)
        self.obstacle = obstacle


def rewrite(g: Any, op_type: str, schema: Schema | None, binding: Binding | None, call: Call) -> Sequence[Value]:
    inputs, attributes, count = call
    key = op_type, tuple(None if x is None else x.dtype for x in inputs)
    if key in g.rewriting or len(g.rewriting) >= _DEEPEST:
        raise _Circular(f"Every other form of {op_type} leads back to an operator that the file cannot have.")
    for dtype in filter(None, key[1]):
        g.check_dtype(dtype)
    forms: list[Callable[[], Any]] = [lambda: equivalents.REWRITES.get(op_type, _nothing)(g, *inputs, **attributes)]
    if schema and binding and g.options.permits(op_type):
        forms.append(lambda: _in_other_dtypes(g, schema, binding, call))
    if g.options.target or g.options.avoid_ops:
        forms.insert(0, lambda: eager_folding.fold(g, op_type, inputs, attributes))
        forms.append(lambda: substitute(g, op_type, inputs, attributes))
    refusals = []
    g.rewriting.append(key)
    try:
        for form in forms:
            try:
                results = form()
            except Refusal as refusal:
                refusals.append(refusal)
                continue
            if results is not None and len(results := [results] if isinstance(results, Value) else results) == count:
                return results if g.has(op_type) or schema is None else _with_shapes(g, schema, call, results)
    finally:
        g.rewriting.pop()
    _give_up(g, op_type, schema, binding, refusals)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _with_shapes(g: Any, schema: Schema, call: Call, results: Sequence[Value]) -> Sequence[Value]:
    """The operator's own rule often knows more than the steps of its substitute."""
    shapes = infer_shapes(schema, call, lambda: attrs.to_ir(call.attributes))
    return [result if shape is None else g.assume_shape(result, shape) for result, shape in zip(results, shapes)]


def _in_other_dtypes(g: Any, schema: Schema, binding: Binding, call: Call) -> Sequence[Value] | None:
    other = {variable: _other_dtype(schema, binding, variable, call) for variable in binding.gaps}
    if None in other.values():
        return None
    converted = [_cast(g, x, other.get(schema.input_variable(index))) for index, x in enumerate(call.inputs)]
    results = g.node(schema.op_type, converted, call.attributes, call.outputs)
    variables = map(schema.output_variable, range(call.outputs))
    return [_cast(g, x, binding.dtypes[v] if v in other else None) for x, v in zip(results, variables)]


def _other_dtype(schema: Schema, binding: Binding, variable: str, call: Call) -> torch.dtype | None:
    if variable == "Tind" and binding.dtypes[variable] == torch.int64 and torch.int32 in schema.runnable[variable]:
        indices = [
            x for index, x in enumerate(call.inputs) if x is not None and schema.input_variable(index) == variable
        ]
        # A fixed index beyond int32 is the open end of a slice, for which int32's own limit does as well.
        return torch.int32 if all(x.const is not None for x in indices) else None
    return equivalents.wider_dtype(schema, variable, binding.dtypes[variable])


def _cast(g: Any, x: Any, dtype: torch.dtype | None) -> Any:
    if x is None or dtype is None:
        return x
    if x.const is not None and (x.dtype, dtype) == (torch.int64, torch.int32):
        return g.constant(x.const.clamp(-(2**31), 2**31 - 1), dtype)
    return g.node("Cast", [x], {"to": int(TO_ONNX[dtype])}, 1)[0]


def _give_up(g: Any, op_type: str, schema: Schema | None, binding: Binding | None, refusals: list[Refusal]) -> NoReturn:
    inner = next((refusal for refusal in refusals if not isinstance(refusal, _Circular)), None)
    if schema and not g.options.permits(op_type):
        why = "which is in avoid_ops" if op_type in g.options.avoid_ops else f"which {g.options.target.name} lacks"
        obstacle = f"{op_type}, {why}"
        if isinstance(inner, _RuledOut):
            raise _RuledOut(f"It needs {obstacle}. Its exact form in other operators needs {inner.obstacle}.", obstacle)
        more = f" Its other form fails too: {inner.reason}" if inner else " No other operators give the same result."
        raise _RuledOut(f"It needs {obstacle}.{more}", obstacle)
    if inner is not None:
        raise inner
    if schema is None or binding is None:
        refuse(f"ONNX has no {op_type} operator at this opset.")
    variable = min(binding.gaps, key=lambda v: equivalents.wider_dtype(schema, v, binding.dtypes[v]) is not None)
    dtype = binding.dtypes[variable]
    if dtype in schema.allowed[variable]:
        runtime = g.options.target.name if g.options.target else "ONNX Runtime"
        problem = f"{runtime} has no {dtype_name(dtype)} kernel for {op_type}"
    else:
        problem = f"{op_type} takes no {dtype_name(dtype)} tensors at this opset"
    advice = "Export model.float() with float32 inputs." if dtype.is_floating_point else "Cast to float32 first."
    refuse(f"{problem}, and no other type gives the same result. {advice if dtype != torch.float32 else ''}".strip())
