"""The option objects of `dynamo_export`."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch_onnx_legacy.errors import InvalidExportOptionsError
from torch_onnx_legacy.foreign.onnx_registry import OnnxRegistry, checked_version
from torch_onnx_legacy.pipeline.running import SessionSettings
from torch_onnx_legacy.pipeline.weightless.fake_mode import ONNXFakeContext


def _require(owner: Any, name: str, kinds: Any, in_words: str) -> None:
    if not isinstance(value := getattr(owner, name), kinds):
        raise InvalidExportOptionsError(f"{name} must be {in_words}, not {value!r}.")


@dataclasses.dataclass
class DiagnosticOptions:
    verbosity_level: int = logging.INFO
    """A level of `logging`. At DEBUG the graph is printed, and above WARNING the export gives no warnings."""
    warnings_as_errors: bool = False
    sarif_path: str | os.PathLike[str] | None = None
    """Where to write the findings as SARIF, even on failure."""

    def __post_init__(self) -> None:
        _require(self, "verbosity_level", int, "a level such as logging.INFO")
        _require(self, "warnings_as_errors", bool, "True or False")
        _require(self, "sarif_path", str | os.PathLike | None, "a path")


@dataclasses.dataclass
class ExportOptions:
    opset_version: int | None = None
    """The default is the registry's, and 11 without one."""
    dynamic_shapes: Any = None
    """With True, every axis that the model allows is dynamic. A dict or a tuple is as for `export`."""
    fake_context: ONNXFakeContext | None = None
    """From `enable_fake_mode`. The checkpoints that it has noted give the program its weights."""
    onnx_registry: OnnxRegistry | None = None
    diagnostic_options: DiagnosticOptions = dataclasses.field(default_factory=DiagnosticOptions)
    op_level_debug: bool | None = None

    def __post_init__(self) -> None:
        self.diagnostic_options = DiagnosticOptions() if self.diagnostic_options is None else self.diagnostic_options
        _require(self, "dynamic_shapes", bool | Mapping | tuple | list | None, "True, False, a dict or a tuple")
        _require(self, "fake_context", ONNXFakeContext | None, "what enable_fake_mode() yields")
        _require(self, "onnx_registry", OnnxRegistry | None, "an OnnxRegistry")
        _require(self, "diagnostic_options", DiagnosticOptions, "a DiagnosticOptions")
        _require(self, "op_level_debug", bool | None, "True or False")
        self.diagnostic_options = dataclasses.replace(self.diagnostic_options)  # It may have changed since its checks.
        if self.onnx_registry is not None:
            self.onnx_registry.opset_for(self.opset_version)
        elif self.opset_version is not None:
            checked_version(self.opset_version)


@dataclasses.dataclass(frozen=True, eq=False)
class ONNXRuntimeOptions(SessionSettings):
    """How ONNX Runtime runs a program: `program(*args, options=ONNXRuntimeOptions(...))`."""

    def __post_init__(self) -> None:
        if isinstance(options := self.session_options, Sequence) and len(options) <= 1:  # As PyTorch's had it.
            object.__setattr__(self, "session_options", options[0] if options else None)
        if self.session_options is not None and not hasattr(self.session_options, "graph_optimization_level"):
            raise InvalidExportOptionsError(f"session_options must be an onnxruntime.SessionOptions, not {options!r}.")
        _require(self, "execution_providers", list | tuple | None, "a list of providers' names")
        _require(self, "execution_provider_options", list | tuple | None, "a list with a dict for each provider")
        providers, settings = self.execution_providers or ["CPUExecutionProvider"], self.execution_provider_options
        if not all(isinstance(provider, (str, tuple)) and provider for provider in providers):
            raise InvalidExportOptionsError(f"execution_providers holds names or (name, options), not {providers!r}.")
        if settings and (len(settings) != len(providers) or not all(isinstance(x, dict) for x in settings)):
            raise InvalidExportOptionsError(f"execution_provider_options needs one dict for each of {providers}.")
