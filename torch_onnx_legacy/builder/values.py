"""The values that symbolics receive and return.

A tensor is a `Value`. A Python number is itself if the export fixes it, and otherwise a `Dim` (an int) or a
`Number` (a float or a bool). Lists are Python lists.
"""

import dataclasses
import enum
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.dims import Dim, Shape, Size, product, symbols_of
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.tensors.dtypes import dtype_name


class Origin(enum.IntEnum):
    """The most changeable thing that a value is computed from."""

    CONSTANT = 0
    BUFFER = 1
    PARAMETER = 2
    SIZE = 3
    DATA = 4


class NodeSpec(NamedTuple):
    """An ONNX node as someone asks for it. The builder writes it as it is, or something else in its place."""

    op_type: str
    inputs: tuple[Any, ...]
    """Values, with None for an optional input that is left out."""
    attributes: dict[str, Any]
    outputs: int = 1
    opset: int | None = None
    """The opset that the node was written for, if that may not be the export's."""

    def input(self, index: int) -> "Value | None":
        return self.inputs[index] if index < len(self.inputs) else None


class Owner(Protocol):
    """The builder that made a value, through which `x + 1` adds its node."""

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any: ...
    def constant(self, value: Any, dtype: torch.dtype | None = None) -> "Value": ...
    def may_be_nan(self, x: "Value") -> bool: ...
    def may_be_infinite(self, x: "Value") -> bool: ...


def _binary(op_type: str, swapped: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        return self.builder.op(op_type, other, self) if swapped else self.builder.op(op_type, self, other)

    return method


class Value:
    """A tensor of the ONNX graph.

    Python's operators build the ONNX node of that name, with ONNX's rules: both sides have one dtype, which a Python
    number takes on, and `/` on integers truncates. `==` compares identity; `g.op("Equal", ...)` compares elements.
    """

    __slots__ = ("_shape", "builder", "const", "contents", "dtype", "handle", "origin", "producer")

    def __init__(self, builder: Owner, dtype: torch.dtype, shape: Shape | None, origin: Origin) -> None:
        self.builder = builder
        self.dtype = dtype
        self._shape = shape
        self.origin = origin
        self.const: torch.Tensor | None = None
        """The elements, if they are fixed. A weight's never are."""
        self.contents: Shape | None = None
        """The elements of an integer scalar or vector that is made of sizes."""
        self.producer: NodeSpec | None = None
        self.handle: ir.Value | None = None
        """Its place in the graph. A constant gets one only when a node uses it."""

    @property
    def has_rank(self) -> bool:
        return self._shape is not None

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            refuse("It needs the rank of a tensor, which here is known only at run time.")
        return self._shape

    @property
    def rank(self) -> int:
        return len(self._shape or self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def is_floating(self) -> bool:
        return self.dtype.is_floating_point

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}{'[...]' if self._shape is None else list(self._shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value: compare it with None, or read its `const`")

    def __neg__(self) -> "Value":
        return self.builder.op("Neg", self)

    def __invert__(self) -> "Value":
        return self.builder.op("Not", self)

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")


class Unusable(Value):
    """A result that ONNX does not give. It is refused only if the graph needs it."""

    def __init__(self, builder: Owner, dtype: torch.dtype, shape: Shape | None, reason: str) -> None:
        super().__init__(builder, dtype, shape, Origin.DATA)
        self._reason = reason

    @property
    def handle(self) -> Any:
        refuse(self._reason)

    @handle.setter
    def handle(self, _: Any) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class Number:
    """A Python float or bool that is known only at run time, held in a 0-d float64 or bool tensor."""

    value: Value


class Wrapper:
    """A value or a `g` of ours, as a symbolic of another exporter's convention sees it."""

    native: Any

    def unpacked(self) -> list[Any]:
        """The items of a list, each wrapped."""
        raise NotImplementedError


def unwrapped(arg: Any) -> Any:
    if isinstance(arg, (list, tuple)):
        return [unwrapped(item) for item in arg]
    return arg.native if isinstance(arg, Wrapper) else arg


MISSING: Any = object()
"""In place of a result that a symbolic does not compute, and that the model therefore must not use."""

Scalar: TypeAlias = bool | int | float | Dim | Number
SCALAR_TYPES = (bool, int, float, Dim, Number)


def python_type(scalar: Scalar) -> type:
    """bool, int or float: what the scalar is in eager code."""
    if isinstance(scalar, Number):
        return bool if scalar.value.dtype == torch.bool else float
    return int if isinstance(scalar, Dim) else type(scalar)


def origin_of(arg: Any) -> Origin:
    if type(arg) is Value:
        return arg.origin
    if isinstance(arg, Number):
        return arg.value.origin
    if isinstance(arg, Dim):
        is_data = arg.symbol.from_data if arg.symbol else any(symbol.from_data for symbol in symbols_of(arg))
        return Origin.DATA if is_data else Origin.SIZE
    if isinstance(arg, (list, tuple)):
        return max(map(origin_of, arg), default=Origin.CONSTANT)
    return getattr(arg, "origin", Origin.CONSTANT)


def known_ints(value: Value | None) -> Shape | None:
    """The elements of an integer scalar or vector, as far as inference can follow them."""
    if value is None or value.is_floating:
        return None
    if value.const is not None and value.const.dim() <= 1:
        return tuple(value.const.tolist()) if value.const.dim() else (value.const.item(),)  # type: ignore[return-value]
    return value.contents
