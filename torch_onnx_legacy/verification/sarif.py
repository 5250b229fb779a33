"""Writes what an export found as SARIF 2.1.0, the format that editors and code review tools read."""

import contextlib
import json
import os
import sys
import traceback
import urllib.parse
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch_onnx_legacy.encoding import files
from torch_onnx_legacy.errors import ON_WARNING, ExportWarning, Finding, InvalidArgumentError, Location, WriteError
from torch_onnx_legacy.source.location import format_stack, user_location
from torch_onnx_legacy.version import __version__

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_RULES = {
    "unsupported-operator": "An operator has no exact form at the opset, or on the target.",
    "frozen-value": "Python code read an input's values.",
    "frozen-size": "Python code fixed a size along a dynamic axis.",
    "narrow-axis": "The model runs at only one size of a dynamic axis.",
    "guard": "The file checks a condition on sizes at run time.",
    "state": "A later call of the model would differ from the first.",
    "mismatch": "An output of the file is not eager PyTorch's.",
    "operator-mismatch": "The first operator whose result is not eager PyTorch's.",
    "not-verified": "Something could not be compared with eager PyTorch.",
    "export-warning": "The export gave a warning.",
    "export-error": "The export failed.",
}
_FINDINGS: ContextVar[list[Finding] | None] = ContextVar("findings", default=None)


def record(findings: Iterable[Finding]) -> None:
    """Add to the report of the export in progress, if it has one."""
    if (recorded := _FINDINGS.get()) is not None:
        recorded.extend(findings)


@contextlib.contextmanager
def reporting(destination: Any, f: Any) -> Iterator[None]:
    """Gathers the warnings given and the error raised within, and writes them to `destination` unless that is None."""
    if destination is None:
        yield
        return
    path = _checked_path(destination, f)
    findings: list[Finding] = []
    try:
        with contextlib.ExitStack() as undo:
            undo.callback(_FINDINGS.reset, _FINDINGS.set(findings))
            undo.callback(ON_WARNING.reset, ON_WARNING.set(_record_warning))
            yield
    except Exception as error:
        if not isinstance(error, ExportWarning):  # One that Python's filters have made an error is there already.
            findings += getattr(error, "_findings", ()) or [
                Finding("export-error", "error", str(error), _origin(error))
            ]
        with contextlib.suppress(WriteError):  # The export's own error matters more.
            _write(path, findings, succeeded=False)
        raise
    _write(path, findings, succeeded=True)


def _checked_path(destination: Any, f: Any) -> Path:
    if not isinstance(destination, (str, os.PathLike)):
        raise InvalidArgumentError(f"report must be the path of a file, such as 'export.sarif', not {destination!r}.")
    try:
        path = Path(os.path.realpath(files.checked_destination(destination, None)))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(str(error).replace("f must", "report must", 1)) from None
    name = os.fsdecode(f) if isinstance(f, (str, bytes, os.PathLike)) else ""
    if name and "\0" not in name and str(path) in (os.path.realpath(name), os.path.realpath(f"{name}.data")):
        raise InvalidArgumentError(f"report would overwrite the model, {os.fspath(destination)!r}.")
    return path


def _record_warning(warning: ExportWarning) -> None:
    caller = user_location(format_stack(sys._getframe()))
    record(warning._findings or [Finding("export-warning", "warning", str(warning), caller)])


def _origin(error: Exception) -> Location | None:
    """The user's line that raised the error's cause, else the one that called the export."""
    return user_location(stack_of(error.__cause__ or error) + format_stack(sys._getframe()))


def stack_of(error: BaseException) -> str:
    """The error's traceback, in the form that `user_location` reads."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return "".join(f"{frame.filename}({frame.lineno}): {frame.name}\n" for frame in frames)


def _write(path: Path, findings: list[Finding], succeeded: bool) -> None:
    rules = [{"id": rule, "shortDescription": {"text": text}} for rule, text in _RULES.items()]
    run = {
        "tool": {"driver": {"name": "torch-onnx-legacy", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": succeeded}],
        "results": [_result(finding) for finding in dict.fromkeys(findings)],
    }
    text = json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)
    try:
        files.replace_together({path: [f"{text}\n".encode()]}, lambda _: None)
    except OSError as error:
        raise WriteError(f"Could not write {str(path)!r}: {error.strerror or error}.") from error


def _result(finding: Finding) -> dict[str, Any]:
    place: dict[str, Any] = {}
    if (location := finding.location) is not None and not location.file.startswith("<"):
        region = {"startLine": max(1, location.line)}
        place["physicalLocation"] = {"artifactLocation": {"uri": _uri(location.file)}, "region": region}
    if finding.module:
        place["logicalLocations"] = [{"fullyQualifiedName": finding.module, "kind": "module"}]
    return {
        "ruleId": finding.rule,
        "level": finding.level,
        "message": {"text": finding.message or _RULES[finding.rule]},
        "locations": [place] if place else [],
    }


def _uri(file: str) -> str:
    """Relative to the working folder where it lies within it, which is how review tools find it in a repository."""
    path = Path(os.path.abspath(file))
    if path.is_relative_to(Path.cwd()):
        return urllib.parse.quote(os.fsencode(path.relative_to(Path.cwd()).as_posix()))
    return path.as_uri()
