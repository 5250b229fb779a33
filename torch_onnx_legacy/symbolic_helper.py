"""What a symbolic function needs besides its `g`. `docs/adding-an-operator.md` shows them in use."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.dims import Dim
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Number, Value, Wrapper, unwrapped
from torch_onnx_legacy.errors import ExportWarning, InvalidArgumentError
from torch_onnx_legacy.lowering.compound import Quantized
from torch_onnx_legacy.lowering.context import CURRENT, GraphContext
from torch_onnx_legacy.lowering.promotion import common, floating
from torch_onnx_legacy.lowering.registry import symbolic
from torch_onnx_legacy.options.settings import TrainingMode
from torch_onnx_legacy.tensors import dtypes

__all__ = [
    "GraphContext",
    "Value",
    "args_have_same_dtype",
    "cast_pytorch_to_onnx",
    "check_training_mode",
    "common",
    "constant_of",
    "dequantize_helper",
    "dtype_of",
    "floating",
    "is_complex_value",
    "is_constant",
    "parse_args",
    "pytorch_name_to_type",
    "quantize_helper",
    "quantized_args",
    "rank_of",
    "refuse",
    "requantize_bias_helper",
    "require_opset",
    "scalar_name_to_pytorch",
    "scalar_type_to_onnx",
    "scalar_type_to_pytorch_type",
    "sizes_of",
    "symbolic",
    "unpack_list",
]

F = TypeVar("F", bound=Callable[..., Any])
_SCALAR_TYPE_NUMBERS = {dtype: number for number, dtype in dtypes.SCALAR_TYPES.items()}

# Each type's name in TorchScript, its name in C++, and the type in which a file holds it.
_TYPES = {
    torch.uint8: ("Byte", "uint8_t", ir.DataType.UINT8),
    torch.int8: ("Char", "int8_t", ir.DataType.INT8),
    torch.int16: ("Short", "int16_t", ir.DataType.INT16),
    torch.int32: ("Int", "int", ir.DataType.INT32),
    torch.int64: ("Long", "int64_t", ir.DataType.INT64),
    torch.float16: ("Half", "half", ir.DataType.FLOAT16),
    torch.float32: ("Float", "float", ir.DataType.FLOAT),
    torch.float64: ("Double", "double", ir.DataType.DOUBLE),
    torch.complex64: ("ComplexFloat", "complex64", ir.DataType.COMPLEX64),
    torch.complex128: ("ComplexDouble", "complex128", ir.DataType.COMPLEX128),
    torch.bool: ("Bool", "bool", ir.DataType.BOOL),
    torch.qint8: ("QInt8", "qint8", ir.DataType.INT8),
    torch.quint8: ("QUInt8", "quint8", ir.DataType.UINT8),
    torch.qint32: ("QInt32", "qint32", ir.DataType.INT32),
    torch.bfloat16: ("BFloat16", "bfloat16", ir.DataType.BFLOAT16),
}
cast_pytorch_to_onnx = {name: code for name, _, code in _TYPES.values() if name[0] != "Q"}
cast_pytorch_to_onnx["Undefined"] = ir.DataType.UNDEFINED
scalar_name_to_pytorch = {c_name: name for name, c_name, _ in _TYPES.values()}
pytorch_name_to_type = {name: dtype for dtype, (name, _, _) in _TYPES.items()}
# These two go by the number that TorchScript has for each type.
scalar_type_to_pytorch_type = list(dtypes.SCALAR_TYPES.values())[: _SCALAR_TYPE_NUMBERS[torch.bfloat16] + 1]
scalar_type_to_onnx = [_TYPES[t][2] if t in _TYPES else ir.DataType.UNDEFINED for t in scalar_type_to_pytorch_type]


def _as_value(g: GraphContext, arg: Any) -> Any:
    return g.tensor(arg) if isinstance(arg, SCALAR_TYPES) else arg


def _as_one(convert: Callable[[Any], Any], g: GraphContext, arg: Any) -> Any:
    fixed = g.require_constant(arg)
    while isinstance(fixed, list) and len(fixed) == 1:
        fixed = fixed[0]
    return convert(_SCALAR_TYPE_NUMBERS[fixed] if isinstance(fixed, torch.dtype) else fixed)


def _as_list(convert: Callable[[Any], Any], g: GraphContext, arg: Any) -> list[Any]:
    fixed = g.require_constant(arg)
    return [convert(item) for item in (fixed if isinstance(fixed, list) else [fixed])]


def _as_tensor(g: GraphContext, arg: Any) -> torch.Tensor:
    if (tensor := g.tensor(arg).const) is None:
        refuse("It needs a tensor that is fixed at export, but this one is a weight or is known only at run time.")
    return tensor


_PARSERS: dict[str, Callable[[GraphContext, Any], Any]] = {
    "v": _as_value,
    "i": functools.partial(_as_one, int),
    "f": functools.partial(_as_one, float),
    "b": functools.partial(_as_one, bool),
    "s": functools.partial(_as_one, str),
    "is": functools.partial(_as_list, int),
    "fs": functools.partial(_as_list, float),
    "t": _as_tensor,
    "dtype": lambda g, arg: arg if isinstance(arg, torch.dtype) else dtypes.SCALAR_TYPES[g.require_constant(arg)],
    "none": lambda g, arg: arg,
}


def _argument_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def parse_args(*descriptors: str) -> Callable[[F], F]:
    """Convert a symbolic's arguments after `g`, or refuse the operator if one that must be fixed is not.

    `v` is a graph value; `i`, `f`, `b` and `s` are a fixed int, float, bool and string; `is` and `fs` are lists of
    fixed ints and floats; `t` is a fixed `torch.Tensor`; `dtype` is a `torch.dtype`; `none` leaves the argument
    alone. None always stays None.
    """
    if unknown := [descriptor for descriptor in descriptors if descriptor not in _PARSERS]:
        raise InvalidArgumentError(f"parse_args has no descriptor {unknown[0]!r}. It has: {' '.join(_PARSERS)}.")
    parsers = [_PARSERS[descriptor] for descriptor in descriptors]

    def decorate(function: F) -> F:
        by_name = dict(zip(_argument_names(function), parsers))

        @functools.wraps(function)
        def wrapper(g: GraphContext, *args: Any, **kwargs: Any) -> Any:
            if isinstance(g, Wrapper):
                args = tuple(None if unwrapped(arg) is None else arg for arg in args)
            parsed = [None if arg is None else parse(g, arg) for parse, arg in zip(parsers, args)]
            named = {k: by_name[k](g, arg) if k in by_name and arg is not None else arg for k, arg in kwargs.items()}
            return function(g, *parsed, *args[len(parsers) :], **named)

        return cast(F, wrapper)

    return decorate


def quantized_args(
    *is_quantized: bool, scale: float | None = None, zero_point: int | None = None, quantize_output: bool = True
) -> Callable[[F], F]:
    """Let a float symbolic take quantized tensors, and lists of them, for the arguments marked True.

    It gets them dequantized, and its float results are quantized again: with `scale` and `zero_point` if given, else
    as the first quantized argument is. With `quantize_output=False` they stay float. A call without quantized
    arguments is not changed.
    """

    def decorate(function: F) -> F:
        by_name = dict(zip(_argument_names(function), is_quantized))

        @functools.wraps(function)
        def wrapper(g: GraphContext, *args: Any, **kwargs: Any) -> Any:
            seen: list[Quantized] = []

            def dequantized(arg: Any) -> Any:
                if isinstance(plain := unwrapped(arg), list):
                    return [dequantized(item) for item in unpack_list(arg)]
                if not isinstance(plain, Quantized):
                    return arg
                seen.append(plain)
                return g.dequantize(arg)

            def quantized(result: Any) -> Any:
                if isinstance(result, (list, tuple)):
                    return [quantized(item) for item in result]
                if not isinstance(unwrapped(result), Value) or not result.is_floating:
                    return result
                like = seen[0]
                if like.axis is not None and None in (scale, zero_point):
                    refuse("Its input is quantized per channel, and its result has no such grid. Dequantize first.")
                grid = like.scale if scale is None else scale, like.zero_point if zero_point is None else zero_point
                return g.quantize(result, *grid, dtype=like.integers.dtype)

            marked = [dequantized(arg) if is_marked else arg for is_marked, arg in zip(is_quantized, args)]
            named = {name: dequantized(arg) if by_name.get(name) else arg for name, arg in kwargs.items()}
            result = function(g, *marked, *args[len(is_quantized) :], **named)
            return quantized(result) if seen and quantize_output else result

        wrapper.takes_quantized = True  # type: ignore[attr-defined]
        return cast(F, wrapper)

    return decorate


def quantize_helper(g: GraphContext, tensor: Value, scale: Any, zero_point: Any, axis: Any = None) -> Quantized:
    """`tensor` quantized: to int8 if `zero_point` is a tensor of that dtype, otherwise to uint8."""
    dtype = torch.int8 if getattr(zero_point, "dtype", None) == torch.int8 else torch.uint8
    return g.quantize(tensor, scale, zero_point, g.require_constant(axis), dtype)


def dequantize_helper(g: GraphContext, qtensor: Quantized) -> tuple[Value, Value, Value, int | None]:
    """The tensor in float32, its scale, its zero point, and their axis if it is quantized per channel."""
    return g.dequantize(qtensor), qtensor.scale, qtensor.zero_point, qtensor.axis


def requantize_bias_helper(
    g: GraphContext, bias: Value, input_scale: Any, weight_scale: Any, axis: Any = None
) -> Quantized:
    """A float bias as int32, in units of the products of a quantized input and a quantized weight."""
    scale = g.cast(g.settled(input_scale), torch.float32) * g.cast(g.settled(weight_scale), torch.float32)
    units = g.cast(g.op("Round", g.cast(bias, torch.float32) / scale), torch.int32)
    return g.quantized(units, scale, g.full(scale.shape, 0, torch.int32), None if scale.numel == 1 else 0)


def rank_of(value: Value) -> int | None:
    """The number of axes, or None if it is known only at run time."""
    return value.rank if value.has_rank else None


def sizes_of(value: Value) -> list[int | None] | None:
    """The static sizes, with None for a dynamic one. `value.shape` has the dynamic ones too, as symbols."""
    return [size if isinstance(size, int) else None for size in value.shape] if value.has_rank else None


def dtype_of(value: Value) -> torch.dtype:
    return value.dtype


def is_complex_value(value: Any) -> bool:
    return isinstance(value, complex) or getattr(value, "dtype", torch.bool).is_complex


def args_have_same_dtype(args: Sequence[Value]) -> bool:
    return len({arg.dtype for arg in args}) <= 1


def is_constant(arg: Any) -> bool:
    """Whether the export fixes this argument. A weight is not fixed: the file's user may replace it."""
    if isinstance(arg := unwrapped(arg), (list, tuple)):
        return all(map(is_constant, arg))
    return arg.const is not None if isinstance(arg, Value) else not isinstance(arg, (Dim, Number))


