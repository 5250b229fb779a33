"""What `verify=` does within `convert`: runs the old file and the new one on the same inputs."""

import dataclasses
import functools
import itertools
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.errors import ExportWarning, InvalidArgumentError, RunError, VerificationError
from torch_onnx_legacy.importing.reading import Original
from torch_onnx_legacy.pipeline.running import Session, from_arrays, to_arrays
from torch_onnx_legacy.support.verification_report import Check, Status, VerificationReport
from torch_onnx_legacy.tensors.comparison import Tolerance, compare, nudged
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, is_plain
from torch_onnx_legacy.verification.subject import Subject
from torch_onnx_legacy.verification.verifying import Settings

_SIZES = ((2, 32), (3, 7), (1, 64), (1, 32), (1, 224), (1, 512), (1, 1))
"""For a dynamic first axis and for the others. A file does not say which sizes it takes, so these are tried in turn."""
_TRIALS = 2
_NOISE_FACTOR = 8
_MOST_ELEMENTS = 1 << 26
Feeds = dict[str, Any]


def verify_converted(original: Original, model: ir.Model, settings: Settings) -> VerificationReport:
    """Raises on a mismatch, and warns of what is left open."""
    given = {f"inputs[{index}]": _checked(original, feeds) for index, feeds in enumerate(settings.inputs)}
    with tempfile.TemporaryDirectory() as folder:
        if (path := original.path) is None:
            (path := Path(folder, "model.onnx")).write_bytes(original.model.SerializeToString())
        checks, gaps = _Comparison(original, path, model, settings).run(given)
    report = dataclasses.replace(settings.report(checks, gaps), reference="the old one")
    if report.mismatches:
        raise VerificationError(str(report), report)
    if report.gaps:
        warnings.warn(ExportWarning(str(report)), stacklevel=3)
    return report


class _Comparison:
    def __init__(self, original: Original, path: Path, model: ir.Model, settings: Settings) -> None:
        self._original, self._path, self._model, self._settings = original, path, model, settings
        subject = Subject(model, model, None, {})  # type: ignore[arg-type]
        self._random, self._tolerances = subject.random_outputs(), subject.tolerances(settings.tolerance)

    @functools.cached_property
    def _old(self) -> Session:
        return Session(self._path, optimize=False)

    @functools.cached_property
    def _new(self) -> Any:
        return self._settings.runtime.load(self._model, optimize=True)

    def run(self, given: Mapping[str, Feeds]) -> tuple[list[Check], list[str]]:
        """The checks, and what they leave open."""
        checks, gaps, count, reason = list[Check](), list[str](), 0, "an input is no tensor of numbers, or has no shape"
        try:
            self._old  # noqa: B018
        except RunError as error:
            return [], [f"The old file does not load. {error}"]
        for name, feeds in given.items() or made_up(self._original):
            try:
                expected = self._expected(feeds)
            except RunError as error:
                reason = str(error)
                gaps += [f"The old file does not run on {name}. {error}"] if given else []
                continue
            checks += self._compared(name, feeds, expected)
            if (count := count + 1) == _TRIALS and not given:
                break
        if not count and not given:
            gaps.append(
                f"The old file runs on no made-up inputs. Pass verify={{'inputs': [...]}}. The last reason: {reason}"
            )
        covered = {check.output for check in checks if check.status != "not verified"}
        if count and (left := [x.name for x in self._original.outputs if x.name not in covered]):
            gaps.append(f"The values of {', '.join(map(repr, left))} were not compared.")
        return checks, gaps

    def _expected(self, feeds: Feeds) -> list[Any]:
        return from_arrays(self._old.run_arrays({name: to_arrays(x) for name, x in feeds.items()}))

    def _but_for_rounding(self, feeds: Feeds) -> list[Any]:
        """The old file's results on nudged inputs and with the optimizer, which show how far rounding goes."""
        arrays = {name: to_arrays(x) for name, x in zip(feeds, nudged(list(feeds.values())))}
        try:
            return from_arrays(Session(self._path).run_arrays(arrays))
        except RunError:
            return [None] * len(self._original.outputs)

    def _compared(self, inputs: str, feeds: Feeds, expected: Sequence[Any]) -> Iterator[Check]:
        try:
            if isinstance(self._new, Session):
                results = from_arrays(self._new.run_arrays({name: to_arrays(x) for name, x in feeds.items()}))
            else:
                results = self._new.run(feeds)
        except RunError as error:
            yield Check(inputs, None, "failed", str(error))
            return
        again = self._expected(feeds) if any(self._random) else expected
        near = functools.cache(functools.partial(self._but_for_rounding, feeds))
        for index, (output, want, got) in enumerate(zip(self._original.outputs, expected, results)):
            if self._random[index] and _difference(want, again[index], Tolerance(0, 0), lambda: None)[0]:
                yield Check(inputs, output.name, "not verified", "it is random")
                continue
            problem, error_ = _difference(want, got, self._tolerances[index], lambda at=index: near()[at])  # type: ignore[misc]
            message = (problem or "").replace("the file gives", "the new file gives").replace("PyTorch", "the old one")
            status: Status = "failed" if problem else "passed"
            if problem and error_ and math.isfinite(error_):
                unsteady, noise = _difference(want, near()[index], self._tolerances[index], lambda: None)
                if unsteady and noise and math.isfinite(noise) and error_ <= _NOISE_FACTOR * noise:
                    status, message = "not verified", f"{message}, but rounding alone moves the old one by {noise:.3g}"
            yield Check(inputs, output.name, status, message, error_)


