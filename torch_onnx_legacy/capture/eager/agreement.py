"""Checks that the source graph gives eager PyTorch's results on the example.

This catches what capture misses without knowing how it happened: a write through NumPy, `type(n) is int` on a traced
size, a branch on `torch.jit.is_tracing()`. A model that fails untraced, as one that is written for the tracer may,
leaves nothing to compare with.
"""

import contextlib
import functools
import operator
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.eager.replay import UNKNOWN, Observer, replay
from torch_onnx_legacy.capture.eager.running import is_slice, run_eager, without_effects
from torch_onnx_legacy.capture.eager.scrambling import Scrambled, checksum
from torch_onnx_legacy.capture.eager.seeding import require_fresh_generators, seeded_draw
from torch_onnx_legacy.capture.eager.workers import Workers
from torch_onnx_legacy.capture.isolation.model_state import ModelState, reachable_modules
from torch_onnx_legacy.capture.isolation.quiet import unheard
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import Blanks, ValuesNeeded
from torch_onnx_legacy.errors import Finding, FrozenValueError, FrozenValueWarning
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.structure import flatten
from torch_onnx_legacy.source.graph import FROZEN_KINDS, PLAIN_CLASSES, Graph, Node, all_nodes, reads, variables
from torch_onnx_legacy.source.location import user_location, users_stack_level
from torch_onnx_legacy.source.numbers import SIZE_READS
from torch_onnx_legacy.tensors.comparison import RELATIVE, Tolerance, as_tensor, compare, nudged
from torch_onnx_legacy.tensors.edges import to_edge

_RANDOM_RUNS = 16  # Of a model that calls Python's or NumPy's generator: a coin may fall the same way twice.
_UNSEEN = (
    "Capture does not see work through NumPy, DLPack or other threads, Python's random numbers or a counter outside "
    "the model, and `type(size)` and `torch.jit.is_tracing()` give it other answers. Compute this with torch's "
    "operators, and put a deliberate difference under `torch.onnx.is_in_onnx_export()`. If an example is a slice of "
    "a larger tensor, pass a clone()."
)
_FUSED = (
    " nn.TransformerEncoderLayer's fast path reads a float mask as bools, and gives NaN where all keys are hidden. "
    "To export what it computes in training, call torch.backends.mha.set_fastpath_enabled(False)."
)
_THREADED = "Run this in the calling thread, at least where `torch.onnx.is_in_onnx_export()`."
_ACCUMULATED = "Call zero_grad() in forward before backward(), or use torch.autograd.grad."
_SEEDED = (
    "A file draws new numbers in each run. Draw these once and keep them in a buffer, pass them in as an input, or "
    "leave the seeding out of forward."
)


class _Mismatch(NamedTuple):
    output: Any
    """The graph's, if the two have equally many."""
    problem: str


def check_against_eager(
    model: Any,
    example: Arguments,
    captured: Captured,
    options: Options,
    state: ModelState,
    stand_ins: Sequence[torch.Tensor],
) -> None:
    """Raises `FrozenValueError`, or warns if the options allow it. With `stand_ins`, nothing is compared."""
    with warnings.catch_warnings(), unheard():
        warnings.simplefilter("ignore")  # The model has given its own during capture.
        found = _fault(model, example, captured, options, state, stand_ins)
    if found is None:
        return
    headline, stack, way_out = found
    location = user_location(stack)
    message = f"{headline}\n  {location or '(no Python line is known)'}\n{way_out}"
    findings = (Finding("frozen-value", "warning" if options.allow_frozen_values else "error", headline, location),)
    if not options.allow_frozen_values:
        error = FrozenValueError(f"{message} With allow_frozen_values=True the graph is exported as it is.")
        error._findings = findings
        raise error
    warnings.warn(FrozenValueWarning(message, findings=findings), stacklevel=users_stack_level())


