"""Reads a profile from TOML: a shipped one by its name, or the user's own by its path."""

import functools
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import onnx

from torch_onnx_legacy.errors import ExportWarning, InvalidArgumentError
from torch_onnx_legacy.options.targets import vocabulary
from torch_onnx_legacy.options.targets.profile import Profile

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 2
SHIPPED = Path(__file__).with_name("profiles")
_KEYS = vocabulary.spellings(
    "format_version name description min_opset max_opset max_ir_version allowed_ops avoid_ops missing_dtypes "
    "missing_kernels faults assume_finite static_shapes tool_chain precision max_rank limits layouts forms "
    "cpu_forms".split()
)


def shipped_targets() -> list[str]:
    """The names of the shipped profiles, each runtime's oldest first."""
    names = (path.stem for path in SHIPPED.glob("*.toml"))
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(8), name))


def load_profile(target: "str | os.PathLike[str] | Profile") -> Profile:
    """The profile with this name, or in this file. Raises `InvalidArgumentError`, naming the line at fault."""
    if isinstance(target, Profile):
        return target
    if not isinstance(target, (str, os.PathLike)):
        raise InvalidArgumentError(f"target must be a name or the path of a TOML file, not {target!r}.")
    text, names = os.fspath(target), shipped_targets()
    if isinstance(target, str) and text.strip().lower() in names:
        return _shipped(text.strip().lower())
    if isinstance(target, str) and not (text.lower().endswith(".toml") or os.sep in text or os.path.isfile(text)):
        try:
            vocabulary.resolve(text, vocabulary.spellings(names), "target")
        except LookupError as error:
            raise InvalidArgumentError(
                f"There is an {error} The targets are {', '.join(names)}, or the path of a .toml profile."
            ) from None
    return _Reader(Path(os.path.expanduser(text))).profile()


@functools.cache
def _shipped(name: str) -> Profile:
    return _Reader(SHIPPED / f"{name}.toml").profile()


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"Cannot read the profile {path}: {getattr(error, 'strerror', error)}.") from None
    # PowerShell's `>` writes UTF-16. Bytes of a code page are harmless in a comment, and `_string` warns of others.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


