"""Finds the model that `package.module:name` or `file.py:name` stands for."""

import contextlib
import difflib
import importlib
import importlib.util
import inspect
import os
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch_onnx_legacy.errors import InvalidArgumentError

_FORM = "Write package.module:name or file.py:name, or the path of an archive."
_ARCHIVES = (".pt", ".pth", ".ts", ".jit", ".torchscript")


def split_reference(reference: str) -> tuple[str, str]:
    source, _, name = reference.rpartition(":")
    if reference.endswith((".pt2", *_ARCHIVES)) or (
        not source and os.path.isfile(reference) and zipfile.is_zipfile(reference)
    ):
        if not os.path.isfile(reference):
            raise InvalidArgumentError(f"There is no file {reference!r}. {_FORM} A checkpoint goes in --weights.")
        return reference, ""
    if reference.endswith((".ckpt", ".safetensors")):
        raise InvalidArgumentError(f"{reference!r} is not a model's code. {_FORM} A checkpoint goes in --weights.")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise InvalidArgumentError(f"{reference!r} names no model. {_FORM}")
    if source.endswith(".py") and not os.path.isfile(source):
        raise InvalidArgumentError(f"There is no file {source!r}.")
    return source, name


def load_model(source: str, name: str) -> Any:
    """A module is the model. So is a function that needs arguments; any other callable makes it."""
    import torch

    if not name:
        return source  # A saved model, which `export` opens.
    with _users_code(f"Importing {source!r}", source):
        found: Any = _import(source)
    for part in name.split("."):
        if not hasattr(found, part):
            guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(part, dir(found), n=1))
            raise InvalidArgumentError(f"{source!r} has no {name!r}.{guess}")
        found = getattr(found, part)
    if callable(found) and not isinstance(found, (torch.nn.Module, torch.export.ExportedProgram)):
        if not _needs_arguments(found):
            with _users_code(f"Calling {name}()", source):
                found = found()
        elif isinstance(found, type):
            raise InvalidArgumentError(f"The class {name} needs arguments. Name a function that makes the model.")
    if not callable(found) and not isinstance(found, torch.export.ExportedProgram):
        raise InvalidArgumentError(f"{name} gives a {type(found).__name__}, not a module or a function.")
    return found


def _needs_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return True
    return False


@contextlib.contextmanager
def _users_code(action: str, source: str) -> Iterator[None]:
    argv, sys.argv = sys.argv, [source]  # A script that parses its own flags must not see ours.
    try:
        yield
    except (Exception, SystemExit) as error:
        from torch_onnx_legacy.source.location import user_location
        from torch_onnx_legacy.verification.sarif import stack_of

        location = user_location(stack_of(error))
        is_users = location is not None and not location.file.startswith(("<", os.path.dirname(importlib.__file__)))
        where = f" at {location.file}:{location.line}" if location and is_users else ""
        raise InvalidArgumentError(f"{action} failed{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = argv


def _import(source: str) -> ModuleType:
    # An installed command, unlike `python -m`, does not look in the working folder by itself.
    sys.path.insert(0, os.getcwd())
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve()
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else "_exported_model"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
