"""Interprets TorchScript's operators on lists and dicts. A list whose length varies becomes an ONNX sequence."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_onnx_legacy.capture.recording.recorder import number_tensor
from torch_onnx_legacy.capture.script import values
from torch_onnx_legacy.capture.script.merging import kind_of
from torch_onnx_legacy.capture.script.recording import Recording
from torch_onnx_legacy.capture.script.scalars import range_length
from torch_onnx_legacy.capture.script.values import UNSET, Dict, List, Tensor, Unreachable, Varying
from torch_onnx_legacy.source import sequences, views
from torch_onnx_legacy.source.graph import Operator, Var

Handler = Callable[..., Any]
ON_LISTS: dict[str, Handler] = {}
ON_DICTS: dict[str, Handler] = {}

NEEDS_LENGTH = "It needs to know how long a list is, which depends on the inputs."
_NEEDS_INDEX = "It picks from a list by an index that depends on the inputs, which needs items of one dtype and rank."
_NEEDS_KEY = "It uses a dict's key that depends on the inputs. Use constant keys."


def handles(table: dict[str, Handler], names: str) -> Callable[[Handler], Handler]:
    """A decorator that enters a function in `table` for each of the operators `names`, which default to `aten::`."""

    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys((name if "::" in name else f"aten::{name}" for name in names.split()), handler))
        return handler

    return register


def stored(rec: Recording, content: Any, sample: Any) -> Any:
    """A list's content as a `Varying` that can enter or leave a block."""
    if content is UNSET:
        return content
    tensor = sample if isinstance(sample, torch.Tensor) else number_tensor(sample)
    return _new(rec, sequences.OF, [content, tensor.dtype, tensor.dim()], values.example_of(content), sample)


def _new(rec: Recording, operator: Operator, args: list[Any], examples: list[Any], sample: Any) -> Varying:
    for example in examples[-1:] if operator is sequences.INSERT and args[2] is None else examples:
        if kind_of(example) != kind_of(sample):
            first, second = (values.describe(values.of_example(x)) for x in (sample, example))
            raise TypeError(f"a list whose length varies holds {first} and {second}. Give them one dtype and rank")
    rec.emit(operator, args, [var := Var()])
    return Varying(var, examples, sample)


def _is_uniform(items: list[Any]) -> bool:
    is_plain = all(isinstance(item, Tensor) or values.is_number(item) for item in items)
    return is_plain and len({kind_of(values.example_of(item)) for item in items}) == 1


def _located(rec: Recording, index: Any, content: Any) -> tuple[Any, Any]:
    """The content and the index: both plain Python, or else fit for a sequence's operators."""
    if isinstance(content, Varying):
        return content, index
    if rec.known(index) is None and _is_uniform(content):
        return stored(rec, content, values.example_of(content[0])), index
    return content, rec.pin(index, _NEEDS_INDEX)


def _surely(rec: Recording, action: Callable[[], Any]) -> Any:
    """Act on a Python list or dict. A bad index in a block that the example skips makes the block `Unreachable`."""
    try:
        return action()
    except LookupError:
        if rec.is_real:
            raise
        raise Unreachable from None


@handles(ON_LISTS, "__getitem__ select")
def _get(rec: Recording, items: List, index: Any) -> Any:
    content = items.read()
    if isinstance(content, Varying) or (rec.known(index) is None and _is_uniform(content)):
        item = rec.item(content, index)
        if isinstance(content, Varying) and isinstance(item, Tensor):
            rec.picked_from[item.var], content.taken[item.var] = items, (item, index)
        return item
    return _surely(rec, lambda: content[rec.pin(index, _NEEDS_INDEX)])


