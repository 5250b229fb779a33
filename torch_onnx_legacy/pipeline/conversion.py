"""What the stages have made of a model: the program for the user, and the rest for warnings and verification."""

from collections.abc import Iterator

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.errors import ExportWarning, FrozenValueWarning
from torch_onnx_legacy.lowering.walk import Lowered
from torch_onnx_legacy.pipeline.blueprint import Blueprint, File
from torch_onnx_legacy.pipeline.calling import Calling
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.signature.arguments import Arguments


class Conversion:
    def __init__(
        self, example: Arguments, captured: Captured, blueprint: Blueprint, lowered: Lowered, file: File
    ) -> None:
        self.example, self.captured, self.blueprint, self.lowered = example, captured, blueprint, lowered
        self.program = ONNXProgram(file, blueprint, self._calling(file))

    def warnings(self) -> Iterator[ExportWarning]:
        interface = self.blueprint.interface
        yield from map(ExportWarning, interface.complaints)
        for position, error in self.captured.fixed_numbers.items():
            name = interface.input_names[position]
            yield FrozenValueWarning(f"The argument {name!r} is fixed at the example's value. As an input: {error}")
        yield from self.lowered.findings.warnings()

    def _calling(self, file: File) -> Calling:
        example, lowered, captured, interface = self.example, self.lowered, self.captured, self.blueprint.interface
        positions = [position for position in captured.positions if position < len(example.names)]
        input_of = {example.names[position]: interface.input_names[position] for position in positions}
        steering = {name: leaf for name, leaf in zip(example.names, example.leaves) if name not in input_of}
        edges = dict([*zip(input_of.values(), lowered.inputs), *zip(interface.output_names, lowered.outputs)])
        kept = {value.name for value in file.model.graph.inputs}
        return Calling(
            example.signature,
            {argument: name for argument, name in input_of.items() if name in kept},
            {**example.constants, **steering},
            captured.result_structure,
            {name: edge.grid for name, edge in edges.items() if edge.grid is not None},
            {name for name, edge in edges.items() if edge.is_complex},
            self.blueprint.options.training,
            [argument for argument, name in input_of.items() if name not in kept],
            interface.state,
        )
