"""`convert`: checks its arguments, then takes an existing ONNX model to another opset or to a target."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

from torch_onnx_legacy.encoding import files
from torch_onnx_legacy.encoding.reading import read_model
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.importing.reading import Original
from torch_onnx_legacy.options import settings
from torch_onnx_legacy.pipeline.converting import ConvertedProgram, converted, require_apart
from torch_onnx_legacy.pipeline.program import Destination, ONNXProgram
from torch_onnx_legacy.support.garbage_collection import without_full_collections


def convert(
    model: onnx.ModelProto | str | os.PathLike[str],
    f: Destination | None = None,
    *,
    opset_version: int | None = None,
    target: str | os.PathLike[str] | None = None,
    avoid_ops: Sequence[str] | None = (),
    input_shapes: Mapping[str, Sequence[int | str | None] | int] | None = None,
    assume_finite: bool | None = None,
    precision: str | None = None,
    calibration: Iterable[Any] | str | os.PathLike[str] | None = None,
    quantization: str = "qdq",
    keep_initializers_as_inputs: bool | None = None,
    external_data: bool | None = None,
    metadata: Mapping[str, str] | None = None,
    verify: bool | Mapping[str, Any] = False,
) -> ONNXProgram:
    """Convert an ONNX model to exactly `opset_version`, or raise an `ExportError` that says what would work.

    Args:
        model: The path of any exporter's file, or an `onnx.ModelProto`. It is left as it was, unless it is also `f`.
        f: A path or a binary file to write to. With None, nothing is written.
        opset_version: The opset of the new file. The default is the highest that `target` supports, and 11 without one.
        target: The runtime that must run the file: a name such as "onnxruntime-1.2", or the path of a TOML profile.
        avoid_ops: ONNX operators that the file must not have. Each is rewritten into others, or refused.
        input_shapes: Fixes dynamic axes, by input (`{"x": [1, 3, None, None]}`) or by an axis's name (`{"batch": 1}`).
        assume_finite: With True, leave out the nodes that only matter where an input holds NaN or infinity.
        precision: Makes the file smaller, and no longer exact: "float16", "int8-weights", "int4-weights", or "int8",
            which quantizes activations too. `program.precision_report` has the size and the error.
        calibration: Typical inputs, which "int8" needs and "float16" uses: an iterable of examples, or the path of a
            folder of `.npy` or `.npz` files.
        quantization: The form of "int8": "qdq", or "qoperator" for ONNX's integer operators.
        keep_initializers_as_inputs: Whether the weights that the old file lets a caller override stay inputs. By
            default they do, unless there is a `target` or a `precision`.
        external_data: With True, write the weights to `<f>.data`. A model over 2 GB always does.
        metadata: Text to add to the model's metadata properties.
        verify: With True, compare the new file with the old one in ONNX Runtime, and raise `VerificationError` before
            anything is written. A dict may give `inputs` (a list of dicts by input name), `rtol`, `atol` and `runtime`.
    """
    profile = settings.checked_target(target)
    options = settings.Options(
        opset=settings.checked_opset(opset_version, profile),
        target=profile,
        avoid_ops=settings.checked_avoid_ops(avoid_ops),
        assume_finite=settings.checked_assume_finite(assume_finite, profile),
        metadata=settings.checked_metadata(metadata),
        precision=settings.checked_precision(precision),
        quantization=settings.checked_quantization(quantization),
    )
    if options.precision is not None or calibration is not None:
        from torch_onnx_legacy.api import precision as shrinking  # Like verification, it takes a while to load.

        shrinking.check(
            dataclasses.replace(options, keep_initializers_as_inputs=bool(keep_initializers_as_inputs)), calibration
        )
    destination = None if f is None else files.checked_destination(f, external_data)
    verification = None
    if verify is not False:
        from torch_onnx_legacy.verification.against_original import verify_converted
        from torch_onnx_legacy.verification.during_export import checked_settings

        verification = checked_settings(verify, False, profile)
    is_plain = profile is None and options.precision is None
    keeps_defaults = is_plain if keep_initializers_as_inputs is None else bool(keep_initializers_as_inputs)
    with without_full_collections():
        original = Original(*_opened(model), input_shapes, keeps_defaults)
        program = ConvertedProgram(converted(original, options), original)
    require_apart(original, destination)
    if verification is not None:
        program.verification = verify_converted(original, program._model, verification)
    if options.precision is not None:
        shrinking.apply(program, shrinking.for_convert(program._model, original, options, calibration), verification)
    if f is not None:
        program.save(f, external_data=external_data)
    return program


def _opened(model: Any) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(model, (str, os.PathLike)):
        return read_model(model), Path(os.fsdecode(model)).absolute()
    if not isinstance(model, onnx.ModelProto):
        advice = " For a PyTorch model, call export." if isinstance(model, torch.nn.Module) else ""
        raise InvalidArgumentError(f"model must be a path or an onnx.ModelProto, not {type(model).__name__}.{advice}")
    if not model.graph.output:
        raise InvalidArgumentError("The model is not valid: its graph has no outputs.")
    own = onnx.ModelProto()
    own.CopyFrom(model)  # The program reads its weights later, when the caller may have changed the message.
    return own, None
