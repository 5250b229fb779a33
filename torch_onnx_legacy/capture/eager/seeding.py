"""Finds random numbers that are the same in each call, as after `torch.manual_seed` in forward."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.eager.replay import draws
from torch_onnx_legacy.capture.eager.running import default_generators
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import Blanks
from torch_onnx_legacy.source.graph import Graph, all_nodes
from torch_onnx_legacy.source.location import format_stack

_SEEDS = (0x5EED_0001, 0x5EED_0002)


def seeded_draw(graph: Graph, run_eager: Callable[..., Any], stand_ins: Sequence[torch.Tensor]) -> str | None:
    """The stack of a draw that starts from the same state as an earlier one, in two runs with different seeds."""
    if not any(map(draws, all_nodes(graph.nodes))):
        return None
    states: set[bytes] = set()
    stacks: list[str] = []

    def watch(func: Any, args: Any, compute: Callable[[], Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return compute()
        before, result = _states(), compute()
        if not states.isdisjoint(used := before - _states()):
            stacks.append(format_stack(sys._getframe()))
        states.update(used)
        return result

    for seed in _SEEDS:
        run_eager(seed=seed, around=watch, blanks=Blanks(stand_ins) if stand_ins else None)
    return next(iter(stacks), None)


def _states() -> set[bytes]:
    return {generator.get_state().numpy().tobytes() for generator in default_generators()}