def _difference(want: Any, got: Any, tolerance: Tolerance, near: Callable[[], Any]) -> tuple[str | None, float | None]:
    """What is wrong, and the greatest error. Beside tensors there are sequences, maps and strings."""
    if isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
        return compare(want, got, tolerance, near)
    if isinstance(want, dict) and isinstance(got, dict) and list(want) == list(got):
        want, got = (torch.tensor(list(x.values())) for x in (want, got))
        return compare(want, got, tolerance, lambda: None)
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        found = [_difference(a, b, tolerance, lambda: None) for a, b in zip(want, got)]
        return next((x for x in found if x[0]), (None, max((error or 0 for _, error in found), default=0)))
    is_same = not isinstance(want, (list, dict)) and type(want) is type(got) and np.array_equal(want, got)
    return None if is_same else "the two results differ", None


def _checked(original: Original, feeds: Any) -> Feeds:
    names = [x.name for x in original.inputs]
    if not isinstance(feeds, Mapping) or not set(feeds) <= set(names):
        raise InvalidArgumentError(
            f"Each of verify's inputs must be a dict of arrays or tensors, with the keys {names}."
        )
    return {name: from_arrays(x) for name, x in feeds.items()}


def made_up(original: Original) -> Iterator[tuple[str, Feeds]]:
    """Floats are normal. Integers are 0 or 1, which are valid as indices and in a mask, and failing that all 1."""
    defaults, seen = {tensor.name for tensor in original.model.graph.initializer}, set()
    fed = {x.name: FROM_ONNX.get(x.type.tensor_type.elem_type) for x in original.inputs if x.name not in defaults}
    if any(not is_plain(dtype) or original.input_sizes[name] is None for name, dtype in fed.items()):
        return
    generator = torch.Generator().manual_seed(0)
    for least, (first, other) in itertools.product((0, 1), _SIZES):
        shapes, by_label = dict[str, list[int]](), dict[Any, int]()
        for name in fed:
            shapes[name] = [
                size if isinstance(size, int) else by_label.setdefault(size or bool(axis), other if axis else first)
                for axis, size in enumerate(original.input_sizes[name] or ())
            ]
        text = ", ".join(f"{name}{sizes}" for name, sizes in shapes.items()) + " with integers of 1" * least
        if text not in seen and all(math.prod(sizes) <= _MOST_ELEMENTS or not by_label for sizes in shapes.values()):
            seen.add(text)
            yield (
                text or "no inputs",
                {name: _random(shapes[name], dtype, least, generator) for name, dtype in fed.items()},
            )


def _random(sizes: Sequence[int], dtype: Any, least: int, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.randn(sizes, generator=generator, device="cpu").to(dtype)
    return torch.randint(least, 2, sizes, generator=generator, device="cpu").to(dtype)
