"""Reads the option `dynamic_shapes`, which nests as the arguments do, into the dynamic axes of an `Interface`."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.options.settings import is_text
from torch_onnx_legacy.signature.arguments import Arguments, Signature
from torch_onnx_legacy.signature.interface import Axis, Interface
from torch_onnx_legacy.signature.structure import Structure, flatten


def declare_shapes(interface: Interface, given: Any, model: Any, signature: Signature, example: Arguments) -> None:
    """Add what `dynamic_shapes=given` says to `interface`. True stands for `Dim.AUTO` on every axis."""
    releases.require_export("dynamic_shapes, unlike dynamic_axes,")
    leaves = example.leaves
    if given is True:
        specs = [[torch.export.Dim.AUTO] * leaf.dim() if torch.is_tensor(leaf) else None for leaf in leaves]
    else:
        if hasattr(given, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
            given = _collected(given, model, example)
        specs = [spec for part, own in _arguments(given, signature, example) for spec in _specs(part, own, example)]
        varying = [i for i, leaf in enumerate(leaves) if not torch.is_tensor(leaf) and _number_varies(leaf, specs[i])]
        interface.numbers = {position: _kind(specs[position]) == "DYNAMIC" for position in varying}
    for position, (name, leaf, spec) in enumerate(zip(example.names, leaves, specs)):
        for axis, declared in _axes(name, leaf, spec).items():
            interface.make_dynamic(position, axis, declared.label, declared)


def _collected(collection: Any, model: Any, example: Arguments) -> Any:
    try:
        return collection.dynamic_shapes(model, *example.structure.fill(example.leaves))
    except Exception as error:
        raise InvalidArgumentError(f"dynamic_shapes does not fit the arguments: {error}") from error


@dataclasses.dataclass(frozen=True)
class _Part:
    """An argument, or something in one."""

    name: str
    structure: Structure
    start: int
    """The position of its first leaf."""

    def children(self) -> Iterator[tuple[Any, "_Part"]]:
        start = self.start
        for key, child in self.structure.children:
            yield key, _Part(f"{self.name}.{key}", child, start)
            start += len(child.paths())


def _arguments(given: Any, signature: Signature, example: Arguments) -> list[tuple[_Part, Any]]:
    """Each argument with its part of `given`."""
    (_, args), (_, kwargs) = _Part("", example.structure, 0).children()
    parts = [
        dataclasses.replace(part, name=signature.name((is_keyword, key)))
        for is_keyword, side in enumerate((args, kwargs))
        for key, part in side.children()
    ]
    rest = [part.name for part in parts[len(signature.positional) : len(args.structure.children)]]
    if isinstance(given, (list, tuple)):
        names = [part.name for part in parts]
        if rest and len(given) == len(parts) - len(rest) + 1 and _is_nest(given[len(signature.positional)]):
            names[names.index(rest[0]) : names.index(rest[-1]) + 1] = [signature.rest]
        if len(given) != len(names):
            raise InvalidArgumentError(f"dynamic_shapes has {len(given)} entries, but the arguments are {names}.")
        given = dict(zip(names, given))
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(
            f"dynamic_shapes must be a tuple, or a dict such as {{'x': {{0: Dim('batch')}}}}, not {given!r}."
        )
    given = dict(given)
    if rest and isinstance(given.get(signature.rest), (list, tuple)) and len(given[signature.rest]) == len(rest):
        given.update(zip(rest, given.pop(signature.rest)))
    names = [part.name for part in parts]
    for name in signature.all_names[-1:]:  # The name of `**kwargs`.
        if name not in names and isinstance(inner := given.get(name), Mapping) and set(inner) <= set(names):
            given.update(given.pop(name))
    if unknown := [name for name in given if name not in names and (given[name] or name not in signature.all_names)]:
        raise InvalidArgumentError(f"dynamic_shapes names {unknown[0]!r}, which is none of the arguments {names}.")
    return [(part, given.get(part.name)) for part in parts]


def _is_nest(spec: Any) -> bool:
    """Whether it is for several tensors, and not the list of one tensor's axes."""
    return isinstance(spec, (list, tuple)) and any(isinstance(item, (Mapping, list, tuple)) for item in spec)


