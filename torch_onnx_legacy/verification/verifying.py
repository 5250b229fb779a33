"""`verify`: runs a file and its model on the same inputs, and compares the results."""

import dataclasses
import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.eager.replay import UNKNOWN
from torch_onnx_legacy.capture.eager.running import run_eager
from torch_onnx_legacy.capture.isolation.model_state import ModelState
from torch_onnx_legacy.capture.isolation.stand_ins import require_values_of
from torch_onnx_legacy.capture.models import opened
from torch_onnx_legacy.errors import ExportError, InvalidArgumentError, RunError
from torch_onnx_legacy.options.settings import checked_state, checked_target, checked_training
from torch_onnx_legacy.options.targets.profile import Profile
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.signature.arguments import Arguments, Signature, example_arguments
from torch_onnx_legacy.signature.structure import flatten
from torch_onnx_legacy.support.progress import progress_bar
from torch_onnx_legacy.support.verification_report import Check, VerificationReport
from torch_onnx_legacy.tensors.comparison import Tolerance, as_tensor, compare, form_problem, nudged
from torch_onnx_legacy.tensors.edges import to_edge
from torch_onnx_legacy.tensors.orientation import as_in_a_file
from torch_onnx_legacy.verification import finiteness, streams, trials
from torch_onnx_legacy.verification.runtimes import Runtime
from torch_onnx_legacy.verification.subject import Subject

_LONGEST_REASON = 400
_CANNOT_RUN = "could not run the model"


def verify(
    program_or_file: ONNXProgram | str | os.PathLike[str],
    model: "torch.nn.Module | Callable[..., Any] | torch.export.ExportedProgram | str | os.PathLike[str]",
    args: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    inputs: Sequence[Any] = (),
    rtol: float | None = None,
    atol: float | None = None,
    runtime: str | os.PathLike[str] | None = None,
    target: str | os.PathLike[str] | None = None,
    training: Any = None,
    state: bool | None = None,
    image_inputs: Mapping[str, Mapping[str, Any]] | None = None,
) -> VerificationReport:
    """Compare a file in ONNX Runtime with eager PyTorch, on the example and at other sizes of each dynamic axis.

    A mismatch is in the report, and raises nothing. The model, its inputs and torch's generators stay as they were.

    Args:
        program_or_file: What `export` returned, or the path of any exporter's file.
        model: What it was exported from, as for `export`.
        args: The example, as for `export`.
        kwargs: Keyword arguments of the example.
        inputs: A list of further examples, each in the form of `args`.
        rtol: With `atol`, an element passes within `atol + rtol * abs(expected)`. The default follows the dtype.
        atol: The default is `rtol` times the output's mean magnitude, or three steps for a quantized model.
        runtime: Another Python executable, whose own ONNX Runtime, or the target's tool chain, then runs the file.
        target: With `runtime`, the target whose tool chain that Python has. The default is a program's own.
        training: The mode in which the model runs. The default is a program's own, and evaluation for a file.
        state: With False, compare first calls alone, as is the default for a program from `state=False`. Otherwise
            later calls must match too, and a file's `next_state.<name>` is fed back into its `state.<name>`.
        image_inputs: For a file, what `export` was given. A program knows its own, and its cut.
    """
    model, args, kwargs = opened(model, args, kwargs)
    if target is not None and runtime is None:
        raise InvalidArgumentError("To verify on a target, pass the Python that has its tool chain as runtime.")
    own = program_or_file._blueprint.options.target if isinstance(program_or_file, ONNXProgram) else None
    settings = Settings.checked(inputs, rtol, atol, runtime, checked_target(target) or own)
    signature = Signature.of(model)
    example = example_arguments(signature, args, kwargs)
    require_values_of(model, example.leaves)
    subject = Subject.of(program_or_file, model, signature, example, image_inputs)
    if training is not None:
        calling = dataclasses.replace(subject.calling, training=checked_training(training))
        subject = dataclasses.replace(subject, calling=calling)
    if isinstance(program_or_file, ONNXProgram):
        state = program_or_file._blueprint.options.state if state is None else state
    else:
        subject = streams.with_state(subject, model, example)
    return Verifier(subject, model, example, settings).report(checked_state(state) is not False)


@dataclasses.dataclass(frozen=True)
class Settings:
    inputs: Sequence[Any]
    tolerance: Tolerance
    runtime: Runtime

    @classmethod
    def checked(
        cls, inputs: Any = (), rtol: Any = None, atol: Any = None, runtime: Any = None, target: Profile | None = None
    ) -> "Settings":
        if not isinstance(inputs, (list, tuple)):
            raise InvalidArgumentError(f"inputs must be a list of examples, not a {type(inputs).__name__}.")
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise InvalidArgumentError(f"{name} must be a finite number that is not negative, not {value!r}.")
        runtime = Runtime(runtime, target)
        of_largest = runtime.of_largest if rtol is None and atol is None else None
        return cls(inputs, Tolerance(rtol, atol, of_largest=of_largest), runtime)

    def report(self, checks: Sequence[Check], gaps: Sequence[str]) -> VerificationReport:
        runtime, share = self.runtime, self.tolerance.of_largest
        tolerance = f"{share:g} of each output's largest magnitude, in {runtime.precision}" if share else None
        return VerificationReport(runtime.name, tuple(checks), tuple(gaps), None, tolerance, tuple(runtime.on_cpu))


