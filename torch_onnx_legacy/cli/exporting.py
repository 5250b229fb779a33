"""The command `export`. It reads every flag that it can before it imports torch."""

import inspect
import os
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.cli.input_specs import InputSpec, parse_images, parse_inputs
from torch_onnx_legacy.cli.models import load_model, split_reference
from torch_onnx_legacy.cli.pretrained import SIZES, export_by_name, is_name
from torch_onnx_legacy.cli.text import plain, tell
from torch_onnx_legacy.errors import ExportWarning, InvalidArgumentError
from torch_onnx_legacy.options.settings import TrainingMode, checked_avoid_ops, checked_opset, checked_target


def export(flags: Namespace) -> int:
    if is_name(flags.model):
        return export_by_name(flags, _options(flags))
    if given := [name.replace("_", "-") for name in SIZES if getattr(flags, name) is not None]:
        raise InvalidArgumentError(f"--{given[0]} is for a model by name. Here, --input gives the sizes.")
    specs, reference, options = parse_inputs(flags.input), split_reference(flags.model), _options(flags)
    _require_apart(flags, reference[0])
    import torch

    from torch_onnx_legacy.verification import sarif

    torch.manual_seed(0)  # The same command gives the same file, with random weights too.
    with warnings.catch_warnings(), sarif.reporting(flags.report, flags.output):
        warnings.showwarning = lambda message, *_, **__: tell("warning", message)
        program = (_export_meta if flags.meta else _export_whole)(flags, reference, specs, options)
    for line in str(program).split("\n") if flags.verbose else ():
        print(plain(line))
    if program.verification is not None and program.verification.passed:  # Otherwise a warning has said it.
        print(*map(plain, str(program.verification).split("\n")), sep="\n")
    for guard in program.guards:
        print(plain(f"Guard: a run stops unless {guard}"))
    if program.precision_report is not None:
        print(*map(plain, str(program.precision_report).split("\n")), sep="\n")
    print(plain(f"Wrote {flags.output} at opset {options['opset_version']}."))
    return 0


def _export_whole(flags: Namespace, reference: Any, specs: Sequence[InputSpec], options: dict[str, Any]) -> Any:
    from torch_onnx_legacy.api import exporting
    from torch_onnx_legacy.capture.models import opened
    from torch_onnx_legacy.cli.checkpoints import load_weights

    model, *own_example = opened(load_model(*reference), (), None)
    if flags.weights is not None and (unused := load_weights(model, flags.weights)):
        warnings.warn(unused, ExportWarning, stacklevel=1)
    return exporting.export(model, f=flags.output, **_example(model, specs, *own_example), **options)


def _export_meta(flags: Namespace, reference: Any, specs: Sequence[InputSpec], options: dict[str, Any]) -> Any:
    from torch_onnx_legacy.api import exporting
    from torch_onnx_legacy.capture.models import opened
    from torch_onnx_legacy.encoding.files import checked_destination
    from torch_onnx_legacy.pipeline.weightless.fake_mode import enable_fake_mode

    checked_destination(flags.output, None)
    with enable_fake_mode() as context:
        model, *own_example = opened(load_model(*reference), (), None)
    sources = context.state_dict_paths if flags.weights is None else [flags.weights]
    if not sources and options["precision"] not in (None, "float32"):
        raise InvalidArgumentError("--precision needs the weights. Name a checkpoint with --weights.")
    program = exporting.export(model, **_example(model, specs, *own_example), **options)
    if sources:
        program.apply_weights(*sources)
    elif options["export_params"]:
        tell("warning", "There is no checkpoint, so the file takes the weights as inputs. Name one with --weights.")
    program.save(flags.output, external_data=options["external_data"], include_initializers=bool(sources))
    return program


def _options(flags: Namespace) -> dict[str, Any]:
    if malformed := [item for item in flags.metadata if item.find("=") < 1]:
        raise InvalidArgumentError(f"--metadata {malformed[0]!r}: the form is KEY=VALUE.")
    given = {name: value for name in ("runtime", "rtol", "atol") if (value := getattr(flags, name)) is not None}
    if flags.meta and (given or flags.verify or flags.op_level_debug):
        raise InvalidArgumentError("Verification runs the PyTorch model, which has no weights under --meta.")
    return {
        "target": (target := checked_target(flags.target)),
        "opset_version": checked_opset(flags.opset, target),
        "avoid_ops": sorted(checked_avoid_ops(",".join(flags.avoid))) if flags.avoid else None,
        "assume_finite": flags.assume_finite,
        "capture": flags.capture,
        "output_names": flags.output_name,
        "outputs": flags.outputs,
        "image_inputs": parse_images(flags.image_input),
        "export_params": not flags.no_export_params,
        "keep_initializers_as_inputs": flags.keep_initializers_as_inputs,
        "do_constant_folding": not flags.no_constant_folding,
        "training": TrainingMode[flags.training.upper()],
        "external_data": flags.external_data or None,
        "metadata": dict(item.split("=", 1) for item in flags.metadata),
        "precision": flags.precision,
        "calibration": flags.calibration,
        "quantization": flags.quantization,
        "allow_frozen_values": flags.allow_frozen_values,
        "state": flags.state,
        "verify": given or flags.verify,
        "op_level_debug": flags.op_level_debug,
    }


def _require_apart(flags: Namespace, source: str) -> None:
    read = {os.path.realpath(path) for path in (flags.weights, source) if path and os.path.isfile(path)}
    for path in filter(None, (flags.output, flags.report)):
        if os.path.realpath(path) in read:
            raise InvalidArgumentError(f"Writing {path!r} would overwrite the model's own code or weights.")


def _example(model: Any, specs: Sequence[InputSpec], args: Any, kwargs: Any) -> dict[str, Any]:
    """Inputs go by keyword if all have the names of parameters, and otherwise in order."""
    from torch_onnx_legacy.signature.arguments import Signature

    if (args or kwargs) and not specs:  # An exported program's own example.
        return {"args": args, "kwargs": kwargs}
    signature, values = Signature.of(model), [_value(spec) for spec in specs]
    names = [spec.name or signature.name((False, position)) for position, spec in enumerate(specs)]
    axes = {name: spec.labels for name, spec in zip(names, specs) if spec.labels}
    in_order = names == list(signature.positional[: len(names)])
    by_keyword = not in_order and set(names) <= set(signature.all_names) - {signature.rest, "kwargs"}
    args, kwargs = ((), dict(zip(names, values))) if by_keyword else (tuple(values), {})
    try:
        inspect.signature(getattr(model, "forward", model)).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidArgumentError(f"The --input flags do not fit the model's arguments: {error}.") from None
    except ValueError:
        pass  # A built-in function has no signature.
    return {"args": args, "kwargs": kwargs, "input_names": None if by_keyword else names, "dynamic_axes": axes}


def _value(spec: InputSpec) -> Any:
    import torch

    if spec.sizes is None:
        return spec.values and spec.values[0]
    dtype = getattr(torch, spec.dtype)
    low, high = spec.values or (0, 1)  # Of integers, these two are valid as indices and as a mask.
    try:
        if low == high:
            return torch.full(spec.sizes, low, dtype=dtype)
        if not (dtype.is_floating_point or dtype.is_complex):
            return torch.randint(int(low), int(high) + 1, spec.sizes).to(dtype)
        if spec.values is None:
            return torch.randn(spec.sizes, dtype=dtype)
        return torch.rand(spec.sizes, dtype=dtype) * (high - low) + low
    except (RuntimeError, TypeError, ValueError, MemoryError):
        raise InvalidArgumentError(f"--input {spec.dtype}{list(spec.sizes)} is too large to make.") from None
