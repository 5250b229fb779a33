"""Replacements for the functions in `torch.onnx.symbolic_helper`, under their names and with their parameters."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torch_onnx_legacy import symbolic_helper as ours
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import unwrapped
from torch_onnx_legacy.foreign import opset_functions
from torch_onnx_legacy.foreign.graph import ForeignGraph
from torch_onnx_legacy.foreign.values import ForeignValue

HELPERS: dict[str, Callable[..., Any]] = {
    "check_training_mode": ours.check_training_mode,
    "is_complex_value": lambda x: _dtype(x) is not None and _dtype(x).is_complex,
    "args_have_same_dtype": lambda args: len({_dtype(arg) for arg in args}) <= 1,
    "_node_get": lambda node, key: node[key],
    "_is_value": lambda x: isinstance(x, ForeignValue),
    "_is_none": lambda x: unwrapped(x) is None,
    "_is_constant": lambda value: not isinstance(value, ForeignValue) or value.node().kind().endswith("::Constant"),
    "_is_onnx_constant": lambda value: value.node().kind() == "onnx::Constant",
    "_is_tensor": lambda x: x.type().kind() == "TensorType",
    "_is_list": lambda x: x.is_list(),
    "_is_packed_list": lambda list_value: isinstance(list_value, ForeignValue) and list_value.is_list(),
    "_is_tensor_list": lambda x: x.is_list() and any(isinstance(item, ours.Value) for item in x.native),
    "_is_scalar_list": lambda x: x.is_list() and not any(isinstance(item, ours.Value) for item in x.native),
    "_is_tuple_construct": lambda x: x.type().kind() == "TupleType",
    "_is_fp": lambda value: _dtype(value) is not None and _dtype(value).is_floating_point,
    "_is_bool": lambda value: _dtype(value) == torch.bool,
    "_is_split_static": lambda split_size_or_sizes, _outputs: (
        _outputs is not None and ours.is_constant(split_size_or_sizes)
    ),
    "_get_tensor_rank": lambda x: x.type().dim(),
    "_unpack_list": lambda list_value: ours.unpack_list(list_value),
    "_unpack_tuple": lambda tuple_value: tuple(ours.unpack_list(tuple_value)),
    "_unpack_quantized_tensor": lambda tuple_value: tuple(ours.unpack_list(tuple_value)),
    "_optional_input_placeholder_tensor": lambda g: g.op("prim::Constant"),
    "_generate_wrapped_number": lambda g, scalar: g.constant(scalar),
    "_maybe_cast_to_type": lambda g, value, jit_type: g.cast(value, jit_type.dtype()),
    "_size_helper": opset_functions.size,
    "_select_helper": lambda g, self, dim, index, apply_reshape=True: opset_functions.select(
        g, self, dim, g.tensor([index]) if apply_reshape and not index.rank else index
    ),
    "_slice_helper": opset_functions.slice_axes,
    "_squeeze_helper": lambda g, input, axes_i: opset_functions.change_axes(g, "Squeeze", input, axes_i),
    "_unsqueeze_helper": lambda g, input, axes_i: opset_functions.change_axes(g, "Unsqueeze", input, axes_i),
    "_numel_helper": opset_functions.numel,
    "_lt_helper": lambda g, input, other: opset_functions.call(g, "lt", [input, other]),
    "_flatten_helper": lambda g, input, start_dim, end_dim, dim: g.flatten(input, start_dim, end_dim),
    "_scatter_helper": lambda g, self, dim, index, src: opset_functions.call(g, "scatter", [self, dim, index, src]),
    "_unbind_helper": lambda g, self, dim, _outputs: opset_functions.call(g, "unbind", [self, dim], _outputs),
    "_max_helper": lambda g, self, dim_or_y=None, keepdim=None: opset_functions.call(
        g, "max", [self, dim_or_y, keepdim]
    ),
    "_min_helper": lambda g, self, dim_or_y=None, keepdim=None: opset_functions.call(
        g, "min", [self, dim_or_y, keepdim]
    ),
    "_sort_helper": lambda g, input, dim, descending=True, out=None: opset_functions.call(
        g, "sort", [input, dim, descending]
    ),
    "_topk_helper": lambda g, input, k, dim, largest=True, sorted=False, out=None: opset_functions.call(
        g, "topk", [input, k, dim, largest, True]
    ),
    "dequantize_helper": lambda g, qtensor, qdtype=None: ours.dequantize_helper(g, qtensor),
    "quantize_helper": ours.quantize_helper,
    "requantize_bias_helper": ours.requantize_bias_helper,
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "i": int,
    "f": float,
    "b": bool,
    "s": str,
    "t": lambda tensor: tensor,
    "is": lambda tensor: [int(item) for item in tensor.reshape(-1).tolist()],
    "fs": lambda tensor: [float(item) for item in tensor.reshape(-1).tolist()],
}


def _helper(function: Callable[..., Any]) -> Callable[..., Any]:
    HELPERS[function.__name__] = function
    return function


def _dtype(value: Any) -> Any:
    return value.type().dtype() if isinstance(value, ForeignValue) else getattr(value, "dtype", None)


def scalar_type_from_value(cls: Any, value: Any, default: Any = None) -> Any:
    """`JitScalarType.from_value`."""
    if isinstance(value, ForeignValue) and value.is_list():
        value = value.unpacked()[0]
    if (dtype := _dtype(value)) is not None:
        return cls.from_dtype(dtype)
    if default is None:
        refuse("Its symbolic asks for a dtype that is not known. Give a custom operator's result one with setType.")
    return default


@_helper
def _try_get_scalar_type(*args: Any) -> Any:
    dtype = next(filter(None, map(_dtype, args)), None)
    return None if dtype is None else torch.onnx.JitScalarType.from_dtype(dtype)


@_helper
def _parse_arg(value: Any, desc: str, arg_name: str | None = None, node_name: str | None = None) -> Any:
    if desc in ("v", "none") or not isinstance(value, ForeignValue):
        return value
    if desc not in _CONVERSIONS:
        raise TypeError(f"parse_args has no descriptor {desc!r}")
    return None if (fixed := value.fixed()) is None else _CONVERSIONS[desc](fixed)


@_helper
def _get_const(value: Any, desc: str, arg_name: str) -> Any:
    return _parse_arg(value, desc)


@_helper
def _maybe_get_const(value: Any, descriptor: str) -> Any:
    is_fixed = isinstance(value, ForeignValue) and value.node().kind() == "onnx::Constant"
    return _parse_arg(value, descriptor) if is_fixed else value


@_helper
def _maybe_get_scalar(value: Any) -> Any:
    fixed = _maybe_get_const(value, "t")
    return fixed if isinstance(fixed, torch.Tensor) and not fixed.dim() else value


@_helper
def _if_scalar_type_as(self: Any, tensor: Any) -> Any:
    return self.to(_dtype(tensor)) if isinstance(self, torch.Tensor) and _dtype(tensor) is not None else self


@_helper
def _get_tensor_sizes(x: ForeignValue, allow_nonstatic: bool = True) -> list[int | None] | None:
    return x.type().varyingSizes() if allow_nonstatic else x.type().sizes()


@_helper
def _get_tensor_dim_size(x: ForeignValue, dim: int) -> int | None:
    sizes = x.type().varyingSizes()
    return sizes[dim] if sizes else None


@_helper
def _unimplemented(op: str, msg: str, value: Any = None) -> NoReturn:
    refuse(f"Its symbolic does not support this use of {op}: {msg}")


@_helper
def _onnx_unsupported(op_name: str, value: Any = None) -> NoReturn:
    refuse(f"Its symbolic does not support {op_name}.")


@_helper
def _onnx_opset_unsupported(op_name: str, current_opset: int, supported_opset: int, value: Any = None) -> NoReturn:
    refuse(f"Its symbolic does not support {op_name} at opset {current_opset}.", since=supported_opset)


@_helper
def _onnx_opset_unsupported_detailed(
    op_name: str, current_opset: int, supported_opset: int, reason: str, value: Any = None
) -> NoReturn:
    refuse(f"Its symbolic does not support {op_name} at opset {current_opset}: {reason}", since=supported_opset)


@_helper
def _reshape_helper(g: ForeignGraph, input: Any, shape: Any, allowzero: int = 0) -> Any:
    return g.op("Reshape", input, shape, allowzero_i=1 if allowzero else None)


@_helper
def _reducesum_helper(
    g: ForeignGraph, input: Any, axes_i: Any = None, keepdims_i: Any = 1, noop_with_empty_axes_i: int = 0
) -> Any:
    axes = g.require_constant(axes_i)
    if not axes and noop_with_empty_axes_i:
        return input
    if g.opset >= 13:
        return g.op("ReduceSum", input, axes or None, keepdims_i=keepdims_i)
    return g.op("ReduceSum", input, axes_i=axes or None, keepdims_i=keepdims_i)


@_helper
def _interpolate_size_to_scales(g: ForeignGraph, input: Any, output_size: Any, dim: int) -> Any:
    """The factor for each of the `dim` axes of `input`."""
    wanted = [*input.shape[:2], *opset_functions.sizes_of(g.native, unwrapped(output_size))]
    return g.tensor(wanted, torch.float32) / g.tensor(list(input.shape), torch.float32)


@_helper
def _interpolate_get_scales_if_available(g: ForeignGraph, scales: Sequence[Any]) -> Any:
    first, *others = g.require_constant(scales)
    if first is None or first == -1:
        return None
    return g.constant([1.0, 1.0, *(first if isinstance(first, list) else [first, *others])], torch.float32)


@_helper
def _get_interpolate_attributes(g: ForeignGraph, mode: str, args: Sequence[Any]) -> tuple[Any, Any]:
    """The scales, if the call gave any, and `align_corners`."""
    if mode == "nearest":
        return _interpolate_get_scales_if_available(g, args), None
    return _interpolate_get_scales_if_available(g, args[1:]), args[0]
