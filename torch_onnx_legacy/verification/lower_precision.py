"""What `verify=` adds under `precision=`, once the float model has matched: the smaller file must run."""

import dataclasses
import math
import warnings

import torch

from torch_onnx_legacy.errors import ExportWarning, RunError, VerificationError
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.signature.structure import flatten
from torch_onnx_legacy.source.location import users_stack_level
from torch_onnx_legacy.tensors.comparison import compare
from torch_onnx_legacy.verification.verifying import Settings


def verify_smaller(program: ONNXProgram, settings: Settings) -> None:
    """Its error is measured in the runtime as it is deployed, and judged only by a tolerance that the user gave."""
    shrinking, report, tolerance = program._shrinking, program.verification, settings.tolerance
    assert shrinking is not None and report is not None
    program.verification = dataclasses.replace(report, subject="The float model")
    try:
        examples, expected = shrinking.expected(program._float_model)
    except RunError as error:
        gap = f"The file of the lower precision was not run. {error}"
        program.verification = dataclasses.replace(program.verification, gaps=(*report.gaps, gap))
        warnings.warn(ExportWarning(gap), stacklevel=users_stack_level())
        return
    head = f"With precision={shrinking.options.precision!r} the file"
    try:
        session = settings.runtime.load(program._model, optimize=True)
        results = [session.run(feeds) for feeds in examples]
    except RunError as error:
        raise VerificationError(f"{head} does not run. {error}", program.verification) from None
    found = shrinking.report(program._float_model, program._model, expected, results, f", in {settings.runtime.name}")
    vars(program)["precision_report"] = found
    for index, (name, measured) in enumerate(found.errors.items()):
        for want, got in zip(*(flatten([each[index] for each in side])[0] for side in (expected, results))):
            problem = None
            if tolerance.rtol is not None or tolerance.atol is not None:
                problem = compare(want, got, tolerance, lambda: None).problem
            elif math.isinf(measured.largest) and torch.isfinite(want).all() and not torch.isfinite(got).all():
                problem = "it is not finite"
            if problem is not None:
                problem = problem.replace("PyTorch", "the float model")
                raise VerificationError(f"{head} differs in {name!r}: {problem}.\n{found}", program.verification)
