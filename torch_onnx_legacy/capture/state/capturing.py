"""Captures a model as the option `state` asks: its first call, one step with the state as inputs, or not at all.

A model whose call changes nothing is captured once, and pays only for the look at its attributes.
"""

import dataclasses
from typing import Any

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.isolation.quiet import unheard
from torch_onnx_legacy.capture.models import program_of
from torch_onnx_legacy.capture.state import graphs, refusals
from torch_onnx_legacy.capture.state.calls import Watched, flat_arguments, step
from torch_onnx_legacy.capture.state.finding import Capture, Finder
from torch_onnx_legacy.capture.state.forms import State
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Interface


def capture_with_state(
    model: Any, example: Arguments, interface: Interface, options: Options, capture: Capture
) -> Captured:
    """`capture` is the way to capture one call of a pure function. `interface` learns of the state."""
    if options.state is False:
        return capture(model, example, interface, options)
    watched, program, first = Watched(model), program_of(model), None
    if program is not None:  # Its graph is at hand, and has the dynamic axes.
        first = capture(model, example, interface, options)
        watched.has_changed = bool(first.graph.written or program.graph_signature.buffers_to_mutate)
    elif not options.state:
        first = capture(watched, example, interface, options)
    state = None
    if first is None or watched.has_changed:
        with unheard():
            finder = Finder(watched, example, interface.input_axes, options, capture)
            if first is not None and not options.state:
                finder.require_none(first.graph)
            else:
                state = finder.state()
    if state is not None:
        captured = _capture_step(watched, state, example, interface, options, capture)
        if graphs.outcomes(captured.graph):
            with unheard():
                finder.require_same_start(state)
    else:
        captured = first or capture(model, example, interface, options)
    if names := graphs.read_statistics(captured.graph):
        raise refusals.reads_statistics(names)
    return captured


def _capture_step(
    watched: Watched, state: State, example: Arguments, interface: Interface, options: Options, capture: Capture
) -> Captured:
    interface.add_state(state.inputs, state.examples)
    floats = [index for index, leaf in enumerate(state.examples) if isinstance(leaf, float)]
    flat = flat_arguments([*example.leaves, *state.examples])
    captured = capture(step(watched, example, state.layout, floats), flat, interface, options)
    positions = range(len(example.leaves), len(flat.leaves))
    if fixed := [slot for position, slot in zip(positions, state.owners) if position not in captured.positions]:
        raise refusals.steers(fixed, None)
    return dataclasses.replace(captured, result_structure=captured.result_structure.children[0][1])
