"""Remembers how a loader made a tensor from checkpoints that it has not read, so that it can be made again later.

A loader may rename, cast, split and join what it reads: `w = torch.cat([saved["q"], saved["k"]]).float()`. On meta
tensors that costs nothing, and `origin_of(w).load()` then does the same to the real ones.
"""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy import releases

_WRITES = re.compile(r"__(setitem|iadd|isub|imul|itruediv|idiv|ipow)__|(?!requires_grad|detach)\w*[^_]_")


class Origin(NamedTuple):
    checkpoints: Callable[[], Sequence[Any]]
    """Gives all that the loader has opened."""
    load: Callable[[], torch.Tensor]


# By storage and then by view, since `nn.Parameter(x)` is another object than `x`.
_KNOWN: "weakref.WeakKeyDictionary[Any, dict[Any, Origin]]" = weakref.WeakKeyDictionary()


def _views(tensor: Any) -> dict[Any, Origin]:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and releases.has_storage(tensor)
    return _KNOWN.setdefault(releases.storage_of(tensor), {}) if is_plain else {}


def _view(tensor: torch.Tensor) -> Any:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def origin_of(tensor: torch.Tensor) -> Origin | None:
    return views.get(_view(tensor)) if (views := _views(tensor)) else None


def set_origin(tensor: torch.Tensor, origin: Origin) -> None:
    _views(tensor)[_view(tensor)] = origin


def copy_origin(target: torch.Tensor, source: torch.Tensor) -> None:
    """As `target.copy_(source)`."""
    origin, dtype, shape = origin_of(source), target.dtype, target.shape
    _views(target).clear()
    if origin is not None:
        set_origin(target, origin._replace(load=lambda: origin.load().to(dtype).expand(shape)))


def following(func: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function of torch's. Its results get an origin if all its meta arguments have one."""
    result, name = func(*args, **kwargs), getattr(func, "__name__", "")
    absent = [x for x in releases.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.is_meta]
    if _WRITES.fullmatch(name) or "out" in kwargs:
        for written in releases.tree_leaves(kwargs.get("out")) if "out" in kwargs else absent[:1]:
            _views(written).clear()
        return result
    if not absent or "rand" in name or "empty" in name:
        return result
    origins = {id(x): origin for x in absent if (origin := origin_of(x))}
    if all(id(x) in origins for x in absent):
        call = releases.tree_map(lambda x: origins[id(x)].load if id(x) in origins else lambda: x, (args, kwargs))
        for index, part in enumerate(releases.tree_leaves(result)):
            if isinstance(part, torch.Tensor) and part.is_meta and origin_of(part) is None:
                set_origin(part, origins[id(absent[0])]._replace(load=functools.partial(_again, func, call, index)))
    return result


def _again(func: Any, call: Any, index: int) -> torch.Tensor:
    args, kwargs = releases.tree_map(lambda make: make(), call)
    return releases.tree_leaves(func(*args, **kwargs))[index]
