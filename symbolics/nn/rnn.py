"""LSTM, GRU and RNN layers."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.rewrites.algorithms.sliding_windows import has_native_layers
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic

from .packed_sequences import lengths_of, pack, step_mask, unpack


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


class _Weights(NamedTuple):
    """Those of one layer in one direction."""

    input: Value
    state: Value
    biases: list[Value]
    projection: Value | None


def _layers(
    cell: _Cell,
    g: GraphContext,
    x: Value,
    lengths: Value | None,
    initial: Any,
    parameters: list[Value],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Value]:
    if not has_native_layers(x):
        refuse(f"ONNX Runtime has no float64 kernel for {cell.op_type}. Export model.float() with float32 inputs.")
    states = initial if isinstance(initial, list) else [initial]
    directions = 1 + bidirectional
    each = len(parameters) // (layer_count * directions)
    groups = [parameters[start : start + each] for start in range(0, len(parameters), each)]
    weights = [_Weights(own[0], own[1], own[2:4] * has_biases, own[-1] if each % 2 else None) for own in groups]
    finals = []
    for first in range(0, len(weights), directions):
        x = g.call("aten::dropout", x, dropout, train) if first else x
        own = [None if _is_zero(state) else g.narrow(state, 0, first, directions) for state in states]
        if cell.op_type == "GRU" and states[0].const is not None:  # OpenCV needs the state, which here costs no node.
            own = [g.narrow(states[0], 0, first, directions)]
        layer = _projected_layer if each % 2 else _layer
        steps, *final = layer(g, cell, x, lengths, weights[first : first + directions], own)
        width = directions * steps.shape[3]
        x = g.reshape(g.swap_axes(steps, 1, 2), [*x.shape[:2], width]) if bidirectional else g.squeeze(steps, [1])
        finals.append(final)
    return [x, *(g.concat(parts, 0) for parts in zip(*finals))]


def _is_zero(state: Value) -> bool:
    """True for the state that PyTorch makes when it is given none, which is ONNX's default too."""
    is_filled = state.producer is not None and state.producer.op_type == "ConstantOfShape"
    elements = state.producer.attributes.get("value") if state.producer and is_filled else state.const
    return elements is not None and not bool(elements.any())


def _layer(
    g: GraphContext, cell: _Cell, x: Value, lengths: Value | None, weights: list[_Weights], states: list[Value | None]
) -> list[Value]:
    """The steps as [time, directions, batch, hidden], and the final states."""
    hidden, directions = int(weights[0].state.shape[1]), len(weights)

    def reordered(tensor: Value) -> Value:
        gates = g.split(tensor, [hidden] * len(cell.gate_order), 0)
        return g.concat([gates[index] for index in cell.gate_order], 0)

    return g.op(
        cell.op_type,
        x,
        g.stack([reordered(own.input) for own in weights], 0),
        g.stack([reordered(own.state) for own in weights], 0),
        g.stack([g.concat([*map(reordered, own.biases)], 0) for own in weights], 0) if weights[0].biases else None,
        None if lengths is None else g.cast(lengths, torch.int32),
        *states,
        outputs=1 + len(states),
        hidden_size_i=hidden,
        direction_s="bidirectional" if directions == 2 else None,
        activations_s=[cell.activation] * directions if cell.activation else None,
        linear_before_reset_i=1 if cell.op_type == "GRU" else None,
    )


def _projected_layer(
    g: GraphContext, cell: _Cell, x: Value, lengths: Value | None, weights: list[Any], states: list[Value | None]
) -> list[Value]:
    """A projection is linear, so it moves into the recurrent weights, and is applied to all steps afterwards."""
    if states[0] is not None:
        x, weights = _state_as_input(g, x, lengths, weights, states[0])
    merged = [own._replace(state=g.op("MatMul", own.state, own.projection)) for own in weights]
    steps, hidden, memory = _layer(g, cell, x, lengths, merged, [None, states[1]])
    projections = g.swap_axes(g.stack([own.projection for own in weights], 0), 1, 2)
    return [g.op("MatMul", steps, projections), g.op("MatMul", hidden, projections), memory]


def _state_as_input(
    g: GraphContext, x: Value, lengths: Value | None, weights: list[_Weights], state: Value
) -> tuple[Value, list[_Weights]]:
    """An initial state need not be any vector's projection. So it enters as more features of the first step."""
    times = g.unsqueeze(g.arange(x.shape[0]), [1, 2])
    firsts = 0, x.shape[0] - 1 if lengths is None else g.unsqueeze(lengths - 1, [1])
    features, widened = [x], []
    for direction, own in enumerate(weights):
        features.append(g.op("Where", g.op("Equal", times, firsts[direction]), g.gather(state, 0, direction), 0))
        blocks = [g.full(own.state.shape, 0, x.dtype)] * len(weights)
        blocks[direction] = own.state
        widened.append(own._replace(input=g.concat([own.input, *blocks], 1)))
    return g.concat(features, 2), widened


def _padded(cell: _Cell, g: GraphContext, x: Value, *args: Any) -> list[Value]:
    """Not for float64. An LSTM with `proj_size` stores recurrent weights as large as those of one without."""
    *settings, batch_first = args
    steps, *final = _layers(cell, g, g.swap_axes(x, 0, int(batch_first)), None, *settings)
    return [g.swap_axes(steps, 0, int(batch_first)), *final]


def _packed(cell: _Cell, g: GraphContext, data: Value, batch_sizes: Value, *settings: Any) -> list[Value]:
    mask = step_mask(g, batch_sizes)
    steps, *final = _layers(cell, g, unpack(g, data, mask, 0), lengths_of(g, mask), *settings)
    return [pack(g, steps, mask), *final]


for _name, _cell in _CELLS.items():
    symbolic(f"{_name}.input")(functools.partial(_padded, _cell))
    symbolic(f"{_name}.data")(functools.partial(_packed, _cell))
