"""The `g` that a symbolic written for `torch.onnx` gets: `g.op`, `g.at` and `g.onnxscript_op` on our builder."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch

from torch_onnx_legacy.builder import unchecked
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import Schema, schema_at
from torch_onnx_legacy.builder.values import Value, Wrapper, unwrapped
from torch_onnx_legacy.foreign.values import ForeignType, ForeignValue, unsupported, wrap_tensors
from torch_onnx_legacy.ir.parsing import parse_function
from torch_onnx_legacy.lowering import verbatim
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.dispatch import Fallback
from torch_onnx_legacy.lowering.promotion import common
from torch_onnx_legacy.options.settings import OperatorExportTypes
from torch_onnx_legacy.source.graph import FunctionCall, Node, Var
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, is_plain

# The built-in exporter casts these operators' inputs to one dtype afterwards, and its symbolics count on that.
_PROMOTED_FROM = {
    **dict.fromkeys("Add Sub Mul Div Mod Pow Min Max Concat MatMul Gemm Conv ConvTranspose".split(), 0),
    **dict.fromkeys("Equal Less LessOrEqual Greater GreaterOrEqual".split(), 0),
    "Where": 1,
}


class ForeignGraph(Wrapper):
    """Any other attribute is passed on to our own `GraphContext`."""

    def __init__(self, g: GraphContext, node: Node, args: list[Any], fallback: Fallback) -> None:
        self.native, self.fallback = g, fallback
        self.original_node = OriginalNode(g, node, args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.native, name):
            raise unsupported(f"g.{name}")
        if not callable(member := getattr(self.native, name)):
            return member
        return lambda *args, **kwargs: wrap_tensors(
            self.native, member(*unwrapped(args), **{key: unwrapped(arg) for key, arg in kwargs.items()})
        )

    def op(self, opname: str, *raw_args: Any, outputs: int = 1, **kwargs: Any) -> Any:
        g, inputs = self.native, list(unwrapped(raw_args))
        name = opname.removeprefix("onnx::").removeprefix("ai.onnx::")
        kwargs.pop("inplace", None)
        if name in ("prim::Constant", "prim::ListConstruct") and not kwargs:
            return ForeignValue(g, inputs if name == "prim::ListConstruct" else None)
        if name == "Constant":
            return ForeignValue(g, self._constant(kwargs))
        if name in ("If", "Loop", "Scan"):
            refuse(
                f"Its symbolic builds {name}, but a symbolic cannot build subgraphs. Script the control flow instead."
            )
        if not isinstance(outputs, int) or outputs < 1:
            raise TypeError(f"outputs must be a positive number, not {outputs!r}")
        attributes = attrs.parse({key: self._attribute(key, value) for key, value in kwargs.items()})
        if "::" in name or not onnx.defs.has(name):
            if "::" not in name and g.options.operator_export_type is OperatorExportTypes.ONNX:
                refuse(
                    f"Its symbolic builds {name}, which is no operator of ONNX. Give it a domain, as in "
                    f"'vendor::{name}', or pass operator_export_type=OperatorExportTypes.ONNX_FALLTHROUGH."
                )
            tensors = [g.constant(x) if isinstance(x, torch.Tensor) else verbatim.as_input(g, x) for x in inputs]
            results: Any = unchecked.emit(g, name, tensors, attributes, outputs)
        elif (schema := schema_at(name, g.opset)) and not schema.allowed[schema.outputs[0]]:  # Such as a sequence.
            results = unchecked.emit(g, name, [*map(g.tensor, inputs)], _as_specified(schema, attributes), outputs)
        else:
            results = g.node(name, self._promoted(name, inputs), _as_specified(schema, attributes), outputs)
        return wrap_tensors(g, results[0] if outputs == 1 else tuple(results))

    def aten_op(self, operator: str, *args: Any, overload_name: str = "", **kwargs: Any) -> Any:
        return self.op("aten::ATen", *args, operator_s=operator, overload_name_s=overload_name, **kwargs)

    at = aten_op

    def onnxscript_op(self, onnx_fn: Any, *raw_args: Any, outputs: int = 1, **kwargs: Any) -> Any:
        """Call a function that has `to_function_proto()`, which the file then holds."""
        function = parse_function(onnx_fn.to_function_proto())
        self.native.define(function)
        return self.op(f"{function.domain}::{function.name}", *raw_args, outputs=outputs, **kwargs)

    def _constant(self, keywords: dict[str, Any]) -> Any:
        if len(keywords) != 1:
            raise TypeError("Constant takes one attribute, such as value_t")
        ((key, value),) = keywords.items()
        if isinstance(value := unwrapped(value), (Value, str)):
            return value
        return self.native.tensor(value, {"f": torch.float32, "i": torch.int64}.get(key.rpartition("_")[2]))

    def _attribute(self, key: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._attribute(key, item) for item in value]
        value = value.fixed() if isinstance(value, ForeignValue) else value
        if isinstance(value, int) and key.endswith("_i") and not -(2**63) <= value < 2**63:
            raise OverflowError(f"the attribute {key!r} does not fit into int64")
        if key.endswith("_t"):
            return value if value is None else torch.as_tensor(value)
        return value.tolist() if isinstance(value, (torch.Tensor, np.ndarray)) else value

    def _promoted(self, name: str, inputs: list[Any]) -> list[Any]:
        g = self.native
        inputs = [g.tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        if name not in _PROMOTED_FROM or any(map(unchecked.is_untyped, inputs)):
            return inputs
        inputs = [g.tensor(x) if isinstance(x, (list, tuple)) else x for x in inputs]
        return common(*range(_PROMOTED_FROM[name], len(inputs))).apply(g, inputs)[0]


def _as_specified(schema: Schema | None, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes in the types that the operator has for them, whatever their suffixes said."""
    specified: Any = schema.onnx_schema.attributes if schema else {}
    for name, value in attributes.items():
        if name in ("to", "dtype") and not is_plain(FROM_ONNX.get(value)):
            refuse(f"Its symbolic asks for the ONNX type number {value}, which is not supported.")
        kind = specified[name].type.name if name in specified else ""
        if (convert := {"INT": int, "FLOAT": float}.get(kind.removesuffix("S"))) is None:
            continue
        items = value if isinstance(value, tuple) else (value,)
        if isinstance(value, tuple) != kind.endswith("S") or (convert is int and items != tuple(map(int, items))):
            raise TypeError(f"the attribute {name!r} is of the type {kind}, which {value!r} is not")
        attributes[name] = tuple(map(convert, value)) if isinstance(value, tuple) else convert(value)
    return attributes


