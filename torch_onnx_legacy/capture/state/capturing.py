"""Captures a model as the option `state` asks: its first call, one step with the state as inputs, or not at all.

A model whose call changes nothing is captured once, and pays only for the look at its attributes.
"""

from typing import Any

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.models import program_of
from torch_onnx_legacy.capture.state.calls import Capture, Watched
from torch_onnx_legacy.capture.state.statistics import read_statistics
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
    if first is None or watched.has_changed:
        from torch_onnx_legacy.capture.state.stepping import capture_step

        first = capture_step(watched, example, interface, options, capture, first) or first
    captured = first or capture(model, example, interface, options)
    if names := read_statistics(captured.graph):
        from torch_onnx_legacy.capture.state import refusals

        raise refusals.reads_statistics(names)
    return captured
