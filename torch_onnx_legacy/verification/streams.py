"""Several calls in a row, by which verification follows a model that has state."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.isolation.model_state import Around
from torch_onnx_legacy.capture.models import checked_capture
from torch_onnx_legacy.capture.state.calls import Watched, Wrapper, call
from torch_onnx_legacy.capture.state.finding import Finder
from torch_onnx_legacy.capture.state.rehearsal import Rehearsal, are_equal
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.stages import capture_call
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.state import INPUT_PREFIX
from torch_onnx_legacy.tensors.comparison import is_continuous
from torch_onnx_legacy.verification.subject import Subject, state_inputs

_CALLS = 4


def later_calls(subject: Subject, model: Any, example: Arguments) -> list[int]:
    """For each call to compare, how many come before it. For a file without state, the first that differs."""
    if subject.calling.state:
        return list(range(1, _CALLS))
    rehearsal = Rehearsal(Watched(model), example, [{}] * len(example.leaves), subject.calling.training, False)
    first = rehearsal.history([example.leaves]).results
    for count in (1, _CALLS - 1) if first else ():
        results = rehearsal.history([each.leaves for each in (*before(example, count), example)]).results
        if len(results) > count and not are_equal(results[-1], first[0]):
            return [count]
    return []


def before(arguments: Arguments, count: int) -> list[Arguments]:
    """Earlier calls, whose floats are others, so that a mix-up of calls shows."""

    def moved(x: Any, shift: int) -> Any:
        return x.detach().roll(shift) * 0.75**shift if torch.is_tensor(x) and is_continuous(x) else x

    rows = ([moved(leaf, shift) for leaf in arguments.leaves] for shift in range(1, count + 1))
    return [arguments._replace(leaves=leaves) for leaves in rows]


def after(calls: Sequence[Arguments], model: Any) -> Around:
    def run(*args: Any, **kwargs: Any) -> Any:
        for each in calls:
            call(model, each.structure, [x.detach().clone() if torch.is_tensor(x) else x for x in each.leaves])
        return model(*args, **kwargs)

    return Wrapper(model, run)


def with_state(subject: Subject, model: Any, example: Arguments) -> Subject:
    """A file does not hold the start of its state, which therefore comes from the model."""
    if not (names := state_inputs(subject.model.graph, example)):
        return subject
    axes = [subject.dynamic_axes(name, leaf) for name, leaf in zip(example.names, example.leaves)]
    options = Options(training=subject.calling.training, capture=checked_capture(None, model))
    state = Finder(Watched(model), example, axes, options, capture_call).state()
    found = {INPUT_PREFIX + item.name: item for item in (state.inputs if state else ())}
    if list(found) != names:
        raise InvalidArgumentError(f"The file's state is {names}, but the model's is {list(found)}.")
    return dataclasses.replace(subject, calling=dataclasses.replace(subject.calling, state=found))
