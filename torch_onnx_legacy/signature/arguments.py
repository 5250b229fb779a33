"""Flattens and names a call's arguments: `forward(x, state=(h, c))` has `x`, `state.0`, `state.1`."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.signature.structure import Path, Structure, flatten

_Kind = inspect.Parameter


class Signature(NamedTuple):
    """The names of the model's parameters, as far as Python can tell."""

    positional: tuple[str, ...] = ()
    rest: str = "args"
    all_names: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Any) -> "Signature":
        model = releases.uncompiled(model)
        function: Any = model.forward if isinstance(model, torch.nn.Module) else model
        if isinstance(function, (torch.ScriptFunction, torch.ScriptMethod)):
            schema: Any = function.schema
            names = tuple(a.name for a in schema.arguments[isinstance(function, torch.ScriptMethod) :])
            return cls(names, all_names=names)
        try:
            parameters = inspect.signature(function).parameters
        except (TypeError, ValueError):
            return cls(rest="input")
        kinds = {name: parameter.kind for name, parameter in parameters.items()}
        positional = tuple(
            n for n, kind in kinds.items() if kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
        )
        return cls(
            positional, next((n for n, kind in kinds.items() if kind is _Kind.VAR_POSITIONAL), "args"), tuple(kinds)
        )

    def name(self, path: Path) -> str:
        """`path` leads into `(args, kwargs)`. The name is the parameter's, then the keys within its argument."""
        is_keyword, key, *inner = path
        if is_keyword:
            head = [key]
        elif key < len(self.positional):
            head = [self.positional[key]]
        else:
            head = [self.rest, key - len(self.positional)]
        keys = [part for key in (*head, *inner) for part in (key if isinstance(key, tuple) else (key,))]
        # Other keys' text may hold a memory address, and the same model must give the same file.
        return ".".join(str(key) if isinstance(key, (str, int, float)) else type(key).__name__ for key in keys)


class Arguments(NamedTuple):
    signature: Signature
    leaves: list[Any]
    structure: Structure
    """Rebuilds `(args, kwargs)`."""
    names: list[str]
    constants: dict[str, Any]
    """What is neither a tensor nor a number, by name."""

    @classmethod
    def of(cls, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        leaves, structure = flatten((tuple(args), dict(kwargs)))
        constants = {signature.name(path): value for path, value in structure.constants().items()}
        return cls(signature, leaves, structure, [signature.name(path) for path in structure.paths()], constants)


def example_arguments(signature: Signature, args: Any, kwargs: Any) -> Arguments:
    """Read `export`'s `args` and `kwargs`."""
    if type(args) is not tuple:
        args = (args,)
    if kwargs is None:
        args, kwargs = (args[:-1], args[-1]) if args and _holds_keywords(args[-1]) else (args, {})
    elif not isinstance(kwargs, Mapping):
        raise InvalidArgumentError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    else:
        order = {name: position for position, name in enumerate(signature.all_names)}
        kwargs = dict(sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order))))
    if not all(isinstance(key, str) for key in kwargs):
        raise InvalidArgumentError(
            "Keyword arguments need strings for keys. To pass a dict as the last positional argument, add {} after it."
        )
    arguments = Arguments.of(signature, args, kwargs)
    for name, value in (*zip(arguments.names, arguments.leaves), *arguments.constants.items()):
        _check_example(name, value)
    return arguments


def _holds_keywords(value: Any) -> bool:
    return isinstance(value, dict) and not dataclasses.is_dataclass(value)


def _check_example(name: str, value: Any) -> None:
    if isinstance(value, np.ndarray):
        raise InvalidArgumentError(f"The argument {name!r} is a NumPy array. Convert it with torch.from_numpy().")
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
        raise InvalidArgumentError(f"The argument {name!r} is a sparse or nested tensor. Pass a dense one.")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InvalidArgumentError(f"The argument {name!r} does not fit into int64.")
