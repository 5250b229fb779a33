"""The model under test, a program or any exporter's file: how to feed it, and what its graph says of its outputs."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.capture.eager.replay import UNKNOWN, replay
from torch_onnx_legacy.capture.eager.running import without_effects
from torch_onnx_legacy.encoding.reading import read_model
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.ir.parsing import parse_model
from torch_onnx_legacy.options.settings import TrainingMode
from torch_onnx_legacy.pipeline.blueprint import Blueprint
from torch_onnx_legacy.pipeline.calling import Calling
from torch_onnx_legacy.pipeline.cutting import Cut
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.pipeline.running import weight_feeds
from torch_onnx_legacy.signature.arguments import Arguments, Signature
from torch_onnx_legacy.signature.images import Image, checked_images
from torch_onnx_legacy.signature.state import INPUT_PREFIX, OUTPUT_PREFIX
from torch_onnx_legacy.signature.structure import Structure
from torch_onnx_legacy.tensors.comparison import RELATIVE, Tolerance
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX
from torch_onnx_legacy.tensors.quantization import Grid

_STANDARD = ("", "ai.onnx", "ai.onnx.ml")
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_QUANTIZING = {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}
_KEEP_THE_GRID = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather", "Relu"}


@dataclasses.dataclass(frozen=True)
class Subject:
    model: ir.Model
    source: ir.Model | Path
    """What a runtime loads."""
    calling: Calling
    weights: Mapping[str, torch.Tensor]
    """Those that are inputs."""
    images: Mapping[str, Image] = dataclasses.field(default_factory=dict)
    """By the arguments' names."""
    blueprint: Blueprint | None = None

    @classmethod
    def of_program(cls, program: ONNXProgram) -> "Subject":
        program._require_unchanged()
        file, calling, interface = program._model, program._calling, program._blueprint.interface
        by_input = {interface.input_names[position]: image for position, image in interface.images.items()}
        images = {argument: by_input[name] for argument, name in calling.inputs.items() if name in by_input}
        return cls(file, file, calling, weight_feeds(file.graph, program._weights), images, program._blueprint)

    @classmethod
    def of(cls, exported: Any, model: Any, signature: Signature, example: Arguments, image_inputs: Any) -> "Subject":
        if isinstance(exported, ONNXProgram):
            return cls.of_program(exported)
        if not isinstance(exported, (str, os.PathLike)):
            raise InvalidArgumentError(f"verify takes a program or a file's path, not a {type(exported).__name__}.")
        file = parse_model(read_model(exported))
        state = model.state_dict() if isinstance(model, torch.nn.Module) else {}
        inputs = [value for value in file.graph.inputs if value.name not in file.graph.initializers]
        weights = {v.name: state[v.name] for v in inputs if v.name in state and v.name not in example.names}
        others = {*weights, *state_inputs(file.graph, example)}
        names = _pair(example, [value for value in inputs if value.name not in others])
        leaves = dict(zip(example.names, example.leaves))
        fixed = {name: leaf for name, leaf in leaves.items() if name not in names and not torch.is_tensor(leaf)}
        unused = {name for name in leaves if name not in names and name not in fixed}
        grids = {names[name]: Grid.of(leaves[name]) for name in names if getattr(leaves[name], "is_quantized", False)}
        calling = Calling(signature, names, fixed, Structure(), grids, (), TrainingMode.EVAL, unused)
        forms = checked_images(image_inputs, list(names.values()), [leaves[name] for name in names])
        return cls(file, Path(exported), calling, weights, {list(names)[i]: image for i, image in forms.items()})

    def feeds(self, arguments: Arguments, with_weights: bool = True) -> dict[str, torch.Tensor]:
        feeds = self.calling.feeds(self._with_images(arguments, Image.pixels), self.model.graph)
        return {**feeds, **self.weights} if with_weights else feeds

    def on_pixels(self, arguments: Arguments) -> Arguments:
        """The nearest arguments that the file's image inputs can give to the model."""
        return self._with_images(arguments, lambda image, x: image.normalized(image.pixels(x)))

    def _with_images(self, arguments: Arguments, change: Callable[[Image, torch.Tensor], torch.Tensor]) -> Arguments:
        leaves = dict(enumerate(arguments.leaves))
        for position, name in enumerate(arguments.names):
            if (image := self.images.get(name)) is not None:
                leaves[position] = change(image, image.checked(name, leaves[position]))
        return arguments._replace(leaves=list(leaves.values()))

    @property
    def cut(self) -> Cut | None:
        return self.blueprint.cut if self.blueprint else None

    def hidden_results(self, leaves: Sequence[Any]) -> dict[int, Any]:
        """By position, the outputs of a cut that Python does not see. PyTorch runs the captured operators for them."""
        hidden = [index for index, output in enumerate(self.cut.outputs if self.cut else ()) if not output.is_tap]
        if not hidden or self.blueprint is None:
            return {}
        captured = self.blueprint.captured
        with without_effects():
            results = replay(captured.graph, [dict(enumerate(leaves)).get(i, UNKNOWN) for i in captured.positions])
        return {index: results[index] for index in hidden}

    def dynamic_axes(self, argument: str, leaf: Any) -> dict[int, str]:
        name = self.calling.inputs.get(argument)
        shape = next((value.shape for value in self.model.graph.inputs if value.name == name), None) or ()
        sizes = zip(range(len(getattr(leaf, "shape", ()))), shape)
        order = self.images[argument].order if argument in self.images else range(len(shape))
        return {
            order[axis]: size if isinstance(size, str) else f"{name}_dim_{axis}"
            for axis, size in sizes
            if (not isinstance(size, int) or size < 0)
        }

    def vendor_operators(self) -> list[str]:
        defined = {(function.domain, function.name) for function in self.model.functions}
        nodes = (node for node in ir.walk(self.model.graph) if (node.domain, node.op_type) not in defined)
        return sorted({f"{node.domain}::{node.op_type}" for node in nodes if node.domain not in _STANDARD})

    def random_outputs(self) -> list[bool]:
        return self._computed_through(_RANDOM)

    def tolerances(self, given: Tolerance) -> list[Tolerance]:
        graph = self.model.graph
        codes = {value.dtype or 0 for value in graph.inputs}
        codes.update(value.const_value.dtype for value in graph.initializers.values() if value.const_value)
        codes.update(node.attributes["to"].value for node in graph if node.op_type == "Cast" and not node.domain)
        dtypes = [dtype for code in codes if (dtype := FROM_ONNX.get(code)) in RELATIVE]
        precision = max(dtypes, key=lambda dtype: RELATIVE[dtype], default=torch.float64)
        return [
            given._replace(precision=precision, is_quantized=rounded, step=_step(output) if rounded else None)
            for output, rounded in zip(graph.outputs, self._computed_through(_QUANTIZING))
        ]

    def _computed_through(self, op_types: Collection[str]) -> list[bool]:
        """For each output, whether one of these operators lies before it."""
        reached: set[ir.Value | None] = set()
        for node in self.model.graph:
            if node.op_type not in ("Shape", "Size") and any(
                _kind(inner) in op_types or not reached.isdisjoint(inner.inputs) for inner in ir.walk([node])
            ):
                reached.update(node.outputs)
        return [output in reached for output in self.model.graph.outputs]