def _fault(
    model: Any,
    example: Arguments,
    captured: Captured,
    options: Options,
    state: ModelState,
    stand_ins: Sequence[torch.Tensor],
) -> tuple[str, str, str] | None:
    """What is wrong, the stack at which, and a way out."""
    trials = {"the example": _Runs(model, example, captured, state)}
    if stack := seeded_draw(captured, trials["the example"].eager, stand_ins):
        return "The model sets the seed of random numbers that cannot be constants.", stack, _SEEDED
    require_fresh_generators(captured, example.leaves)
    if stand_ins or any(stored.tensor.is_meta for stored in captured.graph.stored.values()):
        return None
    if options.has_transforms and trials["the example"].reads_earlier_gradients():
        return "The model reads a parameter's .grad, which adds up from call to call.", "", _ACCUMULATED
    if (leaves := _less_plain(example.leaves, captured.graph)) is not None:
        near = example._replace(leaves=leaves)
        trials["values near the example's"] = _Runs(model, near, captured, state)
    for name, runs in trials.items():
        mismatch = runs.mismatch()
        if stack := runs.workers.stack:
            return "The model computes a tensor in another thread, which capture does not see.", stack, _THREADED
        if mismatch:
            headline = f"The captured graph does not give PyTorch's result on {name}: {mismatch.problem}."
            is_fused = any(torch.nn.modules.transformer.__file__ in node.stack for node in captured.graph.nodes)
            return headline, runs.stack_behind(mismatch), _UNSEEN + _FUSED * is_fused
    return None


def _less_plain(leaves: Sequence[Any], graph: Graph) -> list[Any] | None:
    """An example of zeros or ones hides most faults, so it gets noise, unless values steer the model. Else None."""
    generator = torch.Generator().manual_seed(0)

    def varied(x: Any) -> Any:
        is_float = type(x) is torch.Tensor and x.dtype in RELATIVE and x.layout == torch.strided
        if not is_float or not x.numel() or x.amin() != x.amax():
            return x
        return x.detach() * 0.75 + torch.rand(x.shape, generator=generator, device="cpu").to(x) / 8

    others = [varied(leaf) for leaf in leaves]
    return None if all(map(operator.is_, others, leaves)) or _is_steered_by_values(graph) else others


def _nudged(leaves: Sequence[Any]) -> list[Any]:
    """A slice stays, or what its layout changes would pass for rounding."""
    return [leaf if is_slice(leaf) else moved for leaf, moved in zip(leaves, nudged(leaves))]


def _is_steered_by_values(graph: Graph) -> bool:
    """Whether an input's elements reach a read by Python code, a branch or a loop."""
    reached = {var for var in graph.inputs if var.number is None}
    for node in graph.nodes:
        if node.operator.name not in SIZE_READS and not reached.isdisjoint(reads(node)):
            if node.blocks or (node.operator in FROZEN_KINDS and not node.outputs):
                return True
            reached.update(node.outputs)
    return False


