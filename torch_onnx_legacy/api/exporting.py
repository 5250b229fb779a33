"""`export`: checks its arguments, then takes a model through every stage."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.api.reviewing import Review
from torch_onnx_legacy.builder import finiteness
from torch_onnx_legacy.capture.models import checked_capture, opened
from torch_onnx_legacy.encoding import files, writer
from torch_onnx_legacy.foreign.registrations import Registered
from torch_onnx_legacy.options import settings
from torch_onnx_legacy.options.settings import OperatorExportTypes, Options, TrainingMode
from torch_onnx_legacy.pipeline.program import Destination, ONNXProgram
from torch_onnx_legacy.pipeline.stages import capture_call, parameter_bytes, run_stages
from torch_onnx_legacy.signature.arguments import Signature, example_arguments
from torch_onnx_legacy.signature.images import checked_images
from torch_onnx_legacy.signature.interface import Interface, checked_axes
from torch_onnx_legacy.support.garbage_collection import without_full_collections
from torch_onnx_legacy.verification import sarif

if TYPE_CHECKING:
    from torch_onnx_legacy.foreign.onnx_registry import OnnxRegistry


def export(
    model: "torch.nn.Module | Callable[..., Any] | torch.export.ExportedProgram | str | os.PathLike[str]",
    args: Any = (),
    f: Destination | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    opset_version: int | None = None,
    target: str | os.PathLike[str] | None = None,
    avoid_ops: Sequence[str] | None = None,
    assume_finite: bool = False,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_shapes: Any = None,
    outputs: Sequence[str] | None = None,
    image_inputs: Mapping[str, Mapping[str, Any]] | None = None,
    capture: str | None = None,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = None,
    do_constant_folding: bool = True,
    training: Any = TrainingMode.EVAL,
    operator_export_type: Any = OperatorExportTypes.ONNX,
    custom_opsets: Mapping[str, int] | None = None,
    export_modules_as_functions: bool | Collection[type[torch.nn.Module]] = False,
    autograd_inlining: bool = True,
    strip_doc_string: bool = True,
    strict_names: bool = True,
    keep_unused_inputs: bool = True,
    onnx_registry: "OnnxRegistry | None" = None,
    verbose: bool | None = False,
    external_data: bool | None = None,
    defer_weight_export: bool = False,
    metadata: Mapping[str, str] | None = None,
    precision: str | None = None,
    calibration: Iterable[Any] | str | os.PathLike[str] | None = None,
    quantization: str = "qdq",
    allow_frozen_values: bool = False,
    state: bool | None = None,
    verify: bool | Mapping[str, Any] = False,
    op_level_debug: bool = False,
    report: str | os.PathLike[str] | None = None,
) -> ONNXProgram:
    """Export a model to ONNX at exactly `opset_version`, or raise an `ExportError` that says what would work.

    Args:
        model: A module or a plain function. It is called on the example, and left as it was. Or an
            `ExportedProgram` or the path of a `.pt2` file, which bring their own example and dynamic axes. Or
            TorchScript, or the path of its archive, which is a program: take it from trusted sources only.
        args: The example: a tensor, or a tuple of arguments. A dict in its last position holds keyword arguments.
        f: A path or a binary file to write to. With None, nothing is written.
        kwargs: Keyword arguments of the example. They become inputs in the order of the model's signature.
        opset_version: The opset of the file. The default is the highest that `target` supports, and 11 without one.
        target: The runtime that must run the file: a name such as "onnxruntime-1.2", or the path of a TOML profile.
        avoid_ops: ONNX operators that the file must not have. Each is rewritten into others, or refused.
        assume_finite: With True, leave out the nodes that only keep NaN and infinity as PyTorch has them. The file is
            exact where the inputs and what is computed from them are finite, but for masks of -inf. A target may ask
            for it too.
        input_names: Names for the arguments' tensors and numbers, in order. The rest take the parameters' names.
        output_names: Names for the results. The rest are `output`, or `output_0`, `output_1` and so on.
        dynamic_axes: For an input's or output's name, the axes whose size may vary: `{0: "batch"}`, or `[0]`.
        dynamic_shapes: The same by argument, with `torch.export.Dim`, as `torch.export.export` takes it.
        outputs: Cuts the model: the file's outputs are these modules' results, values of the uncut file such as
            "/head/Concat_output_0", or the model's own outputs. What is cut off need not be exportable.
        image_inputs: For an input's name, the form in which the file takes that image and how it normalizes it:
            `uint8`, `channels_last` and `bgr`, and `mean`, `std` and `scale`. The example stays what the model takes.
        capture: "trace" runs the model under PyTorch's tracer, and "export" under `torch.export`. The default is
            "trace", but for what `torch.export` has made.
        export_params: With False, the `state_dict`'s tensors are inputs, and the file does not hold them.
        keep_initializers_as_inputs: With True, the weights are also inputs, so that a caller can override them.
        do_constant_folding: With False, what is computed from weights alone stays in the graph as nodes.
        training: The mode in which the model is traced: `TrainingMode.EVAL`, `TRAINING` or `PRESERVE`.
        operator_export_type: Which operators the file may hold besides ONNX's: see `OperatorExportTypes`.
        custom_opsets: The version of each custom domain that symbolics use. The default is 1.
        export_modules_as_functions: True, or a set of classes: such modules become local functions, from opset 15.
        autograd_inlining: With False, the forward of an autograd Function without a `symbolic` is not exported.
        strip_doc_string: With False, each node's doc string is the source line that it comes from.
        strict_names: With False, names go by position alone, and one that fits nothing is a warning and no error.
        keep_unused_inputs: With False, a tensor that no output depends on is no input of the file.
        onnx_registry: An `OnnxRegistry`, whose symbolics and ONNX functions this export alone uses.
        verbose: With True, print the graph.
        external_data: With True, write the weights to `<f>.data`. A model over 2 GB always does.
        defer_weight_export: With True, `model_proto` leaves out the weights' bytes. Saved files always have them.
        metadata: Text to store as the model's metadata properties.
        precision: Makes the file smaller, and no longer exact: "float16", "int8-weights", "int4-weights", or "int8",
            which quantizes activations too. `program.precision_report` has the size and the error.
        calibration: Typical inputs, which "int8" needs and "float16" uses: an iterable of examples, or the path of a
            folder of `.npy` or `.npz` files.
        quantization: The form of quantized layers: "qdq" wraps float operators in QuantizeLinear and
            DequantizeLinear, and "qoperator" uses ONNX's integer operators where it has them.
        allow_frozen_values: With True, Python code that fixes a value or a size gets a warning, and no error or guard.
            The file then holds only for inputs on which that code does what it did on the example.
        state: For a model whose later calls differ from its first, which is refused by default. With True, what it
            keeps becomes inputs `state.<name>` and outputs `next_state.<name>`. False exports the first call.
        verify: With True, compare the file in ONNX Runtime with eager PyTorch, on the example and at other sizes,
            and raise `VerificationError` before anything is written. A dict gives options of the function `verify`.
        op_level_debug: With True, verify, and also find the first operator whose result differs.
        report: A path to write the unsupported operators, warnings and mismatches to, as SARIF, even on failure.
    """
    with without_full_collections(), sarif.reporting(report, f), releases.naming_what_is_gone():
        model, args, kwargs = opened(model, args, kwargs)
        profile = settings.checked_target(target)
        foreign = Registered()
        if onnx_registry is not None:
            from torch_onnx_legacy.foreign.onnx_registry import WithRegistry

            foreign = WithRegistry(onnx_registry)
            opset_version = onnx_registry.opset_for(opset_version)
        options = Options(
            opset=settings.checked_opset(opset_version, profile),
            target=profile,
            avoid_ops=settings.checked_avoid_ops(avoid_ops),
            assume_finite=settings.checked_assume_finite(assume_finite, profile),
            export_params=bool(export_params),
            keep_initializers_as_inputs=bool(keep_initializers_as_inputs),
            do_constant_folding=bool(do_constant_folding),
            training=settings.checked_training(training),
            precision=settings.checked_precision(precision),
            quantization=settings.checked_quantization(quantization),
            allow_frozen_values=bool(allow_frozen_values),
            state=settings.checked_state(state),
            capture=checked_capture(capture, model),
            metadata=settings.checked_metadata(metadata),
            operator_export_type=settings.checked_export_type(operator_export_type),
            custom_opsets=settings.checked_custom_opsets(custom_opsets),
            autograd_inlining=bool(autograd_inlining),
            doc_strings=not strip_doc_string,
            keep_unused_inputs=bool(keep_unused_inputs),
            defer_weight_export=bool(defer_weight_export),
            foreign=foreign,
        )
        if export_modules_as_functions is not False and export_modules_as_functions is not None:
            from torch_onnx_legacy.api.module_functions import checked_functions

            functions = checked_functions(export_modules_as_functions, model, options.opset)
            options = dataclasses.replace(options, functions=functions)
        if options.precision is not None or calibration is not None:
            from torch_onnx_legacy.api import precision as shrinking

            shrinking.check(options, calibration)
        is_buffer = f is not None and not isinstance(files.checked_destination(f, external_data), Path)
        if is_buffer and export_params and options.precision is None:
            _require_small(model)
        signature = Signature.of(model)
        example = example_arguments(signature, args, kwargs)

        def declared(names: Any, axes: Any) -> Interface:
            interface = Interface(example.names, example.leaves, input_names, names, axes, bool(strict_names))
            interface.images = checked_images(image_inputs, interface.input_names, example.leaves)
            interface.masks = finiteness.masks_among(example.leaves) if options.assume_finite else ()
            if dynamic_shapes is not None and dynamic_shapes is not False:
                from torch_onnx_legacy.signature.dynamic_shapes import declare_shapes

                declare_shapes(interface, dynamic_shapes, model, signature, example)
            return interface

        interface = declared(output_names, dynamic_axes) if outputs is None else declared(None, None)
        review, cut = Review(model, example, verify, bool(op_level_debug), bool(verbose), profile, calibration), None
        if outputs is not None:  # The outputs' names are known only once the cut is.
            from torch_onnx_legacy.pipeline.cutting import find_cut

            axes = checked_axes(dynamic_axes)
            inputs = declared(None, {name: axes[name] for name in axes if name in interface.input_names})
            cut = find_cut(outputs, output_names, model, example, inputs, options, capture_call)
            interface = declared(cut.names, {name: axes[name] for name in axes if name not in cut.dropped})
        return run_stages(model, example, interface, options, review, f, external_data, cut).program


def _require_small(model: Any) -> None:
    """Refuse, before the trace, a model whose parameters cannot fit into a buffer."""
    if (size := parameter_bytes(model)) > writer.LARGEST_MESSAGE:
        raise files.too_large_for_a_buffer(size)
