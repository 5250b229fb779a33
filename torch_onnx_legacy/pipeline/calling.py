"""How a model's arguments become a file's inputs, and the file's outputs its results."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.options.settings import TrainingMode
from torch_onnx_legacy.signature.arguments import Arguments, Signature
from torch_onnx_legacy.signature.state import StateInput
from torch_onnx_legacy.signature.structure import Structure
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, NUMBER_DTYPES
from torch_onnx_legacy.tensors.edges import to_edge
from torch_onnx_legacy.tensors.quantization import Grid


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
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
    training: TrainingMode
    unused: Collection[str] = ()
    """The tensor arguments for which another exporter's file has no input."""
    state: Mapping[str, StateInput] = dataclasses.field(default_factory=dict)
    """By their names in the file. The last outputs are their next values."""

    def feeds(self, arguments: Arguments, graph: ir.Graph) -> dict[str, torch.Tensor]:
        """The file's inputs for a first call."""
        given = dict(zip(arguments.names, arguments.leaves))
        for name, value in {**arguments.constants, **given}.items():
            if name in self.fixed and not _same(value, self.fixed[name]):
                raise InvalidArgumentError(f"The export has fixed the argument {name!r} at {self.fixed[name]!r}.")
        expected = [name for name in self.inputs if name not in given]
        surplus = [name for name in given if not (name in self.inputs or name in self.fixed or name in self.unused)]
        if expected or surplus:
            raise InvalidArgumentError(
                f"The program takes the example's arguments, {list(self.inputs)}, but was given {list(given)}."
            )
        dtypes = {value.name: FROM_ONNX.get(value.dtype or 0) for value in graph.inputs}
        feeds = {input: self._feed(name, given[name], input, dtypes[input]) for name, input in self.inputs.items()}
        return feeds | {name: start for name, start in self.starts(given).items() if name in dtypes}

    def starts(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The state before a first call, whose leaves `arguments` has by name."""
        found = {name: item.start_for(arguments) for name, item in self.state.items()}
        return {name: self._feed(name, x, name, NUMBER_DTYPES.get(type(x))) for name, x in found.items()}

    def run(self, session: Any, feeds: Mapping[str, torch.Tensor], state: dict[str, torch.Tensor]) -> list[Any]:
        """The results of one call in a row. `state` is empty before the first, and moves on."""
        results = session.run({name: state.get(name, first) for name, first in feeds.items()})
        cut = len(results) - len(self.state)
        state.update(zip(self.state, results[cut:]))
        return results[:cut]

    def _feed(self, name: str, leaf: Any, input_name: str, dtype: torch.dtype | None) -> torch.Tensor:
        if not isinstance(leaf, torch.Tensor):
            tensor = torch.tensor(leaf, dtype=dtype, device="cpu")
            if not tensor.is_floating_point() and tensor.item() != leaf:
                raise InvalidArgumentError(f"The argument {name!r} was exported as {tensor.dtype}, unlike {leaf!r}.")
            return tensor
        if leaf.is_quantized and not (input_name in self.grids and self.grids[input_name].is_same(Grid.of(leaf))):
            raise InvalidArgumentError(f"The argument {name!r} needs the example's scale and zero point.")
        return to_edge(leaf)


def _same(value: Any, fixed: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return False
    return value == fixed if isinstance(fixed, (bool, int, float, str, type(None))) else type(value) is type(fixed)