@contextlib.contextmanager
def writing(rec: Recording, target: Tensor) -> Iterator[None]:
    """Around an in-place write. If it reaches an item of a list whose length varies, the list gets the new item.

    Any other list or name that the write may reach is left for `source/ambiguity.py` to find.
    """
    var: Var | None = target.var
    while var is not None and var not in rec.picked_from:
        var = None if (view := var.producer) is None else views.possible_base(view, view.outputs.index(var))
    items = None if var is None else rec.picked_from[var]
    if items is None or not isinstance(content := items.content, Varying) or var not in content.taken:
        yield
        return
    item, index = content.taken[var]
    position = _clamped(rec, index, 0, length := rec.length(items), length)
    rec.emit(sequences.ERASE, [content, position], [others := Var()])
    yield
    rec.writable(items)
    items.content = _new(rec, sequences.PUT_BACK, [others, item, position], content.examples, content.sample)
    items.content.taken[var] = item, index


@handles(ON_LISTS, "append")
def _append(rec: Recording, items: List, item: Any) -> List:
    if isinstance(content := rec.writable(items), Varying):
        examples = [*content.examples, values.example_of(item)]
        items.content = _new(rec, sequences.INSERT, [content, item, None], examples, content.sample)
    else:
        content.append(item)
    return items


@handles(ON_LISTS, "insert")
def _insert(rec: Recording, items: List, index: Any, item: Any) -> None:
    content, index = _located(rec, index, rec.writable(items))
    if not isinstance(content, Varying):
        return content.insert(index, item)
    (examples := list(content.examples)).insert(values.example_of(index), values.example_of(item))
    index = _clamped(rec, index, 0, length := rec.length(List(content)), length)
    items.content = _new(rec, sequences.INSERT, [content, item, index], examples, content.sample)


def _clamped(rec: Recording, index: Any, low: Any, high: Any, length: Any) -> Any:
    """A slice's bound, counted from the front."""
    wrapped = rec.compute("add", index, rec.compute("mul", rec.compute("lt", index, 0), length))
    return rec.compute("min", rec.compute("max", wrapped, low), high)


@handles(ON_LISTS, "pop")
def _pop(rec: Recording, items: List, index: Any = -1) -> Any:
    content, index = _located(rec, index, rec.writable(items))
    if not isinstance(content, Varying):
        return _surely(rec, lambda: content.pop(index))
    item, examples = rec.item(content, index), list(content.examples)
    del examples[values.example_of(index) : values.example_of(index) + 1 or None]
    items.content = _new(rec, sequences.ERASE, [content, index], examples, content.sample)
    return item


@handles(ON_LISTS, "Delete")
def _delete(rec: Recording, items: List, index: Any) -> None:
    _pop(rec, items, index)


@handles(ON_LISTS, "_set_item")
def _set(rec: Recording, items: List, index: Any, item: Any) -> List:
    is_picked = isinstance(items.read(), Varying) and isinstance(item, Tensor)
    if is_picked and items.read().taken.get(item.var) == (item, index):  # It is there already, as after `+=`.
        return items
    if not isinstance(items.read(), Varying) and (rec.known(index) is not None or not _is_uniform(items.read())):
        _surely(rec, lambda: rec.writable(items).__setitem__(rec.pin(index, _NEEDS_INDEX), item))
        return items
    length = rec.length(items)
    index = _clamped(rec, index, 0, length, length)
    _pop(rec, items, index)
    _insert(rec, items, index, item)
    if isinstance(length, int):  # Its length stays known.
        items.content = [rec.item(items.content, position) for position in range(length)]
    return items


@handles(ON_LISTS, "extend add_")
def _extend(rec: Recording, items: List, others: List) -> List:
    if not isinstance(more := others.read(), Varying):
        for item in list(more):
            _append(rec, items, item)
        return items
    content = stored(rec, rec.writable(items), more.sample)
    args = [content, more, 0, rec.length(others), 1]
    items.content = _new(rec, sequences.EXTEND, args, content.examples + more.examples, more.sample)
    return items


