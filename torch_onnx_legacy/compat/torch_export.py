"""`torch.onnx.export` as the patch has it: every release's arguments, and the built-in exporter's conventions."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.api import exporting
from torch_onnx_legacy.capture.libraries import builtin_exporter
from torch_onnx_legacy.capture.recording.recorder import in_tracing_thread
from torch_onnx_legacy.errors import ExportWarning, InvalidArgumentError
from torch_onnx_legacy.options.settings import (
    MAX_OPSET,
    TORCHS_OPSET,
    checked_export_type,
    checked_opset,
    checked_target,
    checked_training,
)
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.source.location import users_stack_level

_POSITIONAL = (
    "export_params verbose training input_names output_names operator_export_type opset_version do_constant_folding "
    "dynamic_axes keep_initializers_as_inputs custom_opsets export_modules_as_functions autograd_inlining"
).split()
# They change nothing that the file computes.
_IGNORED = ("example_outputs", "_retain_param_name", "enable_onnx_checker", "optimize", "fallback")
_UNWRITTEN = {"profile": "profile", "dump_exported_program": "dump of the exported program"}


def export(model: Any, args: Any = (), f: Any = None, *positional: Any, **options: Any) -> ONNXProgram:
    """A call that does not name `dynamo` is one to the built-in exporter. Our own options pass through."""
    if len(positional) > len(_POSITIONAL):
        raise InvalidArgumentError(f"torch.onnx.export takes at most {3 + len(_POSITIONAL)} positional arguments.")
    if twice := [name for name in _POSITIONAL[: len(positional)] if name in options]:
        raise InvalidArgumentError(f"torch.onnx.export got {twice[0]} both by position and by name.")
    options.update(zip(_POSITIONAL, positional))
    is_dynamo = bool(options.pop("dynamo", False))
    for message in _translate(options, f):
        warnings.warn(message, ExportWarning, stacklevel=users_stack_level())
    if unknown := sorted(set(options) - set(inspect.signature(exporting.export).parameters)):
        raise InvalidArgumentError(f"torch.onnx.export has no argument {unknown[0]!r}.")
    if options.get("opset_version") is None and options.get("target") is None:
        options["opset_version"] = min(releases.default_opset(), TORCHS_OPSET, MAX_OPSET)
    options.setdefault("strict_names", False)
    is_script = isinstance(model, (torch.jit.ScriptModule, torch.jit.ScriptFunction))
    if is_dynamo and not is_script:
        options.setdefault("capture", "export")
        args = tuple(args) if isinstance(args, list) else args
    elif not isinstance(model, torch.export.ExportedProgram):
        options = {"keep_unused_inputs": False, **options}
        args, options["kwargs"] = _with_defaults(model, args, options.get("kwargs"))
    with contextlib.ExitStack() as undo:
        if not in_tracing_thread():  # There, the export only raises.
            undo.enter_context(builtin_exporter.ONE_AT_A_TIME)
            opset = checked_opset(options.get("opset_version"), checked_target(options.get("target")))
            modes = checked_training(options.get("training")), checked_export_type(options.get("operator_export_type"))
            # Verification runs the model as it runs outside an export.
            builtin_exporter.publish(undo, opset, *modes, is_exporting=not options.get("verify"))
        return exporting.export(model, args, f, **options)


def _translate(options: dict[str, Any], f: Any) -> list[str]:
    """Turn the options that only torch has into ours. Returns warnings for what will not happen."""
    for name in _IGNORED:
        options.pop(name, None)
    if table := options.pop("custom_translation_table", None):
        options["onnx_registry"] = _registry_of(table)
    wants_data_file = options.pop("use_external_data_format", None) or options.get("external_data")
    options["external_data"] = True if wants_data_file and isinstance(f, (str, os.PathLike)) else None
    options["dynamic_shapes"] = options.get("dynamic_shapes") or None
    folder = options.pop("artifacts_dir", ".")
    if isinstance(report := options.get("report"), bool):
        options["report"] = os.path.join(folder, "onnx_export.sarif") if report else None
        if report:
            os.makedirs(folder, exist_ok=True)
    messages = [f"{name}=True writes no {what} here." for name, what in _UNWRITTEN.items() if options.pop(name, False)]
    if hooks := builtin_exporter.replaced_hooks():
        messages.append(
            f"Something has replaced {', '.join(hooks)} in PyTorch's built-in exporter. That exporter does not run, "
            "so the replacement is not called, and the file lacks whatever it would have changed."
        )
    return messages


def _registry_of(table: Mapping[Any, Any]) -> Any:
    from torch_onnx_legacy.foreign.onnx_registry import OnnxRegistry

    registry = OnnxRegistry()
    for operator, function in table.items():
        if not hasattr(operator, "overloadpacket") or not hasattr(function, "to_function_proto"):
            raise InvalidArgumentError(
                f"custom_translation_table must map overloads of torch.ops to @onnxscript.script functions, unlike its "
                f"entry for {operator}. Register a symbolic with register_custom_op_symbolic instead."
            )
        registry.register_op(function, operator.namespace, *operator.__name__.split("."))
    return registry


def _with_defaults(model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The built-in exporter orders keywords by the signature, and counts a default as an argument: so as an input."""
    args = args if type(args) is tuple else (args,)
    if kwargs is None and args and type(args[-1]) is dict:
        args, kwargs = args[:-1], args[-1]
    if not isinstance(kwargs, Mapping | None) or not isinstance(model, torch.nn.Module):
        return args, kwargs
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        return args, kwargs
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters[len(args) :]
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and isinstance(parameter.default, (int, float, torch.Tensor))
    }
    return args, {**defaults, **(kwargs or {})} if defaults else kwargs
