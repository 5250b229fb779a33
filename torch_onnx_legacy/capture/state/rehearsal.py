"""Eager calls in a row, which show what a model's state looks like, and whether a pure step reproduces them."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.capture.eager.running import default_generators, run_eager
from torch_onnx_legacy.capture.isolation.model_state import ModelState
from torch_onnx_legacy.capture.isolation.stand_ins import StandIns
from torch_onnx_legacy.capture.state.attributes import Attributes, Slot
from torch_onnx_legacy.capture.state.calls import Layout, Watched, call, flat_arguments, step
from torch_onnx_legacy.options.settings import TrainingMode
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Axes
from torch_onnx_legacy.signature.structure import Structure, flatten
from torch_onnx_legacy.tensors.resizing import resized

Leaves = Sequence[Any]


class Value(NamedTuple):
    """A copy of what a slot held at one moment."""

    leaves: list[Any]
    structure: Structure
    originals: list[Any]


class History(NamedTuple):
    results: list[list[Any]]
    """Of each call, up to the first that raised."""
    values: list[dict[Slot, Value]]
    """Before the first call, and after each."""


class Rehearsal:
    def __init__(
        self, watched: Watched, example: Arguments, axes: Sequence[Axes], training: TrainingMode, is_export: bool = True
    ) -> None:
        self._watched, self.example, self.axes, self._training = watched, example, axes, training
        self._is_export = is_export
        self.sizes = {label: x.shape[axis] for x, own in zip(example.leaves, axes) for axis, label in own.items()}
        self.absent = [name for *_, name in StandIns(watched, example.leaves).places]
        """The tensors that have no values. With any, results show shapes and nothing else."""

    def _run(self, function: Any, leaves: Leaves) -> list[Any]:
        with (stand_ins := StandIns(function, leaves)).in_place():
            flat = flat_arguments(stand_ins.leaves)
            return run_eager(function, flat.leaves, flat.structure, ModelState(self._training), self._is_export, seed=0)

    def history(self, calls: Sequence[Leaves], slots: Collection[Slot] = (), forget: Slot | None = None) -> History:
        """`slots` are recorded. The slot `forget` gets its first value back after each call."""
        history, count = History([], []), len(self.example.leaves)

        def run(attributes: Attributes, *leaves: Any) -> None:
            first = _value(attributes.get(forget)) if forget else None
            history.values.append({slot: _value(attributes.get(slot)) for slot in slots})
            for index in range(len(calls)):
                for generator in default_generators():
                    generator.manual_seed(0)
                result = call(self._watched.__wrapped__, self.example.structure, leaves[index * count :])
                history.results.append(_value(result).leaves)
                history.values.append({slot: _value(attributes.get(slot)) for slot in slots})
                if forget and first:
                    attributes.set(forget, first.structure.fill(_value(first.leaves).leaves))

        with contextlib.suppress(Exception):  # The history ends there: a cache is full, or the sizes do not fit.
            self._run(self._watched.around(run), [leaf for leaves in calls for leaf in leaves])
        return history

    def step(self, layout: Layout, leaves: Leaves, state: Leaves) -> tuple[list[Any], list[Any]] | None:
        """The results and the next state, from the model as the export found it. None if it raises."""
        try:
            flat = self._run(step(self._watched, self.example, layout), [*leaves, *state])
        except Exception:
            return None
        cut = len(flat) - len(state)
        return flat[:cut], [new.to(old.device) if torch.is_tensor(old) else new for new, old in zip(flat[cut:], state)]

    def with_sizes(self, labels: Collection[str]) -> Iterator[list[Any]]:
        """The example with these axes half as long, and then twice as long."""
        generator = torch.Generator().manual_seed(0)
        for move in (lambda n: n // 2 or 3, lambda n: 2 * n or 2) if labels and "" not in self.absent else ():
            yield [
                resized(leaf, sizes, generator) if sizes else leaf
                for leaf, axes in zip(self.example.leaves, self.axes)
                for sizes in [{axis: move(leaf.shape[axis]) for axis, label in axes.items() if label in labels}]
            ]

    def streams(self, length: int) -> Iterator[tuple[list[Leaves], History]]:
        """Rows of calls, with what the model gives: `length` calls with other values, and some at other sizes."""
        example, generator = self.example.leaves, torch.Generator().manual_seed(0)
        first, third = ([_varied(leaf, generator) for leaf in example] for _ in range(2))
        calls: list[Leaves] = list(itertools.islice(itertools.cycle([first, example, third]), length))
        yield calls, (history := self.history(calls))
        if len(history.results) < length:
            calls = [example] * length
            yield calls, self.history(calls)
        for other in self.with_sizes(self.sizes):
            if (history := self.history([other, other, example])).results:
                yield [other, other, example], history
                yield [example, other], self.history([example, other])
                return


def _value(nest: Any) -> Value:
    leaves, structure = flatten(nest)
    return Value([x.detach().clone() if torch.is_tensor(x) else x for x in leaves], structure, leaves)


def _varied(x: Any, generator: torch.Generator) -> Any:
    """Integers are only shuffled, so that indices stay in range."""
    if not torch.is_tensor(x) or x.is_quantized or not x.numel():
        return x
    if (x.is_floating_point() or x.is_complex()) and x.dtype.itemsize > 1:
        return x.detach() * 0.5 + torch.randn(x.shape, generator=generator, device="cpu").to(x)
    return x.flatten()[torch.randperm(x.numel(), generator=generator, device="cpu")].view(x.shape)


def are_equal(first: Leaves, second: Leaves, ulps: int = 64) -> bool:
    """But for rounding, by at most `ulps` of float32 or one of a coarser type."""
    return len(first) == len(second) and all(_is_equal(a, b, ulps) for a, b in zip(first, second))


def _is_equal(a: Any, b: Any, ulps: int) -> bool:
    a, b = (torch.as_tensor(x).cpu() for x in (a, b))
    a, b = (x.dequantize() if x.is_quantized else x.to_dense() for x in (a, b))
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if not a.numel() or not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    rtol = max(ulps * torch.finfo(torch.float32).eps, torch.finfo(a.dtype).eps)
    a, b = (x if x.is_complex() else x.double() for x in (a, b))
    return torch.allclose(a, b, rtol, rtol * float(b.abs().nan_to_num(0, 0, 0).median()), equal_nan=True)
