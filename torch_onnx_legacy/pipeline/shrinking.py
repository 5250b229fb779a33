"""Takes a finished float model to the precision that was asked for, and measures what that costs."""

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.refusal import Refusal
from torch_onnx_legacy.encoding import writer
from torch_onnx_legacy.errors import (
    ExportWarning,
    RunError,
    UnsatisfiedDependencyError,
    UnsupportedOperatorError,
)
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.options.targets.checking import Problem, check_model
from torch_onnx_legacy.pipeline.observing import Feeds, ranges_of, results_of
from torch_onnx_legacy.precision.calibrated import Calibrated
from torch_onnx_legacy.precision.copying import Copier, Ranges
from torch_onnx_legacy.precision.float16 import Float16
from torch_onnx_legacy.precision.weights_only import WeightsOnly
from torch_onnx_legacy.signature.structure import flatten
from torch_onnx_legacy.source.location import users_stack_level
from torch_onnx_legacy.support.precision_report import OutputError, PrecisionReport

_SAMPLES = 4  # Of the calibration's examples, for the report.
_MOST_REASONS = 4
_READ_BY_INFERENCE = 1024  # Bytes.


@dataclasses.dataclass
class Shrinking:
    options: Options
    calibration: Callable[[], Iterable[Feeds]] | None
    guesses: Callable[[], Iterable[Feeds]]
    """Without a calibration, the first of these on which the model runs is used."""
    guessed: str
    """What the report calls that."""
    state: Mapping[str, str] = dataclasses.field(default_factory=dict)
    _samples: list[Feeds] = dataclasses.field(default_factory=list)

    def smaller(self, model: ir.Model) -> ir.Model:
        options = self.options
        try:
            result = self._copier(model).run(model)
        except Refusal as refusal:
            raise self._refused([refusal.reason]) from None
        if options.target is not None:
            known = {problem.message for problem in _problems(model, options)}
            if found := [f"{problem}." for problem in _problems(result, options) if problem.message not in known]:
                raise self._refused(found)
        if set(writer.initializers(model).values()) <= set(writer.initializers(result).values()):
            _warn(f"precision={options.precision!r} saves nothing: no layer has a weight that it applies to.")
        return result

    def _copier(self, model: ir.Model) -> Copier:
        if self.options.precision == "int8":
            return Calibrated(model.graph, self.options, self._ranges(model))
        if self.options.precision == "float16":
            return Float16(model.graph, self.options, self._ranges(model))
        self._samples = list(itertools.islice(self.calibration(), _SAMPLES)) if self.calibration else []
        return WeightsOnly(model.graph, self.options, 8 if self.options.precision == "int8-weights" else 4)

    def _refused(self, reasons: Sequence[str]) -> UnsupportedOperatorError:
        head = f"The model cannot have precision={self.options.precision!r} at opset {self.options.opset}."
        advice = "Leave precision out. The compilers of NPUs and mobile runtimes lower a float file's themselves."
        return UnsupportedOperatorError(
            "\n".join([head, *(f"  {reason}" for reason in reasons[:_MOST_REASONS]), advice])
        )

    def _ranges(self, model: ir.Model) -> Ranges:
        if self.calibration is not None:
            try:
                return ranges_of(model, self._noting_samples(self.calibration()), self.state)
            except RunError as error:
                raise RunError(f"The float model does not run on the examples of calibration. {error}") from None
        try:
            return self._on_a_guess(lambda feeds: ranges_of(model, [feeds], {}))
        except (RunError, UnsatisfiedDependencyError) as error:
            _warn(f"Only the weights are float16, since no run has shown what else would overflow. {error}")
            return {}

    def _noting_samples(self, examples: Iterable[Feeds]) -> Iterator[Feeds]:
        self._samples = []
        for feeds in examples:
            self._samples += [feeds] if len(self._samples) < _SAMPLES else []
            yield feeds

    def _on_a_guess(self, work: Callable[[Feeds], Any]) -> Any:
        failure = RunError("There are no inputs to run it on.")
        for feeds in self._samples or self.guesses():
            try:
                result = work(feeds)
            except RunError as error:
                failure = error
            else:
                self._samples = [feeds]
                return result
        raise RunError(f"{failure} Pass examples as calibration.")

    def expected(self, model: ir.Model) -> tuple[list[Feeds], list[list[Any]]]:
        """The examples for the report, and the float model's results."""
        if self.calibration is not None:
            return self._samples, results_of(model, self._samples)
        results = self._on_a_guess(lambda feeds: results_of(model, [feeds]))
        return self._samples, results

    def measured(self, model: ir.Model, smaller: ir.Model) -> PrecisionReport:
        try:
            examples, expected = self.expected(model)
            return self.report(model, smaller, expected, results_of(smaller, examples), "")
        except (RunError, UnsatisfiedDependencyError) as error:
            return dataclasses.replace(self.report(model, smaller, [], [], ""), measured=f"not measured. {error}")

    def report(self, model: ir.Model, smaller: ir.Model, expected: Any, results: Any, where: str) -> PrecisionReport:
        errors = {}
        for index, output in enumerate(model.graph.outputs if expected else ()):
            found = [_error(want[index], got[index]) for want, got in zip(expected, results)]
            errors[output.name or ""] = OutputError(*map(max, zip(*found)))
        inputs = f"the first {len(expected)} of calibration" if self.calibration else self.guessed
        sizes = (writer.Encoding(x).size for x in (smaller, model))
        measured = f"measured against the float model on {inputs}{where}:"
        return PrecisionReport(self.options.precision or "", next(sizes), next(sizes), errors, measured)


def _error(expected: Any, result: Any) -> OutputError:
    wanted, given = flatten(expected)[0], flatten(result)[0]
    if [x.shape for x in wanted] != [x.shape for x in given]:
        return OutputError(math.inf, math.inf)
    want, got = (torch.cat([torch.zeros(1), *(x.flatten().double() for x in side)]) for side in (wanted, given))
    is_same = (want == got) | (want.isnan() & got.isnan())
    difference = (want - got).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
    with contextlib.suppress(ZeroDivisionError):
        return OutputError(float(difference.norm()) / float(want.nan_to_num(0, 0, 0).norm()), float(difference.max()))
    return OutputError(float(difference.any()), float(difference.max()))  # The float result is all zeros.


def _problems(model: ir.Model, options: Options) -> list[Problem]:
    assert options.target is not None
    proto = writer.without_weights(model)
    for tensor, weight in zip(proto.graph.initializer, writer.initializers(model).values()):
        if weight.byte_count <= _READ_BY_INFERENCE and not weight.operands:
            tensor.raw_data = weight.tobytes()
    return check_model(proto, options.target)


def _warn(message: str) -> None:
    warnings.warn(ExportWarning(message), stacklevel=users_stack_level())
