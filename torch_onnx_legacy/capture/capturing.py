"""The way into capture: picks the front end for a model, and returns its source graph. The model goes no further."""

import dataclasses
from typing import Any

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.eager.agreement import check_against_eager
from torch_onnx_legacy.capture.isolation.model_state import ModelState
from torch_onnx_legacy.capture.isolation.stand_ins import StandIns
from torch_onnx_legacy.capture.models import program_of
from torch_onnx_legacy.capture.other_inputs import objection
from torch_onnx_legacy.capture.other_sides import drop_harmless_branches
from torch_onnx_legacy.capture.routing.plans import reads_of_values
from torch_onnx_legacy.capture.trace import capturing as tracer
from torch_onnx_legacy.capture.transforms import UsesTransforms, needs_grad_mode
from torch_onnx_legacy.errors import CaptureError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Interface
from torch_onnx_legacy.source.concatenations import merge_concatenations
from torch_onnx_legacy.source.foresight import Foresee
from torch_onnx_legacy.support.garbage_collection import release_freed_memory

_LARGE_GRAPH = 2000  # Nodes.


def capture(model: Any, example: Arguments, interface: Interface, options: Options, foresee: Foresee) -> Captured:
    """A graph without in-place writes or dead code. `interface` learns of the model's outputs."""
    try:
        return _checked(model, example, interface, options, foresee)
    except UsesTransforms:
        releases.require_export("A model that calls autograd, torch.func or flex_attention")
        options = dataclasses.replace(options, capture="export", has_transforms=True)
    try:
        return _checked(model, example, interface, options, foresee)
    except CaptureError as error:
        if not needs_grad_mode(error.__cause__):
            raise
    return _checked(model, example, interface, dataclasses.replace(options, needs_grad_mode=True), foresee)


def _checked(model: Any, example: Arguments, interface: Interface, options: Options, foresee: Foresee) -> Captured:
    stand_ins, state = StandIns(model, example.leaves), ModelState(options.training)
    with stand_ins.in_place():
        example = example._replace(leaves=stand_ins.leaves)
        if options.capture == "trace":
            captured = tracer.capture(
                model, example.leaves, example.structure, options, foresee, state, stand_ins.tensors
            )
        else:
            captured = _by_torch_export(model, example, interface, options)
        if captured.again is not None:
            captured = _for_any_values(captured, example.leaves, options, foresee)
            captured.objection = None if options.allow_frozen_values else objection(captured, example.leaves, interface)
        stand_ins.withdraw_from(captured.graph)
        if not options.is_probe:
            check_against_eager(model, example, captured, options, state, stand_ins.tensors)
    if not captured.results:
        raise CaptureError("The model returned no tensor and no number, so there is nothing to export.")
    interface.add_outputs([tuple(getattr(result, "shape", ())) for result in captured.results])
    merge_concatenations(captured.graph)
    captured.results.clear()
    if len(captured.graph.nodes) > _LARGE_GRAPH:
        release_freed_memory()
    return dataclasses.replace(
        captured, again=None, foresight=None, seeded=(), state_names=stand_ins.state_names, origins=stand_ins.origins()
    )


def _for_any_values(captured: Captured, leaves: list[Any], options: Options, foresee: Foresee) -> Captured:
    """Without the reads by Python code that make no difference, or that only route tokens to experts."""
    harmless = drop_harmless_branches(captured, leaves, foresee)
    if options.capture != "trace" or not reads_of_values(captured.graph):
        return captured
    from torch_onnx_legacy.capture.routing.capturing import with_every_route

    if (routed := with_every_route(captured, leaves, harmless)) is None:
        return captured
    drop_harmless_branches(routed, leaves, foresee)
    if options.allow_frozen_values and reads_of_values(routed.graph):
        return captured
    return dataclasses.replace(routed, fixed_numbers=captured.fixed_numbers)


def _by_torch_export(model: Any, example: Arguments, interface: Interface, options: Options) -> Captured:
    """These modules are slow to import."""
    if (program := program_of(model)) is not None:
        from torch_onnx_legacy.capture.fx.given_programs import capture_program

        return capture_program(program, example, interface)
    from torch_onnx_legacy.capture.fx.capturing import capture_model

    return capture_model(model, example, interface, options)
