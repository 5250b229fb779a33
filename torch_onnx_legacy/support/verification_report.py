"""`VerificationReport`, which `verify` returns and a `VerificationError` carries."""

import dataclasses
from typing import Literal

Status = Literal["passed", "failed", "not verified"]
_MOST_LINES = 12


@dataclasses.dataclass(frozen=True)
class Check:
    """One output on one set of inputs, or with `output` None, all outputs."""

    inputs: str
    """Such as "the example" or "batch=3"."""
    output: str | None
    status: Status
    message: str = ""
    max_error: float | None = None
    """The greatest absolute difference, where values were compared."""

    def __str__(self) -> str:
        what = self.inputs if self.output is None else f"{self.inputs}, output {self.output!r}"
        return f"{what}: {self.message or self.status}"


@dataclasses.dataclass(frozen=True)
class OperatorMismatch:
    """The first operator that gives another result in the runtime than in PyTorch, on the same arguments."""

    operator: str
    module: str
    file: str | None
    line: int | None
    message: str
    max_error: float | None = None


@dataclasses.dataclass(frozen=True)
class VerificationReport:
    """The result of `verify`. It is true only if `passed` is."""

    runtime: str
    checks: tuple[Check, ...]
    gaps: tuple[str, ...] = ()
    """What no check has covered: an output, a dynamic axis, or inputs that you gave."""
    first_mismatch: OperatorMismatch | None = None
    """What `op_level_debug=True` found."""
    tolerance: str | None = None
    """That of the tool chain, if it has one of its own."""
    on_cpu: tuple[str, ...] = ()
    """The layers that an NPU has left to the CPU."""
    reference: str = "eager PyTorch"
    """What the file was compared with."""
    subject: str = "The file"
    notes: tuple[str, ...] = ()
    """What was measured and not judged, such as how many tokens a file of a lower precision keeps."""

    @property
    def status(self) -> Status:
        return "failed" if self.mismatches else "not verified" if self.gaps else "passed"

    @property
    def passed(self) -> bool:
        """Whether nothing differed, and every output and every dynamic axis was checked."""
        return self.status == "passed"

    @property
    def mismatches(self) -> list[Check]:
        return [check for check in self.checks if check.status == "failed"]

    @property
    def not_verified(self) -> list[Check]:
        return [check for check in self.checks if check.status == "not verified"]

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        passed = [check for check in self.checks if check.status == "passed"]
        headline = {
            "passed": f"{self.subject} matches {self.reference}",
            "failed": f"{self.subject} does not match {self.reference}",
            "not verified": f"{self.subject} is not verified" + " in full" * bool(passed),
        }[self.status]
        counts = f"{len(passed)} passed, {len(self.mismatches)} failed, {len(self.not_verified)} not verified"
        lines = [f"{headline} on {self.runtime}: {counts}."]
        lines += _listing([f"mismatch on {check}" for check in self.mismatches])
        lines += _listing([f"not verified on {check}" for check in self.not_verified])
        lines += [] if self.mismatches else _listing(list(self.gaps))
        if passed and not self.mismatches:
            inputs = "; ".join(dict.fromkeys(check.inputs for check in passed))
            lines.append(f"  Matched, within {max(check.max_error or 0 for check in passed):.3g}, on: {inputs}.")
        lines += [f"  The tolerance is {self.tolerance}."] if self.tolerance else []
        lines += _listing([f"left to the CPU: {layer}" for layer in self.on_cpu])
        return "\n".join(lines + _listing(list(self.notes)))


def _listing(items: list[str]) -> list[str]:
    more = [f"and {len(items) - _MOST_LINES} more"] if len(items) > _MOST_LINES else []
    return [f"  {item}" for item in (*items[:_MOST_LINES], *more)]
