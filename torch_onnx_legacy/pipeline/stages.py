"""Every stage of an export, in order."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.capturing import capture
from torch_onnx_legacy.capture.state.capturing import capture_with_state
from torch_onnx_legacy.encoding import files
from torch_onnx_legacy.encoding.reserving import reserved
from torch_onnx_legacy.errors import FrozenValueError, UnsupportedOperatorError
from torch_onnx_legacy.lowering.walk import Lowered
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.blueprint import Blueprint
from torch_onnx_legacy.pipeline.conversion import Conversion
from torch_onnx_legacy.pipeline.program import Destination
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Interface
from torch_onnx_legacy.source.foresight import Foresight
from torch_onnx_legacy.source.location import format_stack

if TYPE_CHECKING:
    from torch_onnx_legacy.pipeline.cutting import Cut


def run_stages(
    model: Any,
    example: Arguments,
    interface: Interface,
    options: Options,
    review: Callable[[Conversion], None],
    f: Destination | None = None,
    external_data: bool | None = None,
    cut: "Cut | None" = None,
) -> Conversion:
    """`review` sees the result before anything is written, and may warn or raise."""
    _check_axes(interface, options)
    with reserved(f, parameter_bytes(model) if options.export_params and not options.precision else 0) as reserve:
        captured = (cut.capture if cut else capture_with_state)(model, example, interface, options, capture_call)
        _check_axes(interface, options)  # A program brings its own, and so does a state that grows.
        blueprint = Blueprint(captured, interface, options, format_stack(sys._getframe(1)), cut)
        lowered = _lower(blueprint)  # PyTorch's operators to ONNX's, through the symbolics, the builder and the rules.
        if captured.objection is not None:
            raise captured.objection
        file = blueprint.assemble(lowered)  # The passes: folding, dead code, names.
        conversion = Conversion(example, captured, blueprint, lowered, file)
        review(conversion)
        if f is not None:  # The encoder.
            files.save(conversion.program._model, f, external_data, blueprint.fingerprints.take, reserve)
    blueprint.fingerprints.take()
    return conversion


def parameter_bytes(model: Any) -> int:
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return sum(p.nbytes for p in parameters if not torch.nn.parameter.is_lazy(p) and p.layout == torch.strided)


def capture_call(model: Any, example: Arguments, interface: Interface, options: Options) -> Captured:
    return capture(model, example, interface, options, functools.partial(_foresee, options, interface))


def _check_axes(interface: Interface, options: Options) -> None:
    if options.target and options.target.static_shapes:
        interface.require_static(options.target.name)


def _lower(blueprint: Blueprint) -> Lowered:
    """An axis that is dynamic only if it can be (`Dim.AUTO`), and that lowering objects to, becomes static."""
    while True:
        try:
            lowered = blueprint.lower(blueprint.options)
        except (UnsupportedOperatorError, FrozenValueError) as error:
            if not blueprint.interface.give_up_axes(error._findings):
                raise
        else:
            if not blueprint.interface.give_up_axes(lowered.findings.itemized()):
                return lowered


def _foresee(options: Options, interface: Interface, *args: Any) -> Foresight:
    """Capture asks lowering about sizes through this, so that neither imports the other."""
    from torch_onnx_legacy.lowering.early_inference import Inference

    return Inference(options, interface.input_axes, *args)
