"""Decides which Python numbers among the arguments become inputs, and which only steer Python code.

A number can only be traced in the guise of a tensor, which `flag is True` and `isinstance(n, int)` see through.
So a trace with the plain numbers comes first, and a trace with disguised ones counts only if its results agree.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.trace.tracing import Trace, trace, with_least_arithmetic
from torch_onnx_legacy.errors import CaptureError, ScriptLimitError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.structure import Structure
from torch_onnx_legacy.source.dead_code import needed_for, remove_dead_code
from torch_onnx_legacy.source.foresight import Foresee
from torch_onnx_legacy.source.graph import Var, all_nodes, reads, variables
from torch_onnx_legacy.source.mutation import resolve_mutation

# ONNX fixes these in a node's attributes, so a number that reaches one shapes the graph itself.
_STRUCTURAL = frozenset(
    ("dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim", "axis", "chunks", "groups", "num_groups")
) | {"kernel_size", "stride", "padding", "dilation", "upscale_factor", "downscale_factor"}


def capture(
    model: Any,
    leaves: Sequence[Any],
    structure: Structure,
    options: Options,
    foresee: Foresee,
    stand_ins: Sequence[torch.Tensor],
) -> Trace:
    """The model's pure source graph. `stand_ins` are those of its tensors whose values mean nothing."""
    candidates = [position for position, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)]

    def run(numbers: frozenset[int]) -> Trace:
        traced = functools.partial(trace, model, leaves, structure, numbers, options, foresee)
        result = traced(None) if candidates and not stand_ins else with_least_arithmetic(traced, stand_ins)
        resolve_mutation(result.graph)
        remove_dead_code(result.graph)
        return result

    def agree(first: Trace, second: Trace) -> bool:
        return _agree(first, second) and (not stand_ins or _operators(first) == _operators(second))

    return choose(run, candidates, agree)


def choose(run: Callable[[frozenset[int]], Trace], numbers: list[int], agree: Callable[[Trace, Trace], bool]) -> Trace:
    """The result of `run` in which the most of the numbers at these positions are inputs."""

    def attempt(numbers: frozenset[int]) -> Trace | None:
        """A faithful trace in which those of `numbers` that reach the outputs, and no others, are inputs."""
        while numbers:
            try:
                result = run(numbers)
            except CaptureError as error:
                limits.update(dict.fromkeys(numbers, str(error)) if isinstance(error, ScriptLimitError) else {})
                return None
            for position in numbers:
                limits.pop(position, None)
            if not agree(result, plain):
                return None
            if (used := numbers & _computed_with(result)) == numbers:
                return result
            numbers = used
        return plain

    plain = run(frozenset())
    limits: dict[int, str] = {}
    if (best := attempt(frozenset(numbers))) is not None:
        return best
    best = plain
    for position in numbers if len(numbers) > 1 else ():
        best = attempt(frozenset(numbers).intersection([*best.positions, position])) or best
    best.fixed_numbers = {position: error for position, error in limits.items() if position not in best.positions}
    return best


def _computed_with(result: Trace) -> set[int]:
    """The positions of the inputs that the outputs are computed from."""
    graph = result.graph
    live = needed_for(graph, graph.outputs)
    used = {*variables(graph.outputs), *(var for node in live for var in reads(node))}
    structural: set[Var] = set()
    for node in reversed(list(all_nodes(graph.nodes))):
        if node.operator.name.startswith("number::") and not structural.isdisjoint(node.outputs):
            structural.update(variables(node.args))
        elif node in live:
            bound = zip(node.operator.parameters, node.args)
            structural.update(variables(arg for parameter, arg in bound if parameter.name in _STRUCTURAL))
    return {position for position, var in zip(result.positions, graph.inputs) if var in used and var not in structural}


def _operators(result: Trace) -> list[str]:
    """What tells two traces apart where their results are all zeros."""
    return [node.operator.name for node in result.graph.nodes if node.operator.name.startswith("aten::")]


def _agree(first: Trace, second: Trace) -> bool:
    if first.result_structure.paths() != second.result_structure.paths():
        return False
    for a, b in zip(first.results, second.results):
        a, b = (torch.as_tensor(leaf).detach() for leaf in (a, b))
        a, b = (leaf.dequantize() if leaf.is_quantized else leaf for leaf in (a, b))
        # The disguise may change a result's type, which lowering puts right, and with it the last digits.
        if a.shape != b.shape or not torch.allclose(a.to(b.dtype), b, rtol=1e-5, atol=1e-6, equal_nan=True):
            return False
    return True
