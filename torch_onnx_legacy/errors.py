"""The errors and warnings that an export raises."""

import linecache
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch_onnx_legacy.support.verification_report import VerificationReport


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}  {linecache.getline(self.file, self.line).strip()}".rstrip()


class Guard(NamedTuple):
    """A condition on sizes that the file checks at run time, because the model's code took one side of it."""

    condition: str
    """Such as "length <= 512". The node that fails is named `guard:` and this."""
    location: Location | None
    """Your line. None for the guard that axes of one name are equal."""

    def __str__(self) -> str:
        return self.condition + (f", from {self.location}" if self.location else "")


class Finding(NamedTuple):
    """One thing that an error or a warning says, with its place, for a report that tools read."""

    rule: str
    level: str
    """One of "error", "warning" and "note"."""
    message: str
    location: Location | None = None
    module: str = ""


class ExportError(RuntimeError):
    """The base of every error that this package raises."""

    _findings: tuple[Finding, ...] = ()


class InvalidArgumentError(ExportError, ValueError, TypeError):
    """An argument has the wrong type or value, or names something that does not exist."""


class InvalidExportOptionsError(InvalidArgumentError):
    """An option of the `dynamo_export` interface has the wrong type or value, or contradicts another."""


class CaptureError(ExportError):
    """The model could not be traced. Its own exception, if it raised one, is the cause."""


class ScriptLimitError(CaptureError):
    """A script runs on the example, but does something that has no form in the graph."""


class FrozenValueError(CaptureError):
    """Python code read an input's values, so the trace holds for the example alone."""


class StateError(CaptureError):
    """A later call of the model would differ from the first, and the file would not follow it."""


class UnsupportedOperatorError(ExportError):
    """Some operators have no exact form at the opset. `operators` lists their qualified names."""

    def __init__(self, message: str, operators: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.operators = operators


class WriteError(ExportError, OSError):
    """The file could not be written. An existing file is left as it was."""


class WeightsChangedError(ExportError):
    """The model's weights, which its program shares, have changed since the export."""


class RunError(ExportError):
    """ONNX Runtime is missing, or could not run the program on these arguments."""


class UnsatisfiedDependencyError(RunError):
    """Something that is needed is not installed. `package_name` says what."""

    def __init__(self, package_name: str, message: str) -> None:
        super().__init__(message)
        self.package_name = package_name

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.package_name, str(self))


class VerificationError(ExportError):
    """The file's results are not eager PyTorch's, so it was not written. `report` has every check."""

    def __init__(self, message: str, report: "VerificationReport | None" = None) -> None:
        super().__init__(message)
        self.report = report


ON_WARNING: ContextVar["Callable[[ExportWarning], None] | None"] = ContextVar("on_warning", default=None)


class ExportWarning(UserWarning):
    """The base of every warning that this package gives."""

    def __init__(self, *args: object, findings: tuple[Finding, ...] = ()) -> None:
        super().__init__(*args)
        self._findings = findings
        if listener := ON_WARNING.get():  # A report lists a warning even if Python's filters then drop it.
            listener(self)


class FrozenValueWarning(ExportWarning):
    """Python code fixed something that should follow the inputs, such as a size along a dynamic axis."""
