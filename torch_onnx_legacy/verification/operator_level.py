"""Finds the first operator whose result differs.

The runtime gives every intermediate value. Each operator then runs eagerly on the runtime's own arguments, so an
error belongs to that operator, and is not what earlier ones have added up.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from torch_onnx_legacy.capture.eager import replay
from torch_onnx_legacy.capture.eager.running import without_effects
from torch_onnx_legacy.capture.isolation.threads import plain_torch
from torch_onnx_legacy.lowering.dispatch import UNINITIALIZED
from torch_onnx_legacy.pipeline.blueprint import Blueprint
from torch_onnx_legacy.pipeline.running import weight_feeds
from torch_onnx_legacy.source.dead_code import needed_for
from torch_onnx_legacy.source.graph import Node, Var, variables
from torch_onnx_legacy.source.location import user_location
from torch_onnx_legacy.support.verification_report import OperatorMismatch
from torch_onnx_legacy.tensors.comparison import Outcome, Tolerance, compare, nudged
from torch_onnx_legacy.tensors.edges import from_edge
from torch_onnx_legacy.tensors.orientation import as_in_a_file
from torch_onnx_legacy.verification.verifying import Settings


@dataclasses.dataclass
class Search:
    mismatch: OperatorMismatch | None = None
    compared: int = 0
    skipped: set[str] = dataclasses.field(default_factory=set)
    """The operators before the mismatch that are random, or cannot run by themselves."""


def first_mismatch(
    blueprint: Blueprint, leaves: list[Any], feeds: Mapping[str, torch.Tensor], settings: Settings
) -> Search:
    """Raises `RunError` if the runtime cannot run the model on `feeds`, which stand for the arguments `leaves`."""
    graph = blueprint.captured.graph
    needed = needed_for(graph, graph.outputs)
    nodes = [node for node in graph.nodes if node in needed]
    used = {*variables(graph.outputs), *(var for node in nodes for var in variables(node.args))}
    file, edges = blueprint.probed([var for node in nodes for var in node.outputs if var in used])
    search = Search()
    if not edges:
        return search
    session = settings.runtime.load(file.model, optimize=False)
    results = dict(zip(edges, session.run({**feeds, **weight_feeds(file.model.graph, file.weights)})))
    values: dict[Var, Any] = {var: stored.tensor for var, stored in graph.stored.items()}
    values.update(zip(graph.inputs, (leaves[position] for position in blueprint.captured.positions)))
    for node in nodes:
        expected = _replay(node, values, is_nudged=False)
        if expected is None and not node.operator.name.startswith("alias::"):
            search.skipped.add(node.operator.name)
        for index, var in enumerate(node.outputs):
            if expected is not None and var in results:
                outcome = _compare(node, index, expected[index], results[var], values, settings.tolerance)
                if outcome.problem:
                    search.mismatch = _describe(node, outcome, blueprint.caller)
                    return search
            if var in results and var.number is None:
                values[var] = from_edge(results[var], edges[var].is_complex, edges[var].grid)
            elif expected is not None or var in results:  # A float is exact in Python, and rounded in an output.
                values[var] = results[var].item() if expected is None else expected[index]
        search.compared += expected is not None and any(var in results for var in node.outputs)
    return search


def _compare(
    node: Node, index: int, want: Any, got: torch.Tensor, values: dict[Var, Any], tolerance: Tolerance
) -> Outcome:
    if node.outputs[index].number is not None and isinstance(want, torch.Tensor):
        want = want.item()
    tolerance = tolerance._replace(is_quantized="quant" in node.operator.name.replace("quantile", ""))
    return compare(want, got, tolerance, lambda: (again := _replay(node, values, is_nudged=True)) and again[index])


def _replay(node: Node, values: dict[Var, Any], is_nudged: bool) -> list[Any] | None:
    """PyTorch's results, or None if it has no fixed ones for this node alone."""
    if node.blocks or node.operator.name.startswith(UNINITIALIZED):
        return None
    with plain_torch(), without_effects(around=as_in_a_file):
        args = [_on_host(replay.argument(arg, values)) for arg in node.args]
        results = replay.call(node, nudged(args) if is_nudged else args)
        # Copies, since a kernel may reshape its own result in place, which is about to be undone.
        return results and [x.clone() if isinstance(x, torch.Tensor) else x for x in results]


def _on_host(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_on_host(item) for item in arg]
    if isinstance(arg, torch.Tensor):
        return arg.detach().cpu()
    return torch.device("cpu") if isinstance(arg, torch.device) else arg


def _describe(node: Node, outcome: Outcome, caller: str) -> OperatorMismatch:
    location = user_location(node.stack) or user_location(caller)
    name, module = node.operator.name, node.scope.path
    where = module or "the model's own forward"
    message = (
        f"The first operator that differs is {name}, in {where}\n"
        f"  {location or '(no Python line is known)'}\n  {outcome.problem}"
    )
    file, line = location or (None, None)
    return OperatorMismatch(name, module, file, line, message, outcome.max_error)