def state_inputs(graph: ir.Graph, example: Arguments) -> list[str]:
    """The inputs `state.<name>` that have an output `next_state.<name>`, and are no argument."""
    outputs = {value.name for value in graph.outputs}
    names = (name for value in graph.inputs if (name := value.name or "") not in example.names)
    return [
        name
        for name in names
        if name.startswith(INPUT_PREFIX) and name.replace(INPUT_PREFIX, OUTPUT_PREFIX, 1) in outputs
    ]


def _kind(node: ir.Node) -> str:
    if node.op_type == "Dropout" and len(node.inputs) == 3 and _greatest(node.inputs[2]) != 0:
        return "Bernoulli"  # Its third input is the training mode.
    return node.op_type


def _greatest(value: ir.Value | None) -> float | None:
    """The greatest element, if the model itself holds the value."""
    node, held = (value.producer, value.const_value) if value else (None, None)
    if node is not None and (node.domain, node.op_type) == ("", "Constant"):
        held = next((attribute.value for attribute in node.attributes.values()), None)
    if isinstance(held, (int, float, list)):
        return float(np.max(held))
    return None if held is None or getattr(held, "is_external", False) else float(held.numpy().max())


def _step(value: ir.Value | None) -> float | None:
    while value is not None and (node := value.producer) is not None:
        if node.op_type == "DequantizeLinear":
            return _greatest(node.inputs[1])
        value = node.inputs[0] if node.op_type in _KEEP_THE_GRID else None
    return None


def _pair(example: Arguments, inputs: list[ir.Value]) -> dict[str, str]:
    """The file's input for each argument that has one: by name, and the rest in order."""
    pairs = {name: name for name in example.names if any(value.name == name for value in inputs)}
    rest = [value.name or "" for value in inputs if value.name not in pairs]
    free = {name: leaf for name, leaf in zip(example.names, example.leaves) if name not in pairs}
    tensors = [name for name, leaf in free.items() if isinstance(leaf, torch.Tensor)]
    for candidates in (list(free), tensors):
        if len(candidates) == len(rest) or not rest:
            return {**pairs, **dict(zip(candidates, rest))}
    raise InvalidArgumentError(
        f"The file's inputs are {[value.name for value in inputs]}, which the arguments {example.names} match "
        "neither by name nor in number."
    )