def _specs(part: _Part, spec: Any, example: Arguments) -> list[Any]:
    """One for each of the part's leaves."""
    count = len(part.structure.paths())
    if spec is None or part.structure.is_leaf or not count:
        return [spec] * count
    children = dict(part.children())
    value = part.structure.fill(x.detach() if torch.is_tensor(x) else x for x in example.leaves[part.start :])
    tensors = releases.tree_leaves(value)
    if not isinstance(value, (Mapping, list, tuple)) and all(x is not value for x in tensors):
        # A class that is registered with torch, such as a cache, has an order of its own.
        specs = releases.tree_leaves(spec, lambda x: not _is_nest([*x.values()] if isinstance(x, Mapping) else x))
        if len(tensors) == len(specs):
            by_tensor = {id(tensor): own for tensor, own in zip(tensors, specs)}
            return [by_tensor.get(id(leaf)) for leaf in flatten(value)[0]]
    if isinstance(spec, (list, tuple)) and len(spec) == len(children):
        spec = dict(zip(children, spec))
    if not isinstance(spec, Mapping) or not all(key in children for key in spec):
        raise InvalidArgumentError(
            f"dynamic_shapes must nest as the arguments do, but has {spec!r} for {part.name!r}, "
            f"which holds {list(children)}."
        )
    return [found for key, child in children.items() for found in _specs(child, spec.get(key), example)]


def _number_varies(number: Any, spec: Any) -> bool:
    if spec is None or _kind(spec) == "STATIC":
        return False
    if type(number) is not int or _kind(spec) is None:
        raise InvalidArgumentError(
            f"dynamic_shapes has {spec!r} for the number {number!r}. An int takes Dim.DYNAMIC, and other numbers None."
        )
    return True


def _kind(spec: Any) -> str | None:
    """The name of `Dim.AUTO`, `Dim.DYNAMIC` or `Dim.STATIC`."""
    return spec.type.name if isinstance(spec, type(torch.export.Dim.AUTO)) else None


def _axes(name: str, leaf: Any, spec: Any) -> dict[int, Axis]:
    if spec is None or not torch.is_tensor(leaf):
        return {}
    if isinstance(spec, (list, tuple)) and len(spec) == leaf.dim():
        spec = dict(enumerate(spec))
    if not isinstance(spec, Mapping) or not all(
        type(axis) is int and -leaf.dim() <= axis < leaf.dim() for axis in spec
    ):
        raise InvalidArgumentError(
            f"dynamic_shapes has {spec!r} for {name!r}, whose shape is {list(leaf.shape)}. "
            "Give a dict by axis, or a list with an entry for each axis."
        )
    axes = {}
    for axis, dim in spec.items():
        where, size = f"axis {axis} of {name!r}", leaf.shape[axis]
        if dim is None or _kind(dim) == "STATIC" or (type(dim) is int and dim == size):
            continue
        axes[axis % leaf.dim()] = found = _axis(dim, where)
        if not found.low <= size <= found.high:
            raise InvalidArgumentError(
                f"dynamic_shapes allows {found.low} to {found.high} on {where}, but the example has {size}."
            )
    return dict(sorted(axes.items()))


def _axis(dim: Any, where: str) -> Axis:
    if is_text(dim) and dim:
        return Axis(dim)
    if not isinstance(dim, torch.export.Dim) and _kind(dim) is None:
        raise InvalidArgumentError(
            f"dynamic_shapes has {dim!r} for {where}, where a torch.export.Dim, a name, its own size or None belongs."
        )
    low, high = int(dim.min or 0), math.inf if dim.max is None or dim.max >= 2**62 else int(dim.max)
    if _kind(dim) is not None:
        return Axis(None, low, high, is_optional=_kind(dim) == "AUTO")
    root = _axis(dim.root, where) if hasattr(dim, "root") else None
    return Axis(dim.__name__, low, high, root=root, derive=getattr(dim, "fn", None))
