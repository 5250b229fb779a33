"""Flattens nested tuples, dicts and objects into their tensors and numbers ("leaves"), and rebuilds them from those."""

import collections
import copy
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy.signature import transformers

Path = tuple[Any, ...]
_Children = list[tuple[Any, Any]]
_Build = Callable[[list[Any]], Any]
_LEAVES = (torch.Tensor, bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_OPAQUE = (str, bytes, type, enum.Enum, torch.nn.Module, types.ModuleType, types.FunctionType, types.MethodType)


class WholeList(list[Any]):
    """A list from TorchScript whose length can vary. It is one leaf, an ONNX sequence, unless Python changes it."""

    def __init__(self, items: Sequence[Any], content: Any, on_read: Callable[[types.FrameType], None]) -> None:
        super().__init__(items)
        self.content = content
        self._items, self._on_read = items, on_read

    @property
    def is_intact(self) -> bool:
        return list(map(id, super().__iter__())) == list(map(id, self._items))

    def __len__(self) -> int:
        self._on_read(sys._getframe(1))
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        self._on_read(sys._getframe(1))
        return super().__iter__()


@dataclasses.dataclass(frozen=True)
class Structure:
    """A nest without its leaves. It is a leaf, a constant, or a container that `build` makes from `children`."""

    is_leaf: bool = False
    constant: Any = None
    build: _Build | None = None
    children: tuple[tuple[Any, "Structure"], ...] = ()

    def fill(self, leaves: Iterable[Any]) -> Any:
        return self._fill(iter(leaves))

    def _fill(self, leaves: Iterator[Any]) -> Any:
        if self.is_leaf:
            return next(leaves)
        if self.build is None:
            return self.constant
        return self.build([child._fill(leaves) for _, child in self.children])

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, "Structure"]]:
        """Each leaf and constant, with the keys that lead to it."""
        if self.build is None:
            yield path, self
        for key, child in self.children:
            yield from child.walk((*path, key))

    def paths(self) -> list[Path]:
        return [path for path, end in self.walk() if end.is_leaf]

    def constants(self) -> dict[Path, Any]:
        return {path: end.constant for path, end in self.walk() if not end.is_leaf}


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """The tensors and numbers of `nest`: sequences by position, dicts by insertion, dataclasses by field."""
    leaves: list[Any] = []
    return leaves, _flatten(nest, leaves, frozenset())


def _flatten(nest: Any, leaves: list[Any], parents: frozenset[int]) -> Structure:
    if isinstance(nest, (np.bool_, np.integer, np.floating)):
        nest = nest.item()
    if isinstance(nest, _LEAVES) and not isinstance(nest, enum.Enum):
        leaves.append(nest)
        return Structure(is_leaf=True)
    if type(nest) is WholeList:
        if nest.is_intact:
            leaves.append(nest)
            return Structure(is_leaf=True)
        nest = list(nest)
    opened = None if id(nest) in parents else _open(nest)
    if opened is None:
        return Structure(constant=nest)
    children, build = opened
    parents |= {id(nest)}
    return Structure(build=build, children=tuple((key, _flatten(child, leaves, parents)) for key, child in children))


def _open(nest: Any) -> tuple[_Children, _Build] | None:
    kind: Any = type(nest)
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        # tuple.__new__ skips checks in the class's constructor, such as PackedSequence's.
        return list(zip(kind._fields, nest)), lambda items: tuple.__new__(kind, items)
    if isinstance(nest, torch.Size):
        return list(enumerate(nest)), tuple
    if isinstance(nest, (tuple, list)):
        return list(enumerate(nest)), kind
    if isinstance(nest, collections.deque):
        return list(enumerate(nest)), functools.partial(kind, maxlen=nest.maxlen)
    if isinstance(nest, Mapping):
        return list(nest.items()), _mapping_builder(nest)
    if isinstance(nest, _OPAQUE):
        return None
    if dataclasses.is_dataclass(nest):
        names = [field.name for field in dataclasses.fields(nest) if hasattr(nest, field.name)]
    else:
        names = _tensor_attributes(nest, set())
    return ([(name, getattr(nest, name)) for name in names], _object_builder(nest, names)) if names else None


def _mapping_builder(mapping: Mapping[Any, Any]) -> _Build:
    keys = list(mapping)
    kind: Any = type(mapping)
    if dataclasses.is_dataclass(mapping):  # Its fields and its items must both be set.
        return lambda items: kind(**dict(zip(keys, items)))
    if not hasattr(mapping, "__setitem__"):
        return lambda items: kind(dict(zip(keys, items)))
    template: Any = copy.copy(mapping)
    for key in keys:
        template[key] = None

    def build(items: list[Any]) -> Any:
        result = copy.copy(template)
        for key, item in zip(keys, items):
            result[key] = item
        return result

    return build


def _object_builder(original: Any, names: Sequence[str]) -> _Build:
    template = _with_attributes(original, names, [None] * len(names))
    update_length = transformers.length_updater(original, names)
    return lambda items: update_length(_with_attributes(template, names, items))


def _with_attributes(original: Any, names: Sequence[str], items: Sequence[Any]) -> Any:
    result = copy.copy(original)
    # A model may write into its argument's own lists and dicts, which the copy must therefore not share.
    for name, value in getattr(result, "__dict__", {}).items():
        if type(value) in (list, dict, set):
            vars(result)[name] = value.copy()
    for name, item in zip(names, items):
        object.__setattr__(result, name, item)  # Frozen dataclasses refuse setattr.
    return result


def _tensor_attributes(value: Any, seen: set[int]) -> list[str]:
    """The public attributes of a plain object, such as a key-value cache, that lead to tensors."""
    attributes = getattr(value, "__dict__", {})
    return [name for name, item in attributes.items() if not name.startswith("_") and _holds_tensor(item, seen)]


def _holds_tensor(value: Any, seen: set[int]) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    if isinstance(value, _OPAQUE) or id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, (tuple, list, dict)):
        return any(_holds_tensor(item, seen) for item in (value.values() if isinstance(value, dict) else value))
    return bool(_tensor_attributes(value, seen))
