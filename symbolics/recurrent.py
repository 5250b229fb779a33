"""LSTM, GRU and RNN layers."""

import dataclasses
import functools
from typing import Any

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic


@dataclasses.dataclass(frozen=True)
class _Cell:
    op_type: str
    gate_order: tuple[int, ...]
    """Where PyTorch keeps each of ONNX's gates."""
    activation: str | None = None


_CELLS = {
    "aten::lstm": _Cell("LSTM", (0, 3, 1, 2)),
    "aten::gru": _Cell("GRU", (1, 0, 2)),
    "aten::rnn_tanh": _Cell("RNN", (0,), "Tanh"),
    "aten::rnn_relu": _Cell("RNN", (0,), "Relu"),
}


def _layers(
    cell: _Cell,
    g: GraphContext,
    x: Value,
    initial: Any,
    parameters: list[Value],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    states = initial if isinstance(initial, list) else [initial]
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    if len(parameters) != layer_count * directions * each:
        refuse("ONNX's LSTM has no projection.")
    x = g.swap_axes(x, 0, 1) if batch_first else x
    finals = []
    for layer in range(layer_count):
        first = layer * directions
        weights = [parameters[index * each : (index + 1) * each] for index in range(first, first + directions)]
        x = g.call("aten::dropout", x, dropout, train) if layer else x
        x, *final = _layer(g, cell, x, weights, [g.narrow(state, 0, first, directions) for state in states])
        finals.append(final)
    return [g.swap_axes(x, 0, 1) if batch_first else x, *(g.concat(parts, 0) for parts in zip(*finals))]


def _layer(g: GraphContext, cell: _Cell, x: Value, weights: list[list[Value]], states: list[Value]) -> list[Value]:
    """`weights` has, for each direction, the input's and the state's weights and then their biases."""
    hidden, directions = int(weights[0][1].shape[1]), len(weights)

    def reordered(tensor: Value) -> Value:
        gates = g.split(tensor, [hidden] * len(cell.gate_order), 0)
        return g.concat([gates[index] for index in cell.gate_order], 0)

    def packed(*indices: int) -> Value:
        return g.stack([g.concat([reordered(own[index]) for index in indices], 0) for own in weights], 0)

    steps, *final = g.op(
        cell.op_type,
        *(x, packed(0), packed(1), packed(2, 3) if len(weights[0]) > 2 else None, None, *states),
        outputs=1 + len(states),
        hidden_size_i=hidden,
        direction_s="bidirectional" if directions == 2 else None,
        activations_s=[cell.activation] * directions if cell.activation else None,
        linear_before_reset_i=1 if cell.op_type == "GRU" else None,
    )
    if directions == 1:
        return [g.squeeze(steps, [1]), *final]
    return [g.reshape(g.swap_axes(steps, 1, 2), [*x.shape[:2], 2 * hidden]), *final]


for _name, _cell in _CELLS.items():
    symbolic(f"{_name}.input")(functools.partial(_layers, _cell))