class OriginalNode:
    """The operator that the symbolic is called for."""

    def __init__(self, g: GraphContext, node: Node, args: list[Any]) -> None:
        self._g, self._args = g, args
        self.source = node

    def __getattr__(self, name: str) -> Any:
        raise unsupported(f"g.original_node.{name}")

    def __repr__(self) -> str:
        return self.source.operator.full_name

    def kind(self) -> str:
        return self.source.operator.name.partition(" ")[0]

    def pyname(self) -> str:
        operator = self.source.operator
        return operator.owner.__name__ if isinstance(operator, FunctionCall) else ""

    def inputs(self) -> Iterator[ForeignValue]:
        return (ForeignValue(self._g, arg) for arg in self._args)

    def outputs(self) -> Iterator["_Result"]:
        return map(_Result, self.source.outputs)

    def outputsSize(self) -> int:
        return len(self.source.outputs)

    def outputsAt(self, index: int = 0) -> "_Result":
        return _Result(self.source.outputs[index])

    output = outputsAt

    def type(self) -> ForeignType:
        return self.output().type()


class _Result:
    def __init__(self, var: Var) -> None:
        self._hint = var.hint

    def type(self) -> ForeignType:
        """The traced sizes hold for the example alone, so only their number is given."""
        return ForeignType() if self._hint is None else ForeignType(self._hint.dtype, [None] * len(self._hint.sizes))

    def requiresGrad(self) -> bool:
        return False
