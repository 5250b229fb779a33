"""`dynamo_export`, and the two functions that came before it."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx
import torch

from torch_onnx_legacy.api.exporting import export
from torch_onnx_legacy.api.reviewing import Review
from torch_onnx_legacy.capture.models import checked_capture
from torch_onnx_legacy.compat.dynamo_options import DiagnosticOptions, ExportOptions
from torch_onnx_legacy.errors import ExportError, ExportWarning, InvalidArgumentError, InvalidExportOptionsError
from torch_onnx_legacy.foreign.onnx_registry import checked_version
from torch_onnx_legacy.foreign.registrations import Registered
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.pipeline.stages import run_stages
from torch_onnx_legacy.signature.arguments import Signature, example_arguments
from torch_onnx_legacy.signature.interface import Interface
from torch_onnx_legacy.tensors.weights import ModelWeight, absent_names


class WarningAsError(ExportError, ExportWarning):
    """What `warnings_as_errors` raises."""


def dynamo_export(model: Any, /, *args: Any, export_options: ExportOptions | None = None, **kwargs: Any) -> ONNXProgram:
    """Export `model(*args, **kwargs)` through `torch.export`."""
    if not isinstance(export_options, ExportOptions | None):
        raise InvalidExportOptionsError(f"export_options must be an ExportOptions, not {export_options!r}.")
    options = dataclasses.replace(export_options or ExportOptions())  # It may have changed since its checks.
    with _diagnosed(options.diagnostic_options):
        program = export(
            model,
            args,
            kwargs=kwargs,
            capture="export",
            opset_version=options.opset_version,
            dynamic_shapes=options.dynamic_shapes,
            onnx_registry=options.onnx_registry,
            op_level_debug=bool(options.op_level_debug),
            verbose=options.diagnostic_options.verbosity_level <= logging.DEBUG,
            report=options.diagnostic_options.sarif_path,
        )
        noted = options.fake_context.state_dict_paths if options.fake_context else ()
        if noted and absent_names(program._weights.values()):
            try:
                program.apply_weights(*noted)
            except ExportError as error:
                why = f"The checkpoints in fake_context do not fit, so the program needs apply_weights. {error}"
                warnings.warn(why, ExportWarning, stacklevel=2)
    return program


@contextlib.contextmanager
def _diagnosed(options: DiagnosticOptions) -> Iterator[None]:
    if not options.warnings_as_errors and options.verbosity_level <= logging.WARNING:
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("error" if options.warnings_as_errors else "ignore", ExportWarning)
        try:
            yield
        except ExportWarning as warning:
            raise WarningAsError(*warning.args) from warning


def export_without_kwargs(
    fn: Any,
    /,
    *args: Any,
    opset_version: int | None = None,
    op_level_debug: bool = False,
    use_binary_format: bool = True,
    **kwargs: Any,
) -> onnx.ModelProto | bytes:
    """Export `fn(*args, **kwargs)`. Keyword arguments become inputs in the order of the signature."""
    opset = checked_version(opset_version)
    program = export(fn, args, kwargs=kwargs, capture="export", opset_version=opset, op_level_debug=op_level_debug)
    return _model(program, use_binary_format)


def export_without_parameters_and_buffers(
    module: torch.nn.Module,
    /,
    *args: Any,
    decomposition_table: Mapping[Any, Callable[..., Any]] | None = None,
    opset_version: int | None = None,
    op_level_debug: bool = False,
    use_binary_format: bool = True,
    **kwargs: Any,
) -> tuple[onnx.ModelProto | bytes, torch.fx.GraphModule, tuple[Any, ...], tuple[torch.Tensor, ...]]:
    """Export `module(*args, **kwargs)` as a graph that takes the inputs and then the weights, which may be absent.

    Returns the model, an FX module that takes the same, and the inputs and the weights in that order.
    """
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"module must be a torch.nn.Module, not a {type(module).__name__}.")
    options = Options(
        checked_version(opset_version),
        export_params=False,
        capture=checked_capture("export", module),
        decompositions=_checked_table(decomposition_table),
        foreign=Registered(),
    )
    example = example_arguments(Signature.of(module), args, kwargs)
    interface = Interface(example.names, example.leaves, None, None, None)
    # Not through `export`, whose program keeps nothing of the FX graph.
    conversion = run_stages(module, example, interface, options, Review(module, example, False, op_level_debug))
    program, trace = conversion.program, conversion.captured
    weights = [program._weights[value.name or ""] for value in program._model.graph.inputs[len(trace.positions) :]]
    names = [weight.state_name if isinstance(weight, ModelWeight) else "" for weight in weights]
    own = dict([*module.named_buffers(remove_duplicate=False), *module.named_parameters(remove_duplicate=False)])
    replaced = tuple(own[name] if name in own else weight.evaluate() for name, weight in zip(names, weights))
    assert trace.as_fx is not None
    bound = tuple(example.leaves[position] for position in trace.positions)
    return _model(program, use_binary_format), trace.as_fx(names), bound, replaced


def _checked_table(table: Any) -> Mapping[Any, Callable[..., Any]] | None:
    if table is not None and not (
        hasattr(table, "items") and all(hasattr(key, "overloadpacket") and callable(x) for key, x in table.items())
    ):
        raise InvalidArgumentError(
            "decomposition_table must be a dict of functions by overload, such as torch.ops.aten.gelu.default."
        )
    return table


def _model(program: ONNXProgram, as_bytes: bool) -> onnx.ModelProto | bytes:
    return program.model_proto.SerializeToString() if as_bytes else program.model_proto
