"""Captures one step of a model that a call changes, with its state as further inputs and outputs."""

import dataclasses

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.isolation.quiet import unheard
from torch_onnx_legacy.capture.state import graphs, refusals
from torch_onnx_legacy.capture.state.calls import Capture, Watched, flat_arguments, step
from torch_onnx_legacy.capture.state.finding import Finder
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Interface


def capture_step(
    watched: Watched,
    example: Arguments,
    interface: Interface,
    options: Options,
    capture: Capture,
    first: Captured | None,
) -> Captured | None:
    """None if no later call depends on the changes. Without `options.state`, raises if one differs from `first`."""
    with unheard():
        finder = Finder(watched, example, interface.input_axes, options, capture)
        if first is not None and not options.state:
            finder.require_none(first.graph)
            return None
        if (state := finder.state()) is None:
            return None
    interface.add_state(state.inputs, state.examples)
    floats = [index for index, leaf in enumerate(state.examples) if isinstance(leaf, float)]
    flat = flat_arguments([*example.leaves, *state.examples])
    captured = capture(step(watched, example, state.layout, floats), flat, interface, options)
    positions = range(len(example.leaves), len(flat.leaves))
    if fixed := [slot for position, slot in zip(positions, state.owners) if position not in captured.positions]:
        raise refusals.steers(fixed, None)
    if graphs.outcomes(captured.graph):
        with unheard():
            finder.require_same_start(state)
    return dataclasses.replace(captured, result_structure=captured.result_structure.children[0][1])