class Verifier:
    def __init__(self, subject: Subject, model: Any, example: Arguments, settings: Settings) -> None:
        model = subject.cut.tapped(model) if subject.cut else model
        self.subject, self._model, self._example, self._settings = subject, model, example, settings
        self._outputs = [value.name for value in subject.model.graph.outputs]
        self._random, self._tolerances = subject.random_outputs(), subject.tolerances(settings.tolerance)
        self._called = model
        """The model, as it is after the earlier calls of the check at hand."""
        self._around: Any = None
        self._sessions: dict[bool, Any] = {}
        self.first_failing: Arguments | None = None

    def report(self, follows_calls: bool) -> VerificationReport:
        """With `follows_calls`, later calls in a row are compared too, if the file or the model has state."""
        example, calling = self._example, self.subject.calling
        given = {"the example": example}
        for index, args in enumerate(self._settings.inputs):
            given[f"inputs[{index}]"] = example_arguments(calling.signature, args, None)
        axes = [self.subject.dynamic_axes(name, leaf) for name, leaf in zip(example.names, example.leaves)]
        numbers = {
            position: calling.inputs[name]
            for position, (name, leaf) in enumerate(zip(example.names, example.leaves))
            if name in calling.inputs and not isinstance(leaf, torch.Tensor)
        }
        generated = [*trials.size_trials(example.leaves, axes), *trials.number_trials(example.leaves, numbers)]
        checks: list[Check] = []
        covered: set[str] = set()
        with progress_bar("Verifying", len(given) + len(generated), " inputs") as advance:
            for name, arguments in given.items():
                checks += (found := self._check(name, arguments))
                covered.update(self._moved_in(arguments, axes, numbers) if _any_passed(found) else ())
                advance(1)
            for count in streams.later_calls(self.subject, self._model, example) if follows_calls else ():
                checks += self._check(f"call {count + 1} in a row", example, earlier=count)
            gaps = [f"{_sentence(check)} is not verified." for check in checks if check.status == "not verified"]
            for trial in generated:
                arguments = example._replace(leaves=trial.make())
                checks += (found := self._check(trial.name, arguments, trial))
                if follows_calls and calling.state and _any_passed(found):
                    checks += self._check(f"call 3 in a row at {trial.name}", arguments, trial, earlier=2)
                covered.update(trial.moved if _any_passed(found) else ())
                advance(1)
        if _any_passed(checks):
            labels = dict.fromkeys(label for labels in axes for label in labels.values())
            gaps += [f"The axis {x!r} is not verified at any other size." for x in labels if x not in covered]
            gaps += [
                f"The input {x!r} is not verified at any other value." for x in numbers.values() if x not in covered
            ]
        return self._settings.report(checks, gaps)

    def _moved_in(self, arguments: Arguments, axes: Sequence[trials.Axes], numbers: Mapping[int, str]) -> Iterator[str]:
        leaves = dict(zip(arguments.names, arguments.leaves))
        for position, (name, leaf) in enumerate(zip(self._example.names, self._example.leaves)):
            yield from (label for axis, label in axes[position].items() if leaves[name].shape[axis] != leaf.shape[axis])
            if position in numbers and leaves[name] != leaf:
                yield numbers[position]

    def _check(
        self, name: str, arguments: Arguments, trial: trials.Trial | None = None, earlier: int = 0
    ) -> list[Check]:
        """Compares the call that comes after `earlier` others."""
        *calls, arguments = map(self.subject.on_pixels, (*streams.before(arguments, earlier), arguments))
        self._called = streams.after(calls, self._model) if calls else self._model
        feeds = [self.subject.feeds(each) for each in (*calls, arguments)]
        try:
            expected = self._eager(arguments, arguments.leaves, seed=0)
        except ExportError:
            raise
        except Exception as error:
            why = f"eager PyTorch rejects these inputs ({type(error).__name__}: {_brief(error)})"
            return [Check(name, None, "not verified", why)]
        checks = self._run(name, arguments, feeds, expected, optimize=True)
        if self._around is None and any(check.status == "failed" for check in checks):
            self._around = as_in_a_file  # Singular vectors and eigenvectors may have either sign.
            expected = self._eager(arguments, arguments.leaves, seed=0)
            checks = self._run(name, arguments, feeds, expected, optimize=True)
        if trial and trial.breaks and checks[0].status == "failed" and _CANNOT_RUN in checks[0].message:
            # Eager code often pads or broadcasts its way through inputs that do not belong together.
            why = f"the file rejects these sizes, which break the example's {trial.breaks}"
            return [Check(name, None, "not verified", why)]
        if (culprit := self._not_finite(arguments, checks)) is not None:
            why = f"{culprit} gives NaN or infinity there, which assume_finite leaves open"
            if trial:
                return [Check(name, c.output, "not verified", why) if c.status == "failed" else c for c in checks]
            checks = [dataclasses.replace(c, message=c.message + f" ({why})" * (c.status == "failed")) for c in checks]
        if self.first_failing is None and any(check.status == "failed" for check in checks):
            self.first_failing = arguments
            if self._settings.runtime.can_skip_optimizer and all(
                check.status != "failed" for check in self._run(name, arguments, feeds, expected, optimize=False)
            ):
                note = " (it matches with the runtime's optimizer off)"
                return [dataclasses.replace(c, message=c.message + note * (c.status == "failed")) for c in checks]
        return checks

    def _not_finite(self, arguments: Arguments, checks: Sequence[Check]) -> str | None:
        """After a mismatch, the operator that takes these inputs beyond what an export with `assume_finite` covers."""
        blueprint = self.subject.blueprint
        if not (blueprint and blueprint.options.assume_finite and any(check.status == "failed" for check in checks)):
            return None
        return finiteness.first_not_finite(self._called, arguments, self.subject.calling.training)

    def _eager(self, arguments: Arguments, leaves: Sequence[Any], seed: int) -> list[Any]:
        state = ModelState(self.subject.calling.training)
        results = run_eager(self._called, leaves, arguments.structure, state, seed=seed, around=self._around)
        given = dict(zip(arguments.names, leaves))
        hidden = self.subject.hidden_results([given.get(name) for name in self._example.names])
        return [hidden.get(index, result) for index, result in enumerate(results)]

    def _run(self, name: str, arguments: Arguments, feeds: Any, expected: list[Any], optimize: bool) -> list[Check]:
        try:
            if optimize not in self._sessions:
                self._sessions[optimize] = self._settings.runtime.load(self.subject.source, optimize)
            state: dict[str, torch.Tensor] = {}
            results = [self.subject.calling.run(self._sessions[optimize], each, state) for each in feeds][-1]
        except RunError as error:
            return [self._judge_failure(name, error)]
        # PyTorch's lists have been flattened, so the file's sequences are too.
        places = [index for index, result in enumerate(results) for _ in flatten(result)[0]]
        if len(results := flatten(results)[0]) != len(expected):
            return [Check(name, None, "failed", f"the file gives {len(results)} results and PyTorch {len(expected)}")]

        @functools.cache
        def again(is_nudged: bool) -> list[Any]:
            try:
                others = self._eager(arguments, nudged(arguments.leaves) if is_nudged else arguments.leaves, 1)
            except Exception:
                others = []
            return others if len(others) == len(expected) else expected

        return [
            self._judge(name, index, want, got, lambda is_nudged, leaf=leaf: again(is_nudged)[leaf])
            for leaf, (index, want, got) in enumerate(zip(places, expected, results))
        ] or [Check(name, self._outputs[0], "passed")]

    def _judge(self, name: str, index: int, want: Any, got: torch.Tensor, again: Callable[..., Any]) -> Check:
        output = self._outputs[index]
        if want is UNKNOWN:
            return Check(name, output, "not verified", "PyTorch has no such value: it lies within one of its operators")
        if self._random[index]:
            if problem := form_problem(as_tensor(want, got), got, exact_sizes=False):
                return Check(name, output, "failed", problem)
            return Check(name, output, "not verified", "it is random")
        problem, error = compare(want, got, self._tolerances[index], lambda: again(True))
        if problem is None:
            return Check(name, output, "passed", max_error=error)
        repeated = to_edge(as_tensor(again(False), got))
        if error is not None and compare(want, repeated, self._tolerances[index], lambda: None).problem:
            return Check(name, output, "not verified", "it is random in PyTorch, though not in the file")
        return Check(name, output, "failed", problem, error)

    def _judge_failure(self, name: str, error: RunError) -> Check:
        if name != "the example" and (guard := re.search(r"'guard:(.*?)'", str(error))):
            return Check(name, None, "not verified", f"the file stops there, at its guard {guard[1]}")
        if vendors := [op for op in self.subject.vendor_operators() if any(x in str(error) for x in op.split("::"))]:
            return Check(name, None, "not verified", f"the runtime lacks the vendor operator {', '.join(vendors)}")
        # A runtime that the user has named must run the file. This process's is only the means of checking it.
        lacks_kernel = self._settings.runtime.python is None and "Could not find an implementation" in str(error)
        return Check(name, None, "not verified" if lacks_kernel else "failed", _brief(error))


def _any_passed(checks: Sequence[Check]) -> bool:
    return any(check.status == "passed" for check in checks)


def _sentence(check: Check) -> str:
    return f"The result on {check.inputs}" if check.output is None else f"The output {check.output!r} on {check.inputs}"


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."
