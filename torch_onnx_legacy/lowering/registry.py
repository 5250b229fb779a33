"""The tables of symbolic functions, one for each opset."""

import functools
import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.lowering.promotion import Promotion

F = TypeVar("F", bound=Callable[..., Any])
_PACKAGE = "torch_onnx_legacy.symbolics"
INDEX = Path(__file__).with_name("families.json")
"""The operators in each file of `symbolics/`, so that an export imports only the files that it needs."""
BASE_OPSET = 9  # Lower opsets use its table, and are refused node by node.


class Entry(NamedTuple):
    function: Callable[..., Any]
    since: int
    promotion: Promotion | None
    is_built_in: bool


_built_in: dict[str, dict[int, Entry]] = {}
_users: dict[str, dict[int, Entry]] = {}
_files: dict[str, set[str]] = {}


def symbolic(*names: str, since: int = BASE_OPSET, promote: Promotion | None = None) -> Callable[[F], F]:
    """Register the decorated function as the way to export these operators, from the opset `since` on.

    A name is an operator (`aten::sum`) or one overload (`aten::sum.dim_IntList`), which then takes precedence. The
    function gets the graph context and the operator's arguments, with the type promotion `promote` applied. A
    function of yours lies over the package's own, and inherits its promotion.
    """
    for name in names or (None,):
        if not isinstance(name, str) or "::" not in name:
            raise InvalidArgumentError(f"An operator's name has the form 'namespace::name', which {name!r} has not.")
    if not isinstance(since, int):
        raise InvalidArgumentError(f"since must be an opset's number, not {since!r}.")

    def register(function: F) -> F:
        module = _importing()
        is_built_in = module.startswith(f"{_PACKAGE}.")
        for name in names:
            if is_built_in:
                _files.setdefault(module.removeprefix(f"{_PACKAGE}."), set()).add(name.partition(".")[0])
            versions = (_built_in if is_built_in else _users).setdefault(name, {})
            if is_built_in and since in versions:
                raise ValueError(f"{name} is registered twice for opset {since}")
            versions[since] = Entry(function, since, promote, is_built_in)
        lookup.cache_clear()
        return function

    return register


def _importing() -> str:
    """The innermost module whose top level is running."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""


@functools.cache
def lookup(name: str, overload: str, opset: int) -> Entry | None:
    """The symbolic with the highest `since` that is not above `opset`."""
    _load(_homes().get(name) or _all_files())  # The index may not know an operator that has just been added.
    keys = (f"{name}.{overload or 'default'}", name)
    own, user = (_newest(table, keys, max(opset, BASE_OPSET)) for table in (_built_in, _users))
    if user is not None and own is not None and user.promotion is None:
        return user._replace(promotion=own.promotion)
    return user or own


def _newest(table: dict[str, dict[int, Entry]], keys: tuple[str, ...], opset: int) -> Entry | None:
    for key in keys:
        if usable := [since for since in table.get(key, ()) if since <= opset]:
            return table[key][max(usable)]
    return None


def built_in_table() -> dict[str, dict[int, Entry]]:
    """The package's own symbolics, by name and by `since`."""
    _load(_all_files())
    return _built_in


def names() -> list[str]:
    """The operators and overloads that have a symbolic at some opset."""
    return [*built_in_table(), *_users]


def operators_by_file() -> dict[str, list[str]]:
    """The operators that each file registers: `{"nn.activation": ["aten::relu", ...], ...}`."""
    _load(_all_files())
    return {file: sorted(_files[file]) for file in sorted(_files)}


@functools.cache
def _homes() -> dict[str, tuple[str, ...]]:
    homes: dict[str, tuple[str, ...]] = {}
    for file, names in json.loads(INDEX.read_bytes()).items():
        homes.update({name: (*homes.get(name, ()), file) for name in names.split()})
    return homes


@functools.cache
def _all_files() -> tuple[str, ...]:
    files = sorted(Path(_symbolics_package().__path__[0]).glob("*/[!_]*.py"))
    return tuple(f"{file.parent.name}.{file.stem}" for file in files)


@functools.cache
def _load(files: tuple[str, ...]) -> None:
    _symbolics_package()
    for file in files:
        importlib.import_module(f"{_PACKAGE}.{file}")


def _symbolics_package() -> ModuleType:
    # In a checkout the folder lies beside the package, and belongs to this copy of the code, whatever is installed.
    package = Path(__file__).parent.parent
    beside = package.parent / "symbolics" / "__init__.py"
    if _PACKAGE not in sys.modules and not (package / "symbolics").is_dir() and beside.is_file():
        spec = importlib.util.spec_from_file_location(_PACKAGE, beside)
        assert spec is not None and spec.loader is not None
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_PACKAGE])
    return importlib.import_module(_PACKAGE)
