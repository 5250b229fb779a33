"""The result of an export."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir

from torch_onnx_legacy.encoding import files, text, writer
from torch_onnx_legacy.runtime import Calling, Runner
from torch_onnx_legacy.tensors.weights import Weight
from torch_onnx_legacy.verification.report import VerificationReport

Destination = str | os.PathLike[str] | IO[bytes]


class _Arrays(Mapping[str, np.ndarray]):
    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> np.ndarray:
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

    It refers to the PyTorch model's weights and does not copy them, so save it before you change those in place.
    """

    def __init__(self, model: ir.Model, weights: Mapping[str, Weight], calling: Calling, defers_weights: bool) -> None:
        self._model = model
        self._weights = weights
        self._calling = calling
        self._defers_weights = defers_weights
        self.verification: VerificationReport | None = None
        """The report of `verify=True`, and None without it."""

    @functools.cached_property
    def model_proto(self) -> onnx.ModelProto:
        """The model, built on first access. After `defer_weight_export=True` its initializers hold no bytes.

        Changes to it reach neither `save` nor a call: write it with `onnx.save`.
        """
        if self._defers_weights:
            return writer.without_weights(self._model)
        parts = writer.Encoding(self._model).parts
        if (size := writer.byte_count(parts)) > writer.LARGEST_MESSAGE:
            raise files.too_large_for_a_buffer(size)
        return onnx.ModelProto.FromString(b"".join(writer.blocks(parts)))

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Each initializer by name, as a new array that is evaluated when you ask for it.

        After `export_params=False`, the weights that the file takes as inputs.
        """
        return _Arrays(self._weights)

    def save(self, f: Destination, *, external_data: bool | None = None) -> None:
        """Write the model, weights included, to a path or a binary file.

        With `external_data=True`, and for a model over 2 GB, the weights go into `<f>.data`.
        """
        files.save(self._model, f, external_data)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model in ONNX Runtime on the CPU. Arguments and results nest as the PyTorch model's do."""
        return self._runner.run(args, kwargs)

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._model, self._weights, self._calling)

    def __str__(self) -> str:
        return text.to_text(self._model)

    def __repr__(self) -> str:
        graph = self._model.graph
        inputs, outputs = ([value.name for value in side] for side in (graph.inputs, graph.outputs))
        return f"<ONNXProgram opset={graph.opset_imports['']} inputs={inputs} outputs={outputs} nodes={len(graph)}>"