class _Reader:
    """A `place` is the keys and the value that lead to something in the file, by which its line is found."""

    def __init__(self, path: Path) -> None:
        self._path, self._text = path, _read_text(path)
        try:
            self._table = tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            line = re.search(r"at line (\d+)", str(error))
            number = line[1] if line else self._text.rstrip().count("\n") + 1
            raise InvalidArgumentError(f"{path}:{number}: this is not valid TOML: {error}.") from None

    def profile(self) -> Profile:
        self._check_version()
        readers: dict[str, Callable[[Any, list[str]], Any]] = {
            **dict.fromkeys(("format_version", "min_opset", "max_opset", "max_ir_version", "max_rank"), self._number),
            **dict.fromkeys(("assume_finite", "static_shapes"), self._flag),
            **dict.fromkeys(("forms", "cpu_forms"), functools.partial(self._by_operator, self._strings)),
            "limits": functools.partial(self._by_operator, self._limits),
            "layouts": self._strings,
            "tool_chain": functools.partial(self._choice, vocabulary.TOOL_CHAINS),
            "precision": functools.partial(self._choice, ("float32", "float16")),
            **dict.fromkeys(("name", "description"), self._string),
            **dict.fromkeys(("allowed_ops", "avoid_ops"), self._operators),
            "missing_dtypes": self._dtypes,
            "missing_kernels": self._kernels,
            "faults": lambda value, place: self._names(value, place, vocabulary.spellings(vocabulary.FAULTS), "fault"),
        }
        fields: dict[str, Any] = {}
        for written, value in self._table.items():
            key = self._name(written, [], _KEYS, "key")
            if key in fields:
                self._fail([written], f"{key} is given twice.")
            fields[key] = readers[key](value, [written])
        for key, example in (("format_version", FORMAT_VERSION), ("max_opset", 11)):
            if key not in fields:
                self._fail([], f"{key} is missing. Add a line such as `{key} = {example}` at the top.")
        del fields["format_version"]
        profile = Profile(**{"name": self._path.name, **fields})
        if not profile.opsets:
            self._fail(["min_opset"], "min_opset is above the highest opset that the profile allows.")
        return profile

    def _check_version(self) -> None:
        """Before all else, since a newer format may have keys that this one lacks."""
        for key, value in self._table.items():
            if key.lower() == "format_version" and self._number(value, [key]) > FORMAT_VERSION:
                problem = f"the profile has format version {value}, and this release reads up to {FORMAT_VERSION}."
                self._fail([key], f"{problem} Upgrade torch-onnx-legacy.")

    def _number(self, value: Any, place: list[str]) -> int:
        if type(value) is not int or value < 1:
            self._fail(place, f"{place[-1]} must be a whole number from 1, without quotes, not {value!r}.")
        return value

    def _string(self, value: Any, place: list[str]) -> str:
        if not isinstance(value, str):
            self._fail(place, f"{place[-1]} must be text in quotes, not {value!r}.")
        if "\N{REPLACEMENT CHARACTER}" in value:
            problem = f"{place[-1]} has letters that are not UTF-8, and reads as {value!r}. Save the file as UTF-8."
            warnings.warn(f"{self._where(place)}: {problem}", ExportWarning, stacklevel=1)
        return value

    def _flag(self, value: Any, place: list[str]) -> bool:
        if not isinstance(value, bool):
            self._fail(place, f"{place[-1]} must be true or false, without quotes, not {value!r}.")
        return value

    def _choice(self, choices: Sequence[str], value: Any, place: list[str]) -> str:
        return self._name(self._string(value, place), place, vocabulary.spellings(choices), place[-1].lower())

    def _strings(self, value: Any, place: list[str]) -> frozenset[str]:
        if not isinstance(value, list):
            self._fail(place, f"{place[-1]} must be a list of texts, each in quotes, not {value!r}.")
        return frozenset(self._string(item, place) for item in value)

    def _entries(self, table: Any, place: list[str]) -> Any:
        """Those of a table by operator."""
        if not isinstance(table, dict):
            self._fail(place, f"{place[-1]} must be a table: a line [{place[-1]}], and then a line for each operator.")
        for key in table:
            if key.lower() in _KEYS:
                self._fail([*place, key], f"{key} must come before the line [{place[-1]}].")
        return [(key, value) for key, value in table.items() if not self._is_too_new(key)]

    def _is_too_new(self, key: str) -> bool:
        """For the installed `onnx`, so that no file can have it. In a user's profile an unknown name is a mistake."""
        op_type, _, opset = key.partition("-")
        is_unknown = self._path.parent == SHIPPED and op_type not in vocabulary.operator_versions()
        return is_unknown or (opset.isdecimal() and int(opset) > onnx.defs.onnx_opset_version())

    def _by_operator(self, read: Callable[[Any, list[str]], Any], table: Any, place: list[str]) -> dict[str, Any]:
        known, entries = vocabulary.operator_spellings(), self._entries(table, place)
        return {self._name(key, place, known, "operator"): read(value, [*place, key]) for key, value in entries}

    def _limits(self, table: Any, place: list[str]) -> dict[str, int]:
        known = vocabulary.spellings(vocabulary.integer_attributes(vocabulary.operator_spellings()[place[-1].lower()]))
        if not isinstance(table, dict):
            self._fail(place, f"{place[-1]} must give each attribute's highest value, as in `{{ kernel_shape = 7 }}`.")
        return {self._name(key, place, known, "attribute"): self._number(table[key], [*place, key]) for key in table}

    def _operators(self, value: Any, place: list[str]) -> frozenset[str]:
        return self._names(value, place, vocabulary.operator_spellings(), "operator")

    def _dtypes(self, value: Any, place: list[str]) -> frozenset[str]:
        return self._names(value, place, vocabulary.DTYPE_SPELLINGS, "dtype")

    def _names(self, value: Any, place: list[str], known: Mapping[str, str], kind: str) -> frozenset[str]:
        if not isinstance(value, list) or not all(isinstance(word, str) for word in value):
            self._fail(place, f"{place[-1]} must be a list of {kind} names, each in quotes, not {value!r}.")
        return frozenset(self._name(word, place, known, kind) for word in value)

    def _name(self, word: str, place: list[str], known: Mapping[str, str], kind: str) -> str:
        try:
            return vocabulary.resolve(word, known, kind)
        except LookupError as error:
            self._fail([*place, word], str(error))

    def _kernels(self, table: Any, place: list[str]) -> dict[tuple[str, int, str], frozenset[str]]:
        missing: dict[tuple[str, int, str], frozenset[str]] = {}
        for key, value in self._entries(table, place):
            for schema in self._versions(key, place):
                here = [*place, key]
                if isinstance(value, dict):
                    known = vocabulary.spellings(
                        constraint.type_param_str
                        for version in vocabulary.operator_versions()[schema.name]
                        for constraint in version.type_constraints
                    )
                    gaps = {self._name(v, here, known, "type variable"): self._dtypes(value[v], here) for v in value}
                else:
                    gaps = {vocabulary.data_variable(schema): self._dtypes(value, here)}
                for variable, dtypes in gaps.items():
                    slot = schema.name, schema.since_version, variable
                    missing[slot] = missing.get(slot, frozenset()) | dtypes
        return missing

    def _versions(self, key: str, place: list[str]) -> list[Any]:
        """The schemas that `Clip` or `Clip-11` stands for: all of them, or the one in force at opset 11."""
        word, _, opset = key.partition("-")
        versions = vocabulary.operator_versions()[self._name(word, place, vocabulary.operator_spellings(), "operator")]
        if not opset:
            return versions
        earlier = [schema for schema in versions if opset.isdecimal() and schema.since_version <= int(opset)]
        if not earlier:
            first = min(schema.since_version for schema in versions)
            self._fail([*place, key], f"{word} has no version {opset!r}. Its first is {word}-{first}.")
        return [max(earlier, key=lambda schema: schema.since_version)]

    def _fail(self, place: Sequence[str], problem: str) -> NoReturn:
        raise InvalidArgumentError(f"{self._where(place)}: {problem}") from None

    def _where(self, place: Sequence[str]) -> str:
        code = re.sub(r"""("[^"\n]*"|'[^'\n]*')|#.*""", lambda match: match[1] or "", self._text)
        position = 0
        for depth, word in enumerate(place):
            # A key at the top starts its line, which tells it from the same word in a description.
            before = r"""^[ \t\["']*""" if depth == 0 else r"(?<!\w)"
            if found := re.compile(rf"{before}{re.escape(word)}(?!\w)", re.MULTILINE).search(code, position):
                position = found.end()
        line = code.count("\n", 0, position) + 1
        return f"{self._path}:{line}"