@handles(ON_LISTS, "slice")
def _slice(rec: Recording, items: List, *bounds: Any) -> List:
    content = items.read()
    varies = any(isinstance(bound, Var) and rec.known(bound) is None for bound in bounds)
    if not isinstance(content, Varying) and not (varies and _is_uniform(content)):
        return List(content[slice(*rec.pin(bounds, _NEEDS_INDEX))])
    content = content if isinstance(content, Varying) else stored(rec, content, values.example_of(content[0]))
    length, step = rec.length(items), rec.pin(bounds[2], "It slices a list with a step that depends on the inputs.")
    ends = (0, length) if step > 0 else (-1, rec.compute("sub", length, 1))
    first, last = (
        end if bound is None else _clamped(rec, bound, *ends, length)
        for bound, end in zip(bounds, ends if step > 0 else ends[::-1])
    )
    args = [stored(rec, [], content.sample), content, first, range_length(rec, first, last, step), step]
    return List(_new(rec, sequences.EXTEND, args, content.examples[slice(*values.example_of(bounds))], content.sample))


@handles(ON_LISTS, "list copy")
def _copy(rec: Recording, items: List) -> List:
    return List(content if isinstance(content := items.read(), Varying) else list(content))


@handles(ON_LISTS, "reverse")
def _reverse(rec: Recording, items: List) -> None:
    rec.writable(items)
    items.content = _slice(rec, items, None, None, -1).content


@handles(ON_LISTS, "sort")
def _sort(rec: Recording, items: List, reverse: Any = False) -> None:
    ordered = sorted(rec.pin(items, "It sorts a list that depends on the inputs. Sort a tensor."), reverse=reverse)
    rec.writable(items)
    items.content = ordered


@handles(ON_LISTS, "remove")
def _remove(rec: Recording, items: List, item: Any) -> None:
    reason = "It searches a list for a value, and one of them depends on the inputs."
    _pop(rec, items, rec.pin(items, reason).index(rec.pin(item, reason)))


@handles(ON_LISTS, "clear")
@handles(ON_DICTS, "clear")
def _clear(rec: Recording, box: List | Dict) -> None:
    rec.writable(box)
    box.content = [] if isinstance(box, List) else {}


@handles(ON_LISTS, "mul")
def _repeat(rec: Recording, a: Any, b: Any) -> List:
    items, count = (a, b) if isinstance(a, List) else (b, a)
    return List(rec.items(items, NEEDS_LENGTH) * rec.pin(count, NEEDS_LENGTH))


handles(ON_LISTS, "len")(Recording.length)
handles(ON_LISTS, "add")(lambda rec, items, others: _extend(rec, _copy(rec, items), others))


def _key(rec: Recording, key: Any) -> Any:
    return key if isinstance(key, Tensor) else rec.pin(key, _NEEDS_KEY)


def _keyed(name: str, changes: bool, rec: Recording, box: Dict, key: Any, *rest: Any) -> Any:
    content = rec.writable(box) if changes else box.read()
    return _surely(rec, lambda: getattr(content, name)(_key(rec, key), *rest))


for _name, _method in {"_set_item": "__setitem__", "Delete": "__delitem__", "pop": "", "setdefault": ""}.items():
    handles(ON_DICTS, _name)(functools.partial(_keyed, _method or _name, True))
for _name in ("__getitem__", "__contains__", "get"):
    handles(ON_DICTS, _name)(functools.partial(_keyed, _name, False))
for _name in ("keys", "values", "items"):
    handles(ON_DICTS, _name)(functools.partial(lambda name, rec, box: List(list(getattr(box.read(), name)())), _name))
handles(ON_DICTS, "len")(lambda rec, box: len(box.read()))
handles(ON_DICTS, "copy dict")(lambda rec, box: Dict(dict(box.read())))
handles(ON_DICTS, "update")(lambda rec, box, other: rec.writable(box).update(other.read()))


@handles(ON_DICTS, "popitem")
def _pop_first(rec: Recording, box: Dict) -> tuple[Any, Any]:
    """TorchScript takes the oldest item, unlike Python."""
    keys = list(box.read())
    key = _surely(rec, lambda: keys[0])
    return key, rec.writable(box).pop(key)


@handles(ON_LISTS, "dict")
def new_dict(rec: Recording, pairs: List) -> Dict:
    return Dict({_key(rec, key): value for key, value in rec.items(pairs, NEEDS_LENGTH)})
