"""The result of an export."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.capture.isolation.threads import plain_torch
from torch_onnx_legacy.encoding import files, writer
from torch_onnx_legacy.errors import Guard, InvalidArgumentError
from torch_onnx_legacy.pipeline.calling import Calling
from torch_onnx_legacy.support.garbage_collection import without_full_collections
from torch_onnx_legacy.tensors.weights import Weight, absent_names, model_weights, require_values

if TYPE_CHECKING:  # It brings all of capture, which `convert` does without.
    from torch_onnx_legacy.pipeline.blueprint import Blueprint, File

if TYPE_CHECKING:
    from torch_onnx_legacy.pipeline.shrinking import Shrinking
    from torch_onnx_legacy.pipeline.weightless.checkpoints import Source
    from torch_onnx_legacy.support.precision_report import PrecisionReport
    from torch_onnx_legacy.support.verification_report import VerificationReport

Destination = str | os.PathLike[str] | IO[bytes]


class _Arrays(Mapping[str, np.ndarray]):
    def __init__(self, weights: Mapping[str, Weight], owner: "ONNXProgram") -> None:
        self._weights = weights
        self._owner = owner  # The weights hold their tensors for as long as it lives.

    def __getitem__(self, name: str) -> np.ndarray:
        self._owner._require_unchanged([self._weights[name]])
        return self._weights[name].numpy()

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return f"<{len(self)} weights>"


class ONNXProgram:
    """An exported model, which `export` returns.

    It shares the PyTorch model's weights. Once those have changed, whatever would read them raises
    `WeightsChangedError`.
    """

    _shrinking: "Shrinking | None" = None

    def __init__(self, file: "File", blueprint: "Blueprint", calling: Calling) -> None:
        self._file, self._blueprint = file, blueprint
        self._model, self._float_model, self._weights = file.model, file.model, file.weights
        self._loads: Mapping[str, Callable[[], torch.Tensor]] = {}
        self._calling = calling
        self._state: dict[str, torch.Tensor] = {}
        self.verification: VerificationReport | None = None
        """The report of `verify=True`, and None without it."""

    @functools.cached_property
    def model_proto(self) -> onnx.ModelProto:
        """The model, built on first access. After `defer_weight_export=True` its initializers hold no bytes.

        While weights are absent it is the graph alone, which takes them as inputs. Changes to it reach neither
        `save` nor a call: write it with `onnx.save`.
        """
        if self._blueprint.options.defer_weight_export:
            return writer.without_weights(self._model)
        self._require_unchanged()
        return files.as_proto(self._form(False, True) if absent_names(self._weights.values()) else self._model)

    @functools.cached_property
    def precision_report(self) -> "PrecisionReport | None":
        """After `precision=`, the size and the error against the float model. The first access runs both models."""
        if self._shrinking is None:
            return None
        self._require_unchanged()
        require_values(self._weights.values())
        with plain_torch():
            return self._shrinking.measured(self._float_model, self._model)

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Each initializer by name, as a new array that is evaluated when you ask for it.

        After `export_params=False`, the weights that the file takes as inputs.
        """
        return _Arrays(self._weights, self)

    @property
    def guards(self) -> tuple[Guard, ...]:
        """The conditions on sizes that the file checks at run time. It stops where one does not hold."""
        return tuple(self._file.guards)

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """After `state=True`, a copy of what the next call feeds to each input `state.<name>`."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in (self._state or self._calling.starts({})).items()}

    def reset_state(self) -> None:
        """Go back to the state that the model had at the export, so that the next call is a first one."""
        self._state.clear()

    def apply_weights(self, *sources: "Source") -> None:
        """Take the weights from checkpoints, which are read one tensor at a time when the file is written.

        A source is a state dict, a file from `torch.save` or safetensors, or a sharded checkpoint's index. Names match
        exactly, or after one prefix is removed. If anything does not fit, one error lists it all and nothing changes.
        """
        from torch_onnx_legacy.pipeline.weightless.applying import loads_for

        earlier = self._loads
        with plain_torch():
            self._loads = loads_for(self._blueprint, self._file, sources, earlier)
        try:
            self._supply(self._file)
            self._shrink(self._shrinking)
        except BaseException:
            self._loads = earlier
            self._supply(self._file)
            raise
        self.verification = None

    def _shrink(self, shrinking: "Shrinking | None") -> None:
        """Takes the float model to its precision, as soon as its weights have values."""
        if shrinking is not None and not absent_names(writer.initializers(self._float_model).values()):
            with plain_torch(), without_full_collections():
                self._model = shrinking.smaller(self._float_model)
            self._weights = writer.initializers(self._model)
        self._shrinking = shrinking
        for cached in ("model_proto", "_runner", "precision_report"):
            vars(self).pop(cached, None)

    def save(
        self,
        f: Destination,
        *,
        external_data: bool | None = None,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
    ) -> None:
        """Write the model to a path or a binary file.

        Args:
            f: Where to write.
            external_data: With True, and for a model over 2 GB, the weights go into `<f>.data`.
            include_initializers: With False, write the graph alone. It takes the `state_dict`'s tensors as inputs.
            keep_initializers_as_inputs: With True, the weights are also inputs, so that a caller can override them.
        """
        files.checked_destination(f, external_data)
        if self._shrinking is not None and (keep_initializers_as_inputs or not include_initializers):
            raise InvalidArgumentError("A file of a lower precision holds its weights, and cannot take them as inputs.")
        self._require_unchanged(None if include_initializers and self._blueprint.options.export_params else ())
        files.save(self._form(bool(include_initializers), bool(keep_initializers_as_inputs)), f, external_data)

    def optimize(self) -> None:
        """Does nothing, since `export` has cleaned the graph. Scripts written for PyTorch's exporter call it."""

    def _form(self, has_weights: bool, as_inputs: bool) -> ir.Model:
        own = self._blueprint.options
        if not own.export_params or (has_weights and as_inputs <= own.keep_initializers_as_inputs):
            return self._model
        options = dataclasses.replace(own, export_params=has_weights, keep_initializers_as_inputs=True)
        with without_full_collections():
            self._supply(file := self._blueprint.assemble(self._blueprint.lower(options)))
        return file.model

    def _require_unchanged(self, weights: Iterable[Weight] | None = None) -> None:
        """Checks the constants, and what `weights` are made from. None stands for all."""
        only = None if weights is None else {weight.state_name for weight in model_weights(weights)}
        self._blueprint.fingerprints.require_unchanged(self._loads, only)

    def _supply(self, file: "File") -> None:
        for weight in model_weights(file.weights.values()):
            weight.supplied = self._loads.get(weight.state_name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model in ONNX Runtime on the CPU. Arguments and results nest as the PyTorch model's do.

        `options=ONNXRuntimeOptions(...)` chooses other providers and session options.
        """
        from torch_onnx_legacy.pipeline.running import Runner, SessionSettings, naming_guards

        settings = kwargs.pop("options") if isinstance(kwargs.get("options"), SessionSettings) else None
        if (runner := vars(self).get("_runner")) is None or runner.settings is not settings:
            self._require_unchanged()
            self._runner = runner = Runner(self._model, self._weights, self._calling, settings)
        elif not self._blueprint.options.export_params:  # Each call reads the weights, and not just the first.
            self._require_unchanged()
        with naming_guards(self.guards):
            return runner.run(args, kwargs, self._state)

    def __str__(self) -> str:
        from torch_onnx_legacy.encoding import text

        return text.to_text(self._model)

    def __repr__(self) -> str:
        graph = self._model.graph
        inputs, outputs = ([value.name for value in side] for side in (graph.inputs, graph.outputs))
        return f"<ONNXProgram opset={graph.opset_imports['']} inputs={inputs} outputs={outputs} nodes={len(graph)}>"
