"""The interpreter's values, each of which pairs a variable of the source graph with its value on the example.

A number is a plain Python one if it is fixed, and otherwise a `Var`. None, strings, enums and tuples stay plain.
"""

import dataclasses
import itertools
from typing import Any

import torch

from torch_onnx_legacy.source.graph import Var, hint_of

next_serial = itertools.count().__next__
"""Orders objects by age, which tells whether one was made inside a block."""

UNSET = object()
"""What a variable holds on a path where nothing reads it, as after a `return` in a branch."""
STALE = object()
"""The content of a container that has been changed under another name, which it may or may not be."""


class Unreachable(Exception):
    """This path through the script raises for every input, so the graph leaves it out."""


class Unmergeable(Exception):
    """An If's branches or a Loop's iterations give values that no one ONNX output can hold. The text says why."""


@dataclasses.dataclass(eq=False)
class Tensor:
    var: Var
    example: torch.Tensor
    number: Any = None
    """The int that a 0-d tensor holds, if it is known to: a traced module keeps its sizes in such tensors."""
    serial: int = dataclasses.field(default_factory=next_serial)

    @classmethod
    def like(cls, example: torch.Tensor) -> "Tensor":
        return cls(Var(hint_of(example)), example)


@dataclasses.dataclass(eq=False)
class Weights:
    """A quantized layer's packed parameters."""

    arg: Any
    example: Any


@dataclasses.dataclass(eq=False)
class Varying:
    """The content of a list whose length is known only at run time."""

    var: Var
    examples: list[Any]
    sample: Any
    """A tensor or a number of its items' kind, which an empty example would not tell."""
    taken: dict[Var, tuple[Tensor, Any]] = dataclasses.field(default_factory=dict)
    """The tensors that the script has picked from it, each with its index."""


@dataclasses.dataclass(eq=False)
class Box:
    """A mutable list, dict or attribute. All changes go through `Recording.writable`, so that they can be undone."""

    content: Any
    serial: int = dataclasses.field(default_factory=next_serial)
    twins: list["Box"] = dataclasses.field(default_factory=list)
    """The containers that it is on some paths through the script, and is not on others."""

    def read(self) -> Any:
        if self.content is STALE:
            raise TypeError(
                "this list or dict has been changed through another name, which refers to it only on some paths. "
                "Change a copy instead"
            )
        return self.content


class List(Box):
    """Its content is a Python list, or `Varying`."""


class Dict(Box):
    pass


class Cell(Box):
    """An attribute. Its content is a list of one value."""


@dataclasses.dataclass(eq=False)
class Object:
    """A module, or an instance of a scripted class."""

    class_name: str
    cells: dict[str, Cell] = dataclasses.field(default_factory=dict)
    module: Any = None
    """A module's own script object, from which attributes are read when they are first used."""
    path: str = ""
    serial: int = dataclasses.field(default_factory=next_serial)


class Text(str):
    """A string that shows numbers of the example, and so is good only for messages."""

    sources: list[Var]


def is_number(value: Any) -> bool:
    return isinstance(value, (Var, bool, int, float))


def example_of(value: Any) -> Any:
    if isinstance(value, (Tensor, Weights)):
        return value.example
    if isinstance(value, Var):
        return value.number
    if isinstance(value, Box):
        return example_of(value.read())
    if isinstance(value, Varying):
        return value.examples
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(example_of, value))
    if isinstance(value, dict):
        return {key: example_of(item) for key, item in value.items()}
    if value is UNSET:
        raise Unreachable
    return value


def argument_of(value: Any) -> Any:
    """The value as an argument in the source graph."""
    if isinstance(value, (Tensor, Varying)):
        return value.var
    if isinstance(value, Weights):
        return value.arg
    if isinstance(value, List):
        return argument_of(value.read())
    if isinstance(value, (list, tuple)):
        return [argument_of(item) for item in value]
    return None if value is UNSET else value


def of_example(example: Any) -> Any:
    """A new variable for a tensor or a number."""
    return Tensor.like(example) if isinstance(example, torch.Tensor) else Var(number=example)


def with_fixed_numbers(value: Any) -> Any:
    """A copy that holds the example's numbers as constants."""
    if isinstance(value, Box):
        return type(value)(with_fixed_numbers(value.read()))
    if isinstance(value, Object):
        return Object(value.class_name, {name: with_fixed_numbers(cell) for name, cell in value.cells.items()})
    if type(value) in (list, tuple):
        return type(value)(map(with_fixed_numbers, value))
    return value.number if isinstance(value, Var) else value


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.example.dtype).removeprefix('torch.')} tensor of rank {value.example.dim()}"
    if isinstance(value, (Box, list, dict, tuple)):
        content = value.content if isinstance(value, Box) else value
        if isinstance(content, dict):
            return f"a dict with the keys {list(content)}"
        return f"a {type(content).__name__} of {len(content)}" if isinstance(content, (list, tuple)) else "a list"
    if isinstance(value, Object):
        return f"a {value.class_name.rpartition('.')[2]}"
    return "a number" if is_number(value) else repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
