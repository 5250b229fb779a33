"""Functions round a model, which capture and eager runs take as they would take the model itself."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.isolation.model_state import Around
from torch_onnx_legacy.capture.state.attributes import Attributes, Slot, changed, is_stash, outermost
from torch_onnx_legacy.errors import CaptureError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.arguments import Arguments, Signature
from torch_onnx_legacy.signature.interface import Interface
from torch_onnx_legacy.signature.structure import Structure, flatten

Capture = Callable[[Any, Arguments, Interface, Options], Captured]


class Changes(NamedTuple):
    """What calls in a row have done to the model."""

    slots: list[Slot]
    moving: list[Slot]
    """Those that a later call has changed too, unlike a cache that the first one fills."""
    doubtful: list[Slot]
    """Those of the moving ones that may matter only in a later call than the second, as a counter or a delay may."""


class Watched(Around):
    """The model, noting whether any call has changed it."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.has_changed = False
        self._called: list[nn.Module] = []
        self._unchanged: tuple[Attributes, list[Any]] | None = None  # With their summary, after the last call.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.attributes():
            return self.__wrapped__(*args, **kwargs)

    def around(self, function: Callable[..., Any]) -> "Wrapper":
        """`function(attributes, *args)` as a model that has this one's modules."""

        def run(*args: Any) -> Any:
            with self.attributes() as attributes:
                return function(attributes, *args)

        return Wrapper(self.__wrapped__, run, self._called)

    def echoing(self, function: Callable[..., Any], start: int) -> "Wrapper":
        """Also returns the arguments from `start` on, so that a number stays an input even if nothing else uses it."""
        return Wrapper(self.__wrapped__, lambda *args: (function(*args), args[start:]), self._called)

    @contextlib.contextmanager
    def attributes(self) -> Iterator[Attributes]:
        (attributes, before), thread, called = self._as_found(), threading.get_ident(), []

        def add(module: nn.Module, _: Any = None) -> None:
            if releases.is_dynamo_compiling() or isinstance(module, torch.fx.GraphModule):
                return  # `torch.cond` and its like have Dynamo trace their functions, and call the graphs.
            if threading.get_ident() == thread and module not in attributes:  # A function reaches it only by a call.
                attributes.add(module, type(module).__name__)
                called.append(module)

        with contextlib.ExitStack() as undo:
            if not isinstance(self.__wrapped__, nn.Module):
                for module in self._called:
                    add(module)
                undo.enter_context(nn.modules.module.register_module_forward_pre_hook(add))
            try:
                yield attributes
            finally:
                is_same = attributes.summary() == before
                self._unchanged = (attributes, before) if is_same else None
                attributes.restore(slots := [] if is_same else changed(attributes.first, attributes.marks()))
                self.has_changed |= bool(slots)
                self._called = self._called or (called if slots else [])

    def _as_found(self) -> tuple[Attributes, list[Any]]:
        if self._unchanged is not None and self._unchanged[0].summary() == self._unchanged[1]:
            return self._unchanged
        return (attributes := Attributes(self.__wrapped__)), attributes.summary()


class Wrapper(Around):
    """`function`, which calls `model`."""

    def __init__(self, model: Any, function: Callable[..., Any], further: Iterable[nn.Module] = ()) -> None:
        super().__init__(model, further)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def flat_arguments(leaves: Sequence[Any]) -> Arguments:
    return Arguments.of(Signature(), leaves, {})


def call(model: Any, structure: Structure, leaves: Sequence[Any]) -> Any:
    args, kwargs = structure.fill(leaves)
    return model(*args, **kwargs)


def twice(watched: Watched, example: Arguments, seen: list[Changes]) -> "Wrapper":
    """Takes the tensors of two calls, the later one's first, and gives the later one's result. It adds to `seen`."""

    def run(attributes: Attributes, *tensors: Any) -> Any:
        def once(given: Iterator[Any]) -> Any:
            leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in example.leaves]
            return call(watched.__wrapped__, example.structure, leaves)

        once(iter(tensors[len(tensors) // 2 :]))
        marks = [attributes.marks()]
        slots = outermost(changed(attributes.first, marks[0]))
        try:
            result = once(iter(tensors))
        except Exception:
            seen.append(Changes(slots, slots, slots))
            raise
        marks.append(attributes.marks())
        again = changed(*marks)
        slots = outermost([*slots, *again])
        moving = [slot for slot in slots if any(f"{other}.".startswith(f"{slot}.") for other in again)]
        doubtful = [x for x in moving if not is_stash(*(step.get(x, []) for step in (attributes.first, *marks)))]
        seen.append(Changes(slots, moving, doubtful))
        return result

    return watched.around(run)


class Layout(NamedTuple):
    """How the values of some slots are made of a list of tensors and numbers."""

    slots: list[Slot]
    structure: Structure
    """Of the list of the slots' values."""
    sources: list[int]
    """For each of its leaves, which item of the list it is. A tensor that several modules share is one item."""

    def install(self, attributes: Attributes, items: Sequence[Any]) -> None:
        for slot, value in zip(self.slots, self.structure.fill(items[source] for source in self.sources)):
            attributes.set(slot, value)

    def collect(self, attributes: Attributes) -> list[Any]:
        leaves, structure = flatten([attributes.get(slot) for slot in self.slots])
        if structure.paths() != self.structure.paths():
            raise CaptureError(f"The state in {', '.join(map(str, self.slots))} does not keep its structure.")
        return [leaves[self.sources.index(item)] for item in range(len(set(self.sources)))]


def step(watched: Watched, example: Arguments, layout: Layout, floats: Sequence[int] = ()) -> "Wrapper":
    """One call as a pure function: from the arguments' leaves and the state, to the result and the next state.

    The Python floats at `floats` in the next state become float64 tensors, since a file would have float32.
    """

    def run(attributes: Attributes, *leaves: Any) -> Any:
        count = len(example.leaves)
        layout.install(attributes, leaves[count:])
        result = call(watched.__wrapped__, example.structure, leaves[:count])
        items = enumerate(layout.collect(attributes))
        return result, [torch.full((), x, dtype=torch.float64) if index in floats else x for index, x in items]

    return watched.around(run)
