"""The source graph: PyTorch's operators, with their arguments bound to their schemas.

An argument is a `Var`, a Python constant (`None`, a number, a string, a dtype, a device), or a list of arguments.
Besides ATen's and other libraries' operators, a graph holds a few of our own:

- `number::*`, arithmetic on Python numbers such as sizes, with Python's semantics (see `numbers.py`);
- `alias::*`, which write a view back into its base (see `views.py`);
- `frozen::*`, which have no effect but record that Python code read a value (see `Frozen`);
- `control::if` and `control::loop`, which have blocks (see `IF` and `LOOP`).
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.tensors.quantization import Grid

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
"""Those of tensors that override nothing."""


class TensorHint(NamedTuple):
    """A tensor as it was on the example. Other inputs give other sizes."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    grid: Grid | None = None
    """Known for a quantized input only."""
    is_guess: bool = False
    """Whether the sizes are made up, since they depend on data that capture did not have."""

    def on_meta(self) -> torch.Tensor:
        """A contiguous tensor of this dtype and shape, on the meta device."""
        return torch.empty(self.sizes, dtype=self.dtype, device="meta")


class Var:
    """A tensor or a Python number, assigned once."""

    __slots__ = ("hint", "number", "producer")

    def __init__(self, hint: TensorHint | None = None, number: bool | int | float | None = None) -> None:
        self.hint = hint
        self.number = number
        """For a Python number, its value on the example; None for a tensor."""
        self.producer: Node | None = None


class Parameter(NamedTuple):
    name: str
    type: str = "Tensor"
    keyword_only: bool = False
    is_viewed: bool = False
    is_written: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """One overload of an operator, such as `aten::add` and `Tensor`."""

    name: str
    overload: str = ""
    parameters: tuple[Parameter, ...] = ()
    returns_list: bool = False
    function: Callable[..., Any] | None = None
    """Runs the operator eagerly, where PyTorch has it."""
    is_random: bool = False
    functional: "Operator | None" = None
    """For an in-place or `out=` operator, the one that returns a new tensor instead."""

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload}" if self.overload else self.name

    def run(self, args: Iterable[Any]) -> Any:
        """Call the operator eagerly with `args` in the schema's order."""
        assert self.function is not None
        if not self._keywords:
            return self.function(*args)
        args, count = list(args), len(self.parameters) - len(self._keywords)
        return self.function(*args[:count], **dict(zip(self._keywords, args[count:])))

    @functools.cached_property
    def _keywords(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.keyword_only]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FunctionCall(Operator):
    """An autograd Function whose forward was not recorded. That may be a dummy, so its results' hints prove nothing."""

    owner: type = object


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """A Python object that an autograd Function was called with."""

    value: Any


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Scope:
    """One call of a module. Two calls of the same module are two scopes."""

    path: str = ""
    parent: "Scope | None" = None


@dataclasses.dataclass(eq=False, repr=False)
class Block:
    """A branch or a loop's body. Its nodes may read any variable of the blocks and the graph around it.

    An output is a tensor or a Python number, or None for a value that nothing reads when this block has run.
    """

    inputs: list[Var] = dataclasses.field(default_factory=list)
    nodes: list["Node"] = dataclasses.field(default_factory=list)
    outputs: list[Any] = dataclasses.field(default_factory=list)


IF = Operator("control::if")
"""(condition), a number or a tensor of one element. It gives the outputs of its first block, or else of its second."""
LOOP = Operator("control::loop")
"""(most trips or None, condition, *carried) -> (*carried, *scanned), where each scanned result is stacked on axis 0.

Its block takes (iteration, *carried), the first a Python int, and gives (condition, *carried, *scanned).
"""


class Node:
    """One call. An operator that returns a list has one output for each item."""

    __slots__ = ("args", "blocks", "operator", "outputs", "scope", "stack")

    def __init__(
        self,
        operator: Operator,
        args: list[Any],
        outputs: list[Var],
        scope: Scope,
        stack: str,
        blocks: Sequence[Block] = (),
    ) -> None:
        self.blocks = blocks
        self.operator = operator
        self.args = args
        self.outputs = outputs
        self.scope = scope
        self.stack = stack
        """The Python stack as text, for `location.user_location`."""
        for output in outputs:
            output.producer = self

    def argument(self, name: str, default: Any = None) -> Any:
        return next((arg for p, arg in zip(self.operator.parameters, self.args) if p.name == name), default)


class Frozen(enum.Enum):
    """What Python code did with a node's first argument. The value completes "This line ..."."""

    BRANCH = "branches on"
    """The outcome follows the value, and then the branch's `Site`, or sentences that say what a script leaves out."""
    NUMBER = "makes a Python value of"
    LAYOUT = "writes in place, and whether the write reaches the original tensor depends on"
    STRUCTURE = "needs at export"
    """A script has no form in the graph unless the value is fixed. The reason and the operator follow it."""

    @property
    def operator(self) -> Operator:
        return _FROZEN_OPERATORS[self]


_FROZEN_OPERATORS = {kind: Operator(f"frozen::{kind.name.lower()}") for kind in Frozen}
FROZEN_KINDS = {operator: kind for kind, operator in _FROZEN_OPERATORS.items()}


class Stored(NamedTuple):
    """A tensor that is no argument of the model."""

    tensor: torch.Tensor
    name: str | None = None
    is_weight: bool = False
    """Whether it is in the `state_dict`. Any other tensor is a constant."""
    is_buffer: bool = False
    requires_grad: bool = False
    """Whether the model's own tensor does. `matmul` then takes other steps, even without gradients."""


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    """The nodes are in the order in which they ran."""

    inputs: list[Var] = dataclasses.field(default_factory=list)
    stored: dict[Var, Stored] = dataclasses.field(default_factory=dict)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Any] = dataclasses.field(default_factory=list)
    written: set[Var] = dataclasses.field(default_factory=set)
    """The stored tensors that the model writes in place, which `resolve_mutation` notes."""


def variables(args: Iterable[Any]) -> list[Var]:
    found = []
    for arg in args:
        if isinstance(arg, Var):
            found.append(arg)
        elif isinstance(arg, list):
            found += variables(arg)
    return found


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, after those of its blocks."""
    for node in nodes:
        for block in node.blocks:
            yield from all_nodes(block.nodes)
        yield node


def reads(node: Node) -> list[Var]:
    """The variables that a node's arguments and blocks mention, those made in the blocks included."""
    found = variables(node.args)
    for block in node.blocks:
        found += variables(block.outputs)
        for inner in block.nodes:
            found += reads(inner)
    return found


def substitute(args: Iterable[Any], replace: Callable[[Var], Any]) -> list[Any]:
    return [
        replace(arg) if isinstance(arg, Var) else substitute(arg, replace) if isinstance(arg, list) else arg
        for arg in args
    ]


def hint_of(tensor: torch.Tensor) -> TensorHint:
    if type(tensor) in PLAIN_CLASSES and tensor.layout is torch.strided and not tensor.is_quantized:
        return TensorHint(tensor.dtype, tuple(releases.sizes_of(tensor)), releases.strides_of(tensor))
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    return TensorHint(tensor.dtype, tuple(tensor.shape), strides, Grid.of(tensor) if tensor.is_quantized else None)


def row_major_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(size or 1 for size in sizes[axis + 1 :]) for axis in range(len(sizes)))
