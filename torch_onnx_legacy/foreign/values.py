"""Wrappers that give our values the methods of `torch.Value`, `Type` and `Node`, as in `x.type().sizes()`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.dims import Size, is_static
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Value, Wrapper, python_type, unwrapped
from torch_onnx_legacy.lowering import verbatim
from torch_onnx_legacy.lowering.compound import Compound, Quantized
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.symbolic_helper import is_constant, pytorch_name_to_type
from torch_onnx_legacy.tensors.dtypes import ENUM_NUMBERS, NUMBER_DTYPES

_SCALAR_NAMES = {dtype: name for name, dtype in pytorch_name_to_type.items()}


def unsupported(what: str) -> AttributeError:
    return AttributeError(f"{what} is not supported in symbolics here")


class ForeignType:
    """A tensor's type, or that of None, a string, a list or a tuple. Numbers are 0-d tensors."""

    def __init__(
        self, dtype: torch.dtype | None = None, shape: Sequence[Size | None] | None = None, kind: str = "TensorType"
    ) -> None:
        self._dtype, self._kind = dtype, kind
        self.shape = None if shape is None else tuple(shape)
        """With our symbolic sizes, so that `y.setType(x.type())` ties the two together."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return getattr(torch, self._kind)

    def __getattr__(self, name: str) -> Any:
        raise unsupported(f"Type.{name}")

    def __repr__(self) -> str:
        return self._kind.removesuffix("Type")

    def kind(self) -> str:
        return self._kind

    def isSubtypeOf(self, other: Any) -> bool:
        return other.kind() in (self._kind, "AnyType")

    def dtype(self) -> torch.dtype | None:
        return self._dtype

    def scalarType(self) -> str | None:
        return None if self._dtype is None else _SCALAR_NAMES.get(self._dtype)

    def device(self) -> torch.device:
        return torch.device("cpu")

    def dim(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def varyingSizes(self) -> list[int | None] | None:
        return None if self.shape is None else [size if isinstance(size, int) else None for size in self.shape]

    def sizes(self) -> list[int | None] | None:
        return self.varyingSizes() if self.shape is not None and is_static(self.shape) else None

    def with_dtype(self, dtype: torch.dtype | None) -> "ForeignType":
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"with_dtype takes a torch.dtype, not {dtype!r}")
        return ForeignType(dtype, self.shape)

    def with_sizes(self, sizes: Sequence[Any] | None) -> "ForeignType":
        return ForeignType(self._dtype, None if sizes is None else [_as_size(unwrapped(size)) for size in sizes])


def _as_size(size: Any) -> Size | None:
    if size is None or (isinstance(size, SCALAR_TYPES) and python_type(size) is int and not isinstance(size, int)):
        return size  # type: ignore[return-value]
    return None if operator.index(size) < 0 else operator.index(size)


def _arithmetic(function: Callable[..., Any], swapped: bool = False) -> Any:
    def method(self: "ForeignValue", other: Any) -> "ForeignValue":
        operands = self.native, unwrapped(other)
        return ForeignValue(self.g, function(*(operands[::-1] if swapped else operands)))

    return method


class ForeignValue(Wrapper):
    """Any argument or result: a tensor, a number, a list, a string or None. It also has the attributes of ours."""

    def __init__(self, g: GraphContext, native: Any) -> None:
        self.g = g
        is_enum = isinstance(native, (torch.dtype, torch.layout, torch.memory_format))
        self.native = ENUM_NUMBERS[native] if is_enum else native

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.Value

    def __getattr__(self, name: str) -> Any:
        owner = self.g.tensor(self.native) if isinstance(self.native, SCALAR_TYPES) else self.native
        if name.startswith("__") or not isinstance(owner, (Value, Compound)) or not hasattr(owner, name):
            raise unsupported(f"Value.{name}")
        return wrap_tensors(self.g, getattr(owner, name))

    def __repr__(self) -> str:
        return repr(self.native)

    def __eq__(self, other: object) -> bool:
        return type(other) is ForeignValue and other.native is self.native

    def __hash__(self) -> int:
        return id(self.native)

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)

    def unpacked(self) -> list[Any]:
        items = self.native.parts if isinstance(self.native, Quantized) else self.native
        if isinstance(items, Value) and items.const is not None and items.rank == 1:
            items = items.const.tolist()
        if not isinstance(items, (list, tuple)):
            refuse("Its symbolic needs a list whose length is fixed at export.")
        return [ForeignValue(self.g, item) for item in items]

    def fixed(self) -> Any:
        """The value as a `torch.Tensor`, or as a string or None. It is refused unless the export fixes it.

        A weight counts, and its values are then built into the file.
        """
        if self.native is None or isinstance(self.native, (str, torch.device)):
            return self.native
        self.g.require_constant(settled := self.g.settled(self.native))
        return verbatim.as_input(self.g, settled).const  # type: ignore[union-attr]

    def is_list(self) -> bool:
        """A list of fixed numbers counts as a constant tensor."""
        return isinstance(self.native, list) and not all(isinstance(item, (int, float)) for item in self.native)

    def type(self) -> ForeignType:
        native = self.native
        if isinstance(native, Quantized):
            return ForeignType(native.dtype, native.shape, "TupleType")
        if isinstance(native, (Value, Compound)):
            return ForeignType(native.dtype, native.shape if native.has_rank else None)
        if isinstance(native, SCALAR_TYPES):
            return ForeignType(NUMBER_DTYPES[python_type(native)], ())
        if isinstance(native, list):
            return (
                ForeignType(kind="ListType") if self.is_list() else ForeignValue(self.g, self.g.tensor(native)).type()
            )
        kinds = {str: "StringType", torch.device: "DeviceObjType"}
        return ForeignType(kind=kinds.get(type(native), "NoneType"))

    def setType(self, kind: Any) -> "ForeignValue":
        """What inference has worked out for a standard operator stands."""
        value = self.native
        if not isinstance(value, Value) or kind.kind() != "TensorType":
            return self
        shape = kind.shape if type(kind) is ForeignType else kind.varyingSizes()
        if value.producer is not None and "::" in value.producer.op_type:
            value.dtype = value.dtype if kind.dtype() is None else None  # type: ignore[assignment]
            value._shape = value._shape if shape is None else None
        self.g.declare(value, kind.dtype(), None if value.has_rank else shape)
        return self

    def setTypeAs(self, other: "ForeignValue") -> "ForeignValue":
        return self.setType(other.type())

    def node(self) -> "ForeignNode":
        return ForeignNode(self)

    def isCompleteTensor(self) -> bool:
        return self.type().dtype() is not None and self.type().sizes() is not None

    def requiresGrad(self) -> bool:
        return False

    def debugName(self) -> str:
        """A weight's name. Other values get theirs only when the graph is finished."""
        handle = getattr(self.native, "handle", None)
        return handle.meta.get("name", repr(self)) if handle is not None else repr(self)