class _Runs:
    def __init__(self, model: Any, example: Arguments, captured: Captured, state: ModelState) -> None:
        self._model, self._example, self._captured, self._state = model, example, captured, state
        self._graph = captured.graph
        self.workers = Workers(self._graph)

    def eager(self, leaves: Sequence[Any] | None = None, **settings: Any) -> list[Any] | None:
        """None if the model raises."""
        example = self._example
        leaves = example.leaves if leaves is None else leaves
        try:
            return run_eager(self._model, leaves, example.structure, self._state, is_export=True, **settings)
        except Exception as error:
            if releases.library_that_lacks(error):
                raise
            return None

    def reads_earlier_gradients(self) -> bool:
        """Whether the results change with what the parameters' `.grad` held before the call."""
        modules = reachable_modules(self._model)
        parameters = {x for _, module in modules for x in module.parameters(recurse=False) if x.requires_grad}

        def results(fill: Callable[[torch.Tensor], Any]) -> list[Any]:
            with contextlib.ExitStack() as undo:
                for x in parameters:
                    undo.callback(setattr, x, "grad", x.grad)
                    x.grad = fill(x)
                return self.eager(seed=0) or []

        pairs = zip(results(lambda _: None), results(torch.ones_like)) if parameters else ()
        return any(_problem(a, b, Tolerance()) for a, b in pairs)

    def _replayed(
        self, blanks: Blanks | None = None, observe: Observer | None = None, is_bare: bool = False
    ) -> list[Any]:
        """A bare run takes half the time, but undoes no write, and leaves uninitialized memory as it is."""
        leaves = [self._example.leaves[position] for position in self._captured.positions]
        with releases.without_autocast(), without_effects(blanks=blanks):  # The graph has autocast's casts.
            inputs = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves]
            # Copies, since a kernel may reshape its own result in place, which is about to be undone.
            with releases.without_modes() if is_bare else contextlib.nullcontext():
                results = replay(self._graph, inputs, observe)
            return releases.tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, results)

    def mismatch(self) -> _Mismatch | None:
        # Results are on the meta device if capture has shown that the model's Python code needs none of the values.
        if any(getattr(result, "is_meta", False) for result in self._captured.results):
            scrambled = Scrambled(self._graph, self._captured.layouts)
            with contextlib.suppress(ValuesNeeded):
                if not self._compare(scrambled) and not scrambled.was_read and not scrambled.have_escaped():
                    return None
        elif not self._captured.may_write and not self._compare(None, is_bare=True):
            return None
        return self._compare(None)

    def _compare(self, blanks: Blanks | None, is_bare: bool = False) -> _Mismatch | None:
        results = self._replayed(blanks, is_bare=is_bare)
        if all(result is UNKNOWN for result in results):
            return None
        for _ in range(_RANDOM_RUNS):
            state = _generators()
            if (expected := self.eager(blanks=blanks, patch=self.workers.patch, around=self.workers.around)) is None:
                if blanks is not None and blanks.is_in_use:
                    raise ValuesNeeded
                return None
            again = functools.cache(lambda: self.eager(_nudged(self._example.leaves), blanks=blanks))
            if blanks is not None and blanks.is_in_use:
                again = functools.cache(lambda: None)  # Noise is either the same or unrelated.
            if (mismatch := next(self._mismatches(results, expected, again), None)) or state == _generators():
                break
        return mismatch

    def _mismatches(
        self, results: list[Any], expected: list[Any], again: Callable[[], list[Any] | None]
    ) -> Iterator[_Mismatch]:
        """`again` gives PyTorch's results for inputs that differ from the example's by rounding."""
        pairs = [
            (output, leaf)
            for output, result in zip(self._graph.outputs, results)
            for leaf in (flatten(result)[0] if isinstance(result, list) else [result])
        ]
        if len(pairs) != len(expected):
            if not any(result is UNKNOWN for result in results):  # That may be a list of any length.
                yield _Mismatch(None, f"it has {len(pairs)} outputs and PyTorch {len(expected)}")
            return
        hints = (var.hint for node in all_nodes(self._graph.nodes) for var in node.outputs)
        dtypes = {hint.dtype for hint in hints if hint is not None} & RELATIVE.keys()
        tolerance = Tolerance(precision=max(dtypes, key=RELATIVE.__getitem__, default=torch.float64))
        for index, ((output, got), want) in enumerate(zip(pairs, expected)):
            if got is UNKNOWN or not (problem := _problem(want, got, tolerance)):
                continue
            # Where rounding alone changes PyTorch's result, as at a tie in a sort, it may change the graph's too.
            others = again()
            other = others[index] if others is not None and len(others) == len(expected) else want
            if not _problem(want, other, tolerance):
                yield _Mismatch(output, f"in output {index}, {problem}")

    def stack_behind(self, mismatch: _Mismatch) -> str:
        """That of the first operator whose result never came up in the eager run, or else that of the output's."""
        seen: set[Any] = set()
        strays: list[Node] = []

        def observe(node: Node, results: list[Any]) -> None:
            # Without a hint it is a step of our own, such as the copy that stands for a write through a view.
            if not _checksums([x for x, var in zip(results, node.outputs) if var.hint is not None]) <= seen:
                strays.append(node)

        def note(func: Any, args: Any, compute: Callable[[], Any]) -> Any:
            seen.update(_checksums([*args, result := compute()]))
            return result

        self.eager(around=note)
        self._replayed(observe=observe)
        strays += [var.producer for var in variables([mismatch.output]) if var.producer is not None]
        return next((node.stack for node in [*strays, *self._graph.nodes[::-1]] if user_location(node.stack)), "")


def _problem(want: Any, got: Any, tolerance: Tolerance) -> str | None:
    """A Python number has no dtype to compare."""
    if not isinstance(got, torch.Tensor) or not isinstance(want, torch.Tensor):
        want, got = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (want, got))
    got = got.detach().cpu()
    return compare(want, to_edge(as_tensor(got, got)), tolerance, lambda: None).problem


def _checksums(values: Sequence[Any]) -> set[Any]:
    tensors = (x for value in values for x in (value if isinstance(value, (list, tuple)) else [value]))
    return {
        checksum(to_edge(x))
        for x in tensors
        if type(x) in PLAIN_CLASSES and x.layout == torch.strided and not x.is_meta
    }


def _generators() -> tuple[Any, ...]:
    state: Any = np.random.get_state() if "numpy.random" in sys.modules else (None, np.empty(0), 0)
    return random.getstate(), state[1].tobytes(), state[2]
