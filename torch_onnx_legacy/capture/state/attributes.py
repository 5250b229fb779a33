"""The places where a model can keep something from call to call, and which of them a call has changed.

A *table* is a module's attributes, or a dict or a plain object below it. A *slot* is one entry of a table, with the
lists, tuples and deques in it.
"""

import collections
import functools
import inspect
import itertools
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.model_state import innermost, is_plain_object, references, same_objects
from torch_onnx_legacy.capture.isolation.script_state import is_scripted
from torch_onnx_legacy.capture.recording.recorder import active, number_tensor
from torch_onnx_legacy.signature.structure import flatten
from torch_onnx_legacy.source.graph import Var

NUMBERS = (bool, int, float)
_ATOMS = frozenset((*NUMBERS, str, bytes, type(None)))
_LEAVES = _ATOMS | {torch.Tensor, nn.Parameter}
_MUTABLE = (list, collections.deque)
_SEQUENCES = (tuple, *_MUTABLE)
# A module's own bookkeeping, and a recurrent layer's lists of its parameters, which it renews by itself.
_TORCHS = frozenset((*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"))
_END = object()


class Slot(NamedTuple):
    table: str
    key: Any

    def __str__(self) -> str:
        return f"{self.table}.{self.key}".lstrip(".")


_slot = functools.partial(tuple.__new__, Slot)  # Without a call of Python code.
Marks = dict[Slot, list[Any]]
"""For each slot, a flat list that stays equal for as long as nothing in the slot changes."""


class _Identical(list[Any]):
    """Equal only to a list of the very same objects."""

    def __eq__(self, other: Any) -> bool:
        return same_objects(self, other)


class _Table:
    _class: type = object

    def __init__(self, entries: dict[Any, Any], kind: type = object) -> None:
        self._entries, self._class = entries, kind

    def default(self, key: Any) -> Any:
        return getattr(self._class, str(key), None)

    def dicts(self) -> list[dict[Any, Any]]:
        return [self._entries] if type(self) is _Table else []

    def read(self) -> dict[Any, Any]:
        return self._entries

    def write(self, key: Any, value: Any) -> None:
        self._entries[key] = value

    def remove(self, key: Any) -> None:
        self._entries.pop(key, None)


class _ModuleTable(_Table):
    def dicts(self) -> list[dict[Any, Any]]:
        return [own := self._entries, own["_parameters"], own["_buffers"], own["_modules"]]

    def read(self) -> dict[Any, Any]:
        own = self._entries
        return {**own["_parameters"], **own["_buffers"], **{key: own[key] for key in own if key not in _TORCHS}}

    def write(self, key: Any, value: Any) -> None:
        """A new tensor becomes a buffer, which `forward` may then either assign or register."""
        own = self._entries
        new = own["_buffers"] if torch.is_tensor(value) and not hasattr(self._class, key) else own
        next((table for table in (own["_parameters"], own["_buffers"], own) if key in table), new)[key] = value

    def remove(self, key: Any) -> None:
        self._entries["_buffers"].pop(key, None)


class _ScriptTable(_Table):
    """A script's attribute holds a plain number only, so the interpreter keeps the traced one in its memo."""

    def __init__(self, script: Any) -> None:
        self._script = script

    def read(self) -> dict[Any, Any]:
        entries = torch._C._jit_debug_module_iterators(self._script)["named_attributes"]  # type: ignore[attr-defined]
        return {key: value for key, value in entries if not isinstance(value, torch.ScriptObject)}

    def traced(self, key: Any, value: Any) -> Any:
        if (recorder := active()) is None or not isinstance(value, NUMBERS):
            return value
        plain, var = recorder.script_memo.get((hash(self._script), key), (None, None))
        if plain != value or not isinstance(var, Var):
            return value
        with recorder.paused():
            tensor = number_tensor(value)
        return recorder.represent(tensor, var)

    def write(self, key: Any, value: Any) -> None:
        if (recorder := active()) is not None and (number := recorder.number(value)) is not None:
            recorder.script_memo[hash(self._script), key], value = (number, recorder.arg(value)), number
        self._script.setattr(key, value)


class _FunctionTable(_Table):
    """The variables of a function's closure, and its globals, that hold tensors."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function
        self._names = {
            name
            for name, value in references(function)
            if isinstance(value, (torch.Tensor, dict, *_SEQUENCES)) and any(map(torch.is_tensor, flatten(value)[0]))
        }

    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in references(self._function) if name in self._names}

    def write(self, key: Any, value: Any) -> None:
        if key in (free := self._function.__code__.co_freevars):
            self._function.__closure__[free.index(key)].cell_contents = value  # type: ignore[index]
        else:
            self._function.__globals__[key] = value


class _ClassTable(_Table):
    """The tensors that a class shares among its instances."""

    def __init__(self, kind: type) -> None:
        self._kind, self._names = kind, [name for name, value in vars(kind).items() if torch.is_tensor(value)]

    def read(self) -> dict[Any, Any]:
        return {name: getattr(self._kind, name) for name in self._names}

    def write(self, key: Any, value: Any) -> None:
        setattr(self._kind, key, value)


class Attributes:
    """The tables that a model has now. One that it makes later is part of the slot that holds it."""

    def __init__(self, model: Any) -> None:
        self._tables: dict[str, _Table] = {}
        self._known: dict[int, Any] = {}
        self._saved: dict[str, tuple[dict[Any, Any], dict[Any, list[Any]]]] = {}  # Entries, and the lists' items.
        self._dicts: list[dict[Any, Any]] = []  # Those in which the tables' entries lie.
        self._deep: list[Any] = []  # The entries that can change and stay the same object.
        self._elsewhere: list[tuple[str, _Table]] = []  # The tables that are no dicts.
        self.first: Marks = {}
        """The marks of each table when it was found."""
        owner = getattr(inner := innermost(model), "__self__", inner)
        if isinstance(inner, torch.ScriptMethod):
            owner = torch.jit._recursive.wrap_cpp_module(inner.owner)
        self.add(owner, "", _FunctionTable(owner) if isinstance(owner, types.FunctionType) else None)
        for name, value in references(model):
            if isinstance(value, nn.Module):
                self.add(value, name)
        classes = (type(value).__mro__ for value in list(self._known.values()) if isinstance(value, nn.Module))
        for kind in dict.fromkeys(itertools.chain.from_iterable(classes)):
            if kind.__module__.partition(".")[0] not in ("torch", "builtins"):
                self.add(kind, kind.__name__, _ClassTable(kind))
                if isinstance(forward := inspect.unwrap(vars(kind).get("forward", len)), types.FunctionType):
                    self.add(forward, f"{kind.__name__}.forward", _FunctionTable(forward))

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._known

    def add(self, start: Any, name: str, own: _Table | None = None) -> None:
        """Take in the tables that `start` leads to."""
        pending, found = collections.deque([(start, name)]), []
        while pending:
            value, name = pending.popleft()
            if type(value) in _ATOMS or id(value) in self._known or isinstance(value, torch.Tensor):
                continue
            self._known[id(value)] = value
            children: Iterable[tuple[Any, Any]] = enumerate(value) if isinstance(value, _SEQUENCES) else ()
            if (table := own if own and value is start else _table_of(value)) is not None:
                while name in self._tables:
                    name += "_"
                self._tables[name], entries = table, dict(table.read())
                found.append((name, entries))
                if dicts := table.dicts():
                    self._dicts += dicts
                    self._deep += [x for x in entries.values() if type(x) not in _ATOMS and not _is_fixed(x)]
                else:
                    self._elsewhere.append((name, table))
                if not isinstance(table, _ScriptTable):  # Each read of a script makes new containers.
                    self._saved[name] = entries, {key: list(x) for key, x in entries.items() if isinstance(x, _MUTABLE)}
                    children = entries.items()
            for key, child in (*(value._modules.items() if isinstance(value, nn.Module) else ()), *children):
                if type(child) not in _LEAVES:
                    pending.append((child, f"{name}.{key}".lstrip(".")))
        self.first.update(self._marks_of(found))

    def summary(self) -> list[Any]:
        """If two are equal, so are the marks, which take several times as long."""
        objects = _Identical(itertools.chain(*self._dicts, *(entries.values() for entries in self._dicts)))
        with torch.DisableTorchFunction():
            deep = [_mark_of(x) if type(x) in _LEAVES else self._mark(x) for x in self._deep]
        elsewhere = self._marks_of([(name, table.read()) for name, table in self._elsewhere])
        return [[*map(len, self._dicts)], objects, deep, elsewhere]

    def marks(self) -> Marks:
        return self._marks_of([(name, table.read()) for name, table in self._tables.items()])

    def _marks_of(self, tables: list[tuple[str, dict[Any, Any]]]) -> Marks:
        with torch.DisableTorchFunction():
            return {
                _slot((name, key)): [x] if type(x) in _ATOMS else [_mark_of(x)] if type(x) in _LEAVES else self._mark(x)
                for name, entries in tables
                for key, x in entries.items()
            }

    def _mark(self, start: Any) -> list[Any]:
        marks, pending, seen = list[Any](), [start], set[int]()
        while pending:
            if type(value := pending.pop()) in _ATOMS or value is _END:
                marks.append(value)
            elif isinstance(value, torch.Tensor):
                marks.append(_mark_of(value))
            elif id(value) in seen or (items := self._items(value)) is None:
                marks.append(value if isinstance(value, (torch.device, torch.dtype)) else (id(value), value))
            else:
                seen.update(() if isinstance(value, tuple) else (id(value),))
                pending += (_END, *items)
        return marks

    def _items(self, value: Any) -> Iterable[Any] | None:
        """None for a table, which has marks of its own, and for what cannot be looked into."""
        if isinstance(value, (*_SEQUENCES, set)):
            return value
        if value in self or type(table := _table_of(value)) is not _Table:
            return None
        return [x for entry in table.read().items() for x in entry]

    def get(self, slot: Slot) -> Any:
        """An attribute that does not exist yet has its class's default, or else is None."""
        value = (table := self._tables[slot.table]).read().get(slot.key, table.default(slot.key))
        return table.traced(slot.key, value) if isinstance(table, _ScriptTable) else value

    def set(self, slot: Slot, value: Any) -> None:
        """A list keeps its identity, since other modules may hold it too."""
        table = self._tables[slot.table]
        if (
            isinstance(old := table.read().get(slot.key), _MUTABLE)
            and type(old) is type(value)
            and slot.table in self._saved
        ):
            value = _refilled(old, value)
        table.write(slot.key, value)

    def restore(self, slots: Iterable[Slot]) -> None:
        """Give these slots the objects that they had. Writes to tensors are the journal's to undo."""
        for name, key in slots:
            table, (saved, items) = self._tables[name], self._saved.get(name, ({}, {}))
            if key in saved:
                table.write(key, _refilled(saved[key], items[key]) if key in items else saved[key])
            elif type(table) in (_Table, _ModuleTable):
                table.remove(key)


def _mark_of(x: torch.Tensor) -> tuple[Any, ...]:
    """Tuples compare in order, and one object with itself without `==`. Its `id` lasts, since this keeps it alive."""
    storage = releases.storage_address(x) if releases.has_storage(x) else 0
    return id(x), releases.write_count(x), storage, x


def _is_fixed(value: Any) -> bool:
    return type(value) is tuple and _ATOMS.issuperset(map(type, value))


def _table_of(value: Any) -> _Table | None:
    if isinstance(value, nn.Module):
        return _ScriptTable(value._c) if is_scripted(value) else _ModuleTable(vars(value), type(value))
    if isinstance(value, dict):
        return _Table(value)
    return (
        _Table(vars(value), type(value)) if is_plain_object(value) and not isinstance(value, torch.fx.Graph) else None
    )


def _refilled(container: Any, items: Any) -> Any:
    items = list(items)
    container.clear()
    container.extend(items)
    return container


def changed(before: Marks, after: Marks) -> list[Slot]:
    return [] if before == after else [slot for slot in {**before, **after} if before.get(slot) != after.get(slot)]


def _kind(mark: Any) -> Any:
    return len(mark) if type(mark) is tuple else type(mark)


def is_stash(first: list[Any], second: list[Any], third: list[Any]) -> bool:
    """Whether a slot's marks show it empty at first, and then after each of two calls with as many tensors."""
    is_empty = all(mark is None or mark is _END for mark in first)
    # A size is a 0-d tensor in a trace.
    has_numbers = any(isinstance(x, NUMBERS) or (type(x) is tuple and len(x) > 2 and not x[-1].dim()) for x in second)
    return is_empty and not has_numbers and list(map(_kind, second)) == list(map(_kind, third))


def outermost(slots: list[Slot]) -> list[Slot]:
    """Without those that lie in a dict or an object which another of them held."""
    names = set(map(str, slots))
    return [
        slot
        for slot in dict.fromkeys(slots)
        if names.isdisjoint(slot.table.rsplit(".", count)[0] for count in range(slot.table.count(".") + 1))
    ]
