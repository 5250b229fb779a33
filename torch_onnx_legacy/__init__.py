"""Export PyTorch models to ONNX at the opset you ask for.

The public interface is `__all__` here, in `symbolic_helper` and in `expressions`; every other name is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torch_onnx_legacy.errors import (
    CaptureError,
    ExportError,
    ExportWarning,
    FrozenValueError,
    FrozenValueWarning,
    InvalidArgumentError,
    InvalidExportOptionsError,
    RunError,
    StateError,
    UnsatisfiedDependencyError,
    UnsupportedOperatorError,
    VerificationError,
    WeightsChangedError,
    WriteError,
)
from torch_onnx_legacy.support.garbage_collection import without_full_collections
from torch_onnx_legacy.version import __version__

if TYPE_CHECKING:
    from torch_onnx_legacy import expressions, symbolic_helper
    from torch_onnx_legacy.api.converting import convert
    from torch_onnx_legacy.api.exporting import export
    from torch_onnx_legacy.capture.script.archives import save_archive
    from torch_onnx_legacy.compat.dynamo_export import (
        dynamo_export,
        export_without_kwargs,
        export_without_parameters_and_buffers,
    )
    from torch_onnx_legacy.compat.dynamo_options import DiagnosticOptions, ExportOptions, ONNXRuntimeOptions
    from torch_onnx_legacy.compat.patch import patch_torch
    from torch_onnx_legacy.compat.pretty_string import export_to_pretty_string
    from torch_onnx_legacy.foreign.onnx_registry import OnnxRegistry
    from torch_onnx_legacy.foreign.registrations import (
        is_in_onnx_export,
        register_custom_op_symbolic,
        unregister_custom_op_symbolic,
    )
    from torch_onnx_legacy.lowering.registry import symbolic
    from torch_onnx_legacy.options.settings import OperatorExportTypes, TrainingMode
    from torch_onnx_legacy.pipeline.program import ONNXProgram
    from torch_onnx_legacy.pipeline.weightless.attaching import save_model_with_external_data
    from torch_onnx_legacy.pipeline.weightless.fake_mode import ONNXFakeContext, enable_fake_mode
    from torch_onnx_legacy.pretrained.exporting import PretrainedExport, export_pretrained
    from torch_onnx_legacy.support.verification_report import VerificationReport
    from torch_onnx_legacy.verification.verifying import verify

__all__ = [
    "CaptureError",
    "DiagnosticOptions",
    "ExportError",
    "ExportOptions",
    "ExportWarning",
    "FrozenValueError",
    "FrozenValueWarning",
    "InvalidArgumentError",
    "InvalidExportOptionsError",
    "ONNXFakeContext",
    "ONNXProgram",
    "ONNXRuntimeOptions",
    "OnnxRegistry",
    "OperatorExportTypes",
    "PretrainedExport",
    "RunError",
    "StateError",
    "TrainingMode",
    "UnsatisfiedDependencyError",
    "UnsupportedOperatorError",
    "VerificationError",
    "VerificationReport",
    "WeightsChangedError",
    "WriteError",
    "__version__",
    "convert",
    "dynamo_export",
    "enable_fake_mode",
    "export",
    "export_pretrained",
    "export_to_pretty_string",
    "export_without_kwargs",
    "export_without_parameters_and_buffers",
    "expressions",
    "is_in_onnx_export",
    "patch_torch",
    "register_custom_op_symbolic",
    "save_archive",
    "save_model_with_external_data",
    "symbolic",
    "symbolic_helper",
    "unregister_custom_op_symbolic",
    "verify",
]

# These need torch, which takes seconds to import, so they load on first use.
_BY_MODULE = {
    "api.converting": "convert",
    "api.exporting": "export",
    "capture.script.archives": "save_archive",
    "compat.dynamo_export": "dynamo_export export_without_kwargs export_without_parameters_and_buffers",
    "compat.dynamo_options": "DiagnosticOptions ExportOptions ONNXRuntimeOptions",
    "compat.patch": "patch_torch",
    "compat.pretty_string": "export_to_pretty_string",
    "foreign.onnx_registry": "OnnxRegistry",
    "foreign.registrations": "is_in_onnx_export register_custom_op_symbolic unregister_custom_op_symbolic",
    "lowering.registry": "symbolic",
    "options.settings": "TrainingMode OperatorExportTypes",
    "pipeline.program": "ONNXProgram",
    "pipeline.weightless.attaching": "save_model_with_external_data",
    "pipeline.weightless.fake_mode": "ONNXFakeContext enable_fake_mode",
    "pretrained.exporting": "export_pretrained PretrainedExport",
    "support.verification_report": "VerificationReport",
    "verification.verifying": "verify",
}
_HOMES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name in ("expressions", "symbolic_helper"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with without_full_collections():
        from torch_onnx_legacy import releases

        with releases.naming_what_is_gone():
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