class ForeignNode:
    """The node that produces a value."""

    def __init__(self, value: ForeignValue) -> None:
        self._value = value
        self._producer = getattr(value.native, "producer", None)

    def __getattr__(self, name: str) -> Any:
        if name in ("i", "f", "s", "t", "is_", "fs"):
            return self.__getitem__
        raise unsupported(f"Node.{name}")

    def __getitem__(self, name: str) -> Any:
        if self.kind() == "onnx::Constant" and name == "value":
            return self._value.fixed()
        attribute = (self._producer.attributes if self._producer else {})[name]
        return list(attribute) if isinstance(attribute, tuple) else attribute

    def kind(self) -> str:
        native = self._value.native
        if native is None or isinstance(native, torch.device):
            return "prim::Constant"
        if self._value.is_list() or isinstance(native, Compound):
            return "prim::ListConstruct" if isinstance(native, list) else "prim::TupleConstruct"
        if is_constant(native):
            return "onnx::Constant"
        if isinstance(native, SCALAR_TYPES):
            return ForeignValue(self._value.g, self._value.g.tensor(native)).node().kind()
        if self._producer is None:
            return "prim::Param"
        domain, _, op_type = self._producer.op_type.rpartition("::")
        return f"{domain or 'onnx'}::{op_type}"

    def mustBeNone(self) -> bool:
        return self._value.native is None

    def hasAttribute(self, name: str) -> bool:
        return name in self.attributeNames()

    def attributeNames(self) -> list[str]:
        return (
            ["value"] if self.kind() == "onnx::Constant" else list(self._producer.attributes if self._producer else ())
        )

    def inputs(self) -> Iterator[ForeignValue]:
        if self._producer is not None:
            return (ForeignValue(self._value.g, x) for x in self._producer.inputs)
        return iter(self._value.unpacked() if self.kind().endswith("Construct") else ())

    def inputsAt(self, index: int) -> ForeignValue:
        return list(self.inputs())[index]

    def inputsSize(self) -> int:
        return len(list(self.inputs()))

    def output(self) -> ForeignValue:
        return self._value


def wrap_tensors(g: GraphContext, result: Any) -> Any:
    """Tensors, also inside lists, as foreign values. Numbers stay what they are."""
    if type(result) in (list, tuple):
        return type(result)(wrap_tensors(g, item) for item in result)
    return ForeignValue(g, result) if isinstance(result, (Value, Compound)) else result