def constant_of(arg: Any) -> Any:
    """The argument's `torch.Tensor` or Python value if the export fixes it, otherwise None."""
    if not is_constant(arg):
        return None
    if isinstance(arg := unwrapped(arg), (list, tuple)):
        return [constant_of(item) for item in arg]
    return arg.const if isinstance(arg, Value) else arg


def unpack_list(arg: Any) -> list[Any]:
    """The items of a list argument."""
    if isinstance(arg, Wrapper):
        return arg.unpacked()
    if not isinstance(arg, (list, tuple)):
        refuse("It needs a list whose length is fixed at export.")
    return list(arg)


def require_opset(g: GraphContext, since: int, feature: str) -> None:
    """Refuse the operator below the opset `since`, which the error then names."""
    if g.opset < since:
        refuse(f"{feature} has no exact form at opset {g.opset}.", since=since)


def check_training_mode(op_train_mode: int, op_name: str) -> None:
    """Warn if an operator's `training` flag is not the mode that the export asked for."""
    wanted = g.options.training if (g := CURRENT.get()) else TrainingMode.PRESERVE
    if wanted is not TrainingMode.PRESERVE and bool(op_train_mode) != (wanted is TrainingMode.TRAINING):
        mode = "training" if op_train_mode else "evaluation"
        message = f"{op_name} runs in {mode} mode although the export's mode is {wanted.name}, and is exported so."
        warnings.warn(message, ExportWarning, stacklevel=2)
