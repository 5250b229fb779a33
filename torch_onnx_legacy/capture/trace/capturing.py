"""Captures a model by tracing it, as many times as it takes to tell which Python numbers are inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.builtin_numbers import Callers
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.isolation.model_state import ModelState
from torch_onnx_legacy.capture.isolation.quiet import unheard
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import Blanks, ValuesNeeded
from torch_onnx_legacy.capture.number_inputs import choose
from torch_onnx_legacy.capture.routing.plans import ROUTES
from torch_onnx_legacy.capture.trace.tracing import trace
from torch_onnx_legacy.capture.variation import varying_reads
from torch_onnx_legacy.errors import CaptureError, ExportError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.structure import Structure
from torch_onnx_legacy.source.dead_code import remove_dead_code
from torch_onnx_legacy.source.foresight import Foresee
from torch_onnx_legacy.source.graph import Frozen
from torch_onnx_legacy.source.mutation import resolve_mutation
from torch_onnx_legacy.tensors.absence import on_meta


def capture(
    model: Any,
    leaves: Sequence[Any],
    structure: Structure,
    options: Options,
    foresee: Foresee,
    state: ModelState,
    stand_ins: Sequence[torch.Tensor],
) -> Captured:
    """The model's source graph, without writes. `stand_ins` are the zeros that replace its absent weights."""
    candidates = [position for position, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)]

    def once(numbers: frozenset[int], callers: Callers, needs_values: bool, leaves: Sequence[Any]) -> Captured:
        traced = functools.partial(trace, model, leaves, structure, numbers, options, foresee, state)
        with callers.in_use():
            result = traced(None) if needs_values else _with_least_arithmetic(traced, stand_ins)
        if routes := ROUTES.get():
            result.graph = routes.finish(result.graph)
        resolve_mutation(result.graph)
        remove_dead_code(result.graph)
        return result

    def run(numbers: frozenset[int]) -> Captured:
        # What another thread computes becomes a constant, which the user may have allowed.
        keeps_values = options.allow_frozen_values and not options.is_probe
        callers, needs_values = Callers(), (bool(candidates) or keeps_values) and not stand_ins
        result, served = once(numbers, callers, needs_values, leaves), callers.served

        def stacks() -> list[str]:
            return [node.stack for node in varying_reads(result, foresee, Frozen.NUMBER)]

        while (more := callers.more(stacks)) is not None:
            try:
                with unheard():
                    other = once(numbers, callers := more, needs_values, leaves)
            except CaptureError:
                break  # The code needs a real int, and lowering will name the line.
            if stand_ins and _operators(other) != _operators(result):
                break
            result, served = other, callers.served
        result.again = functools.partial(once, numbers, Callers(served), False)
        return result

    def agree(first: Captured, second: Captured) -> bool:
        return _agree(first, second) and (not stand_ins or _operators(first) == _operators(second))

    return choose(run, candidates, agree)


def _with_least_arithmetic(traced: Callable[[Blanks | None], Captured], stand_ins: Sequence[torch.Tensor]) -> Captured:
    """Trace with large products skipped, and again in full if their values mattered. Results may be meta tensors."""
    blanks = Blanks(stand_ins)
    try:
        result = traced(blanks)
    except (ValuesNeeded, ExportError):
        if blanks.is_final or not blanks.is_in_use:
            raise
    else:
        if blanks.is_final:
            if any(blanks.is_derived(stored) for stored in result.graph.stored.values()):
                raise CaptureError("The model makes a new tensor from absent weights, unseen by the tracer. Load them.")
            return result
        if not blanks.is_in_use:
            return result
        result.layouts = blanks.known
        result.results = [on_meta(leaf) if leaf in blanks else leaf for leaf in result.results]
        if not blanks.was_read and not blanks.have_escaped():
            return result
    return traced(None)


def _operators(result: Captured) -> list[str]:
    """The ATen calls, by which two traces are compared when the weights are absent and all results are zero."""
    return [node.operator.name for node in result.graph.nodes if node.operator.name.startswith("aten::")]


def _agree(first: Captured, second: Captured) -> bool:
    if first.result_structure.paths() != second.result_structure.paths():
        return False
    for a, b in zip(first.results, second.results):
        a, b = (torch.as_tensor(leaf).detach() for leaf in (a, b))
        a, b = (leaf.dequantize() if leaf.is_quantized else leaf for leaf in (a, b))
        # A traced number may change a result's type, which lowering puts right, and with it the last digits.
        if a.shape != b.shape or not torch.allclose(a.to(b.dtype), b, rtol=1e-5, atol=1e-6, equal_nan=True):
            return False
    return True
