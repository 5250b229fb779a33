"""Runs an exported model in ONNX Runtime on the original model's arguments."""

import dataclasses
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from torch_onnx_legacy.arguments import Arguments, Signature
from torch_onnx_legacy.encoding import files, writer
from torch_onnx_legacy.errors import InvalidArgumentError, RunError
from torch_onnx_legacy.structure import Structure
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, TO_ONNX
from torch_onnx_legacy.tensors.quantization import Grid
from torch_onnx_legacy.tensors.weights import Weight


@dataclasses.dataclass(frozen=True)
class Calling:
    """How the original model's arguments and results correspond to the file's inputs and outputs."""

    signature: Signature
    inputs: Mapping[str, str]
    """Each input's name in the file, by its argument's own name."""
    fixed: Mapping[str, Any]
    """The arguments that the export has built in."""
    results: Structure
    grids: Mapping[str, Grid]
    """By name, the quantized inputs' and outputs'."""
    complex_outputs: Collection[str]


class Runner:
    def __init__(self, model: ir.Model, weights: Mapping[str, Weight], calling: Calling) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise RunError("Running a program needs ONNX Runtime: pip install onnxruntime.") from error
        self._runtime, self._calling = onnxruntime, calling
        self._dtypes = {value.name: FROM_ONNX[value.dtype or 0] for value in model.graph.inputs}
        self._weight_inputs = {name: weight for name, weight in weights.items() if name not in model.graph.initializers}
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised.
        parts = writer.Encoding(model).parts
        try:
            if writer.byte_count(parts) <= writer.LARGEST_MESSAGE:
                self._session = self._load(b"".join(writer.blocks(parts)), options)
            else:
                self._folder = tempfile.TemporaryDirectory()  # The session may map the data file, so it stays.
                files.save(model, path := Path(self._folder.name, "model.onnx"), external_data=True)
                self._session = self._load(str(path), options)
        except Exception as error:
            raise RunError(f"ONNX Runtime could not load the model: {error}") from error

    def _load(self, model: bytes | str, options: Any) -> Any:
        return self._runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensors = self._inputs(Arguments.of(self._calling.signature, args, kwargs))
        tensors.update({name: weight.evaluate() for name, weight in self._weight_inputs.items()})
        try:
            feeds = {name: self._to_runtime(tensor) for name, tensor in tensors.items()}
            results = self._session.run_with_ort_values(None, feeds)
        except Exception as error:
            raise RunError(f"ONNX Runtime could not run the model: {error}") from error
        names = (output.name for output in self._session.get_outputs())
        return self._calling.results.fill(map(self._result, names, map(_to_torch, results)))

    def _result(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name in self._calling.complex_outputs:
            return torch.view_as_complex(tensor)
        return self._calling.grids[name].apply(tensor) if name in self._calling.grids else tensor

    def _inputs(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        calling = self._calling
        given = dict(zip(arguments.names, arguments.leaves))
        for name, value in {**arguments.constants, **given}.items():
            if name in calling.fixed and not _same(value, calling.fixed[name]):
                raise InvalidArgumentError(f"The export has fixed the argument {name!r} at {calling.fixed[name]!r}.")
        expected = [name for name in calling.inputs if name not in given]
        surplus = [name for name in given if name not in calling.inputs and name not in calling.fixed]
        if expected or surplus:
            raise InvalidArgumentError(
                f"The program takes the example's arguments, {list(calling.inputs)}, but was given {list(given)}."
            )
        return {input_name: self._input(name, given[name], input_name) for name, input_name in calling.inputs.items()}

    def _input(self, name: str, leaf: Any, input_name: str) -> torch.Tensor:
        if not isinstance(leaf, torch.Tensor):
            tensor = torch.tensor(leaf, dtype=self._dtypes[input_name], device="cpu")
            if not tensor.is_floating_point() and tensor.item() != leaf:
                raise InvalidArgumentError(f"The argument {name!r} was exported as {tensor.dtype}, unlike {leaf!r}.")
            return tensor
        if leaf.is_quantized:
            if (grid := self._calling.grids.get(input_name)) is None or not grid.is_same(Grid.of(leaf)):
                raise InvalidArgumentError(f"The argument {name!r} needs the example's scale and zero point.")
            return leaf.int_repr()
        return torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf

    def _to_runtime(self, tensor: torch.Tensor) -> Any:
        array = Weight.of(tensor).numpy()
        if tensor.dtype == torch.bfloat16:
            return self._runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(
                array.view(np.uint16), TO_ONNX[tensor.dtype]
            )
        return self._runtime.OrtValue.ortvalue_from_numpy(array)


def _same(value: Any, fixed: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return False
    return value == fixed if isinstance(fixed, (bool, int, float, str, type(None))) else type(value) is type(fixed)


def _to_torch(value: Any) -> torch.Tensor:
    if value.element_type() == ir.DataType.BFLOAT16:
        return torch.from_dlpack(value).clone()  # NumPy has no such type.
    return torch.from_numpy(value.numpy().copy())
