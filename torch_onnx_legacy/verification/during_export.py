"""What `verify=` and `op_level_debug=` do within an export."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch_onnx_legacy.errors import ExportWarning, Finding, InvalidArgumentError, Location, RunError, VerificationError
from torch_onnx_legacy.options.targets.profile import Profile
from torch_onnx_legacy.pipeline.conversion import Conversion
from torch_onnx_legacy.source.location import user_location
from torch_onnx_legacy.support.verification_report import OperatorMismatch
from torch_onnx_legacy.verification import sarif
from torch_onnx_legacy.verification.operator_level import Search, first_mismatch
from torch_onnx_legacy.verification.subject import Subject
from torch_onnx_legacy.verification.verifying import Settings, Verifier

_OPTIONS = ("inputs", "rtol", "atol", "runtime")


def checked_settings(verify: Any, op_level_debug: Any, target: Profile | None = None) -> Settings | None:
    if isinstance(verify, Mapping):
        if unknown := [key for key in verify if key not in _OPTIONS]:
            raise InvalidArgumentError(f"verify has the key {unknown[0]!r}. Its keys are {', '.join(_OPTIONS)}.")
        return Settings.checked(**verify, target=target)
    if verify is not None and not isinstance(verify, int):
        raise InvalidArgumentError(f"verify must be True, False or a dict of options, not {verify!r}.")
    return Settings.checked() if verify or op_level_debug else None


def verify_conversion(
    conversion: Conversion, model: Any, settings: Settings, op_level_debug: bool
) -> Iterator[ExportWarning]:
    """Sets `program.verification`. Raises on a mismatch, and yields a warning for what is left open."""
    program, example = conversion.program, conversion.example
    verifier = Verifier(Subject.of_program(program), model, example, settings)
    report, search, advice = (
        verifier.report(bool(program._calling.state)),
        Search(),
        "Pass op_level_debug=True to find the operator.",
    )
    if op_level_debug:
        search, advice = _search(conversion, verifier, settings)
    program.verification = report = dataclasses.replace(report, first_mismatch=search.mismatch)
    culprits = () if search.mismatch is None else (_finding(search.mismatch, bool(report.mismatches)),)
    findings = conversion.lowered.findings
    frozen = [found for found in findings.itemized() if found.rule != "guard"]
    caller = user_location(conversion.blueprint.caller)
    sarif.record(Finding("not-verified", "note", f"Not verified on {c}", caller) for c in report.not_verified)
    if report.mismatches:
        if frozen and not culprits:
            advice = f"{findings.frozen_text()}\n{advice}" if op_level_debug else findings.frozen_text()
        location = next((suspect.location for suspect in (*culprits, *frozen)), caller)
        error = VerificationError(f"{report}\n{advice}", report)
        mismatches = (Finding("mismatch", "error", f"Mismatch on {check}", location) for check in report.mismatches)
        error._findings = (*culprits, *mismatches)
        raise error
    if culprits:
        yield ExportWarning(f"No output differs, but an operator's result does.\n{advice}", findings=culprits)
    if report.gaps:
        gaps = tuple(Finding("not-verified", "warning", gap, caller) for gap in report.gaps)
        yield ExportWarning(str(report), findings=gaps)


def _search(conversion: Conversion, verifier: Verifier, settings: Settings) -> tuple[Search, str]:
    """On the first inputs that failed, else on the example. Returns also what to tell the user."""
    subject = verifier.subject
    arguments = subject.on_pixels(verifier.first_failing or conversion.example)
    given = dict(zip(arguments.names, arguments.leaves))
    leaves = [given.get(name) for name in conversion.example.names]
    leaves += [item.start_for(given) for item in subject.calling.state.values()]
    try:
        search = first_mismatch(conversion.blueprint, leaves, subject.feeds(arguments, with_weights=False), settings)
    except RunError as error:
        return Search(), f"The operators could not be compared. {error}"
    if search.mismatch is not None:
        return search, search.mismatch.message
    skipped = f" Not compared: {', '.join(sorted(search.skipped))}." if search.skipped else ""
    return search, (
        f"None of the {search.compared} operators compared differs by itself. Look for Python code that took "
        f"another path than on the example, for the runtime's optimizer, or for rounding that adds up.{skipped}"
    )


def _finding(mismatch: OperatorMismatch, is_error: bool) -> Finding:
    location = Location(mismatch.file, mismatch.line) if mismatch.file and mismatch.line else None
    return Finding("operator-mismatch", "error" if is_error else "warning", mismatch.message, location, mismatch.module)
