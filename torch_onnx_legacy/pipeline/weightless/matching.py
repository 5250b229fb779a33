"""Finds a model's weights in checkpoints: by their exact names, or after one prefix is removed from either side."""

import collections
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.pipeline.weightless.checkpoints import Checkpoint, Entry, Reader, Source, kind_of

Load = Callable[[], torch.Tensor]
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


class Wanted(NamedTuple):
    names: Sequence[str]
    """All that it has in the `state_dict`, as tied weights have several."""
    tensor: torch.Tensor
    """For its dtype and shape."""
    is_required: bool = True
    is_saved: bool = True
    """False for a non-persistent buffer or a plain attribute."""
    is_built_in: bool = False
    """Whether the graph was made from the values of `tensor`, so that a checkpoint may only repeat those."""


def match(
    sources: Sequence[Source | Sequence[Source]], wanted: Mapping[str, Wanted], other_names: Iterable[str] = ()
) -> dict[str, Load]:
    """What loads each of `wanted` that the sources hold. One error lists everything that does not fit."""
    sources = [x for source in sources for x in (source if isinstance(source, (list, tuple)) else [source])]
    if not sources:
        raise InvalidArgumentError("Name at least one checkpoint: a state dict, a file, or a sharded one's index.")
    reader, names = Reader(), {*other_names, *(name for weight in wanted.values() for name in weight.names)}
    checkpoints = [reader.open(source) for source in sources]
    candidates: dict[str, list[tuple[str, Entry]]] = collections.defaultdict(list)
    for checkpoint in checkpoints:
        for name, key in _pairs(checkpoint, names):
            place = f"{key!r} in {checkpoint.label}" if len(checkpoints) > 1 else repr(key)
            candidates[name].append((place, checkpoint.entries[key]))

    loads: dict[str, Load] = {}
    problems = collections.defaultdict(list)
    for own, weight in wanted.items():
        found = [candidate for name in weight.names for candidate in candidates.get(name, ())]
        if problem := _problem(own, weight, found):
            problems[problem[0]].append(problem[1])
        elif found:
            loads[own] = functools.partial(_converted, found[0][1].load, weight.tensor.dtype)
    if problems:
        lines = [f"  {kind} ({len(items)}): {', '.join(items)}." for kind, items in sorted(problems.items())]
        raise InvalidArgumentError("\n".join(["The checkpoint does not fit the model.", *lines]))
    return loads


def _converted(load: Load, dtype: torch.dtype) -> torch.Tensor:
    return load().to("cpu", dtype)


def _problem(own: str, weight: Wanted, found: list[tuple[str, Entry]]) -> tuple[str, str] | None:
    shape, kind = tuple(weight.tensor.shape), kind_of(weight.tensor)
    if not found and not weight.is_saved:
        return "missing, and in no state_dict: enable_fake_mode() keeps such buffers real", repr(own)
    if not found:
        return ("missing", repr(own)) if weight.is_required else None
    first = found[0][1]
    if not all(_same(first, entry) for _, entry in found[1:]):
        return "ambiguous", f"{own!r} could be {' or '.join(place for place, _ in found)}"
    if first.shape != shape:
        return "misshapen", f"{own!r} is {list(first.shape)} and not {list(shape)}"
    if first.kind != kind or kind == "quantized":
        return "of another kind", f"{own!r} is {first.kind} and the file needs {weight.tensor.dtype}"
    if weight.is_built_in and not _equal(_converted(first.load, weight.tensor.dtype), weight.tensor.cpu()):
        return "built into the graph with other values, so load it before the export", repr(own)
    return None


def _same(first: Entry, second: Entry) -> bool:
    return first.shape == second.shape and _equal(first.load().cpu(), second.load().cpu())


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and (torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True))


def pairs_by_prefix(names: Iterable[str], keys: Iterable[str]) -> dict[tuple[str, str], list[tuple[str, str]]]:
    """Every way to match a model's names to a checkpoint's keys, the one with most pairs first, and exact on a tie.

    A way is the prefix that is removed from the keys and the one that is removed from the names, one of them empty:
    `{("module.", ""): [("fc.bias", "module.fc.bias")]}`. What `torch.compile` adds is ignored on both sides.
    """
    name_of, endings = {_COMPILED.sub("", name): name for name in names}, collections.defaultdict(list)
    for plain, name in name_of.items():
        for prefix, rest in _splits(plain):
            endings[rest].append((prefix, name))
    found = collections.defaultdict(list, {("", ""): list[tuple[str, str]]()})
    for key in keys:
        plain = _COMPILED.sub("", key)
        for prefix, rest in [("", plain), *_splits(plain)]:
            if rest in name_of:
                found[prefix, ""].append((name_of[rest], key))
        for prefix, name in endings.get(plain, ()):
            found["", prefix].append((name, key))
    return dict(sorted(found.items(), key=lambda way: -len(way[1])))


def _splits(name: str) -> Iterable[tuple[str, str]]:
    return ((name[: index + 1], name[index + 1 :]) for index, letter in enumerate(name) if letter == ".")


def _pairs(checkpoint: Checkpoint, names: Collection[str]) -> list[tuple[str, str]]:
    """Each name with its key, for the prefix that matches most. If several prefixes do, for all of them."""
    ways = pairs_by_prefix(names, checkpoint.entries)
    if len(ways["", ""]) == (most := max(map(len, ways.values()))):
        return ways["", ""]
    best = {way: pairs for way, pairs in ways.items() if len(pairs) == most}
    if len(prefixes := sorted(prefix for _, prefix in best if prefix)) > 1:
        example = best["", prefixes[0]][0][1]
        owners = " or ".join(repr(prefix + example) for prefix in prefixes)
        raise InvalidArgumentError(f"The checkpoint is ambiguous: {example!r} in {checkpoint.label} could be {owners}.")
    return [pair for pairs in best.values() for pair in pairs]
