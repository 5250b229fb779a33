"""Finds seeded random numbers that have not become constants, and constants that are not seeded after all."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.eager.replay import draws
from torch_onnx_legacy.capture.eager.running import default_generators
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import Blanks
from torch_onnx_legacy.errors import Finding, UnsupportedOperatorError
from torch_onnx_legacy.source.graph import all_nodes
from torch_onnx_legacy.source.location import format_stack, user_location

_SEEDS = (0x5EED_0001, 0x5EED_0002)


def seeded_draw(captured: Captured, run_eager: Callable[..., Any], stand_ins: Sequence[torch.Tensor]) -> str | None:
    """The stack of a draw that starts from the same state as an earlier one, in two runs with different seeds."""
    if not any(map(draws, all_nodes(captured.graph.nodes))) and not captured.seeded:
        return None
    fixed = {draw.state for draw in captured.seeded}
    states: set[bytes] = set()
    stacks: list[str] = []

    def watch(func: Any, args: Any, compute: Callable[[], Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return compute()
        before, result = _states(), compute()
        if not states.isdisjoint(used := before - _states() - fixed):
            stacks.append(format_stack(sys._getframe()))
        states.update(used)
        return result

    for seed in _SEEDS:
        run_eager(seed=seed, around=watch, blanks=Blanks(stand_ins) if stand_ins else None)
    return next(iter(stacks), None)


def require_fresh_generators(captured: Captured, leaves: Sequence[Any]) -> None:
    """Refuses a draw from a `torch.Generator` that the model keeps, and does not seed in each call."""
    if not (generators := [draw.generator for draw in captured.seeded if draw.generator is not None]):
        return
    with contextlib.ExitStack() as undo:
        for generator in generators:
            undo.callback(generator.set_state, generator.get_state())
            torch.rand(1, generator=generator, device=generator.device)
        later = captured.on(leaves).seeded
    if draw := next((first for first, second in zip(captured.seeded, later) if first.state != second.state), None):
        what, location = "ONNX cannot follow a torch.Generator from call to call.", user_location(draw.node.stack)
        error = UnsupportedOperatorError(
            f"{what}\n  {location or '(no Python line is known)'}\n"
            "Seed it in forward for the same numbers in each run, or use no generator for new ones.",
            (draw.node.operator.name,),
        )
        error._findings = (Finding("unsupported-operator", "error", what, location),)
        raise error


def _states() -> set[bytes]:
    return {generator.get_state().numpy().tobytes() for generator in default_generators()}
