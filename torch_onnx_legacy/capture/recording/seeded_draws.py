"""Makes constants of random numbers that are the same in every call, as after `torch.manual_seed` in forward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.recording.jit_reader import JitReader
from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import Frozen, Node, Stored, Var, hint_of, variables

_UNLIKELY_SEED = 0x5EED_0000
_DROPOUTS = ("aten::dropout", "aten::dropout_", "aten::feature_dropout", "aten::feature_dropout_")
_WHY = "draws seeded random numbers, which a file can only hold as a constant."


class SeededDraw(NamedTuple):
    generator: torch.Generator | None
    """None for the default one."""
    state: bytes
    node: Node


def state_of(generator: torch.Generator) -> bytes:
    return bytes(releases.TensorBase.numpy(generator.get_state()))


class SeededDraws:
    """A draw is seeded unless the default generator's state has come, draw by draw, from the one before the call."""

    def __init__(self, reader: JitReader) -> None:
        self.found: list[SeededDraw] = []
        self._reader = reader
        self._unseeded = {state_of(torch.default_generator.manual_seed(_UNLIKELY_SEED))}

    def run(self, func: Any, generator: torch.Generator | None, compute: Callable[[], Any]) -> Any:
        is_own = generator is not None and generator._cdata != torch.default_generator._cdata  # type: ignore[attr-defined]
        before, result = state_of(source := generator or torch.default_generator), compute()
        if not is_own and before in self._unseeded:
            self._unseeded.add(state_of(source))
        elif state_of(source) != before and isinstance(result, torch.Tensor):
            node, drawn = self._reader.last_node(), result.clone()
            if node.kind() in (func._schema.name, *_DROPOUTS):  # Not a step within any other operator.
                own = generator if is_own else None
                self._reader.on_reading[node] = lambda read: self._fix(read, drawn, own, before)
        return result

    def _fix(self, node: Node, drawn: torch.Tensor, generator: torch.Generator | None, state: bytes) -> None:
        reader, origin = self._reader, (node.scope, node.stack)
        reader.graph.nodes.pop()
        self.found.append(SeededDraw(generator, state, node))
        name, read, constant = node.operator.name, list(variables(node.args)), Var(hint_of(drawn))
        if name.endswith(("_", "_like")) or name in _DROPOUTS:
            x = read.pop(0)
            for axis, size in enumerate(x.hint.sizes if x.hint else ()):
                read += reader.append(numbers.SIZE, [x, axis], [Var(number=size)], *origin).outputs
        reader.append(Frozen.BRANCH.operator, [read, True, _WHY], [], *origin)
        aten = torch.ops.aten
        if name in _DROPOUTS:
            drawn = drawn / (1 - node.args[1])
            operator, args = aten.mul_.Tensor if name.endswith("_") else aten.mul.Tensor, [node.args[0], constant]
        else:
            reader.from_inputs.difference_update(node.outputs)
            in_place = aten.copy_.default, [node.args[0], constant, False]
            operator, args = in_place if name.endswith("_") else (aten.clone.default, [constant, None])
        reader.graph.stored[constant] = Stored(drawn)
        reader.append(operator_of(operator), args, node.outputs, *origin)
