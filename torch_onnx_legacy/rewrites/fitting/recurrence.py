"""Unrolls `LSTM`, `GRU` and `RNN` over their steps. The inputs of all steps are multiplied at once."""

from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.fitting.views import fitting, sizes, view

_MOST_STEPS = 512


@fitting("LSTM GRU RNN")
def _unrolled(
    g: Builder,
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    *initial: Value | None,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    node: NodeSpec,
    **others: Any,
) -> list[Value] | None:
    """Within it every tensor is [1, 1, rows, features]."""
    (steps, batch, features), op_type = sizes(x), node.op_type
    is_usual = set(activations) <= {"Tanh", "Relu"} if op_type == "RNN" else not activations
    if lengths is not None or len(initial) > 2 or others or not is_usual or not 0 < steps <= _MOST_STEPS:
        return None
    if op_type == "GRU" and not linear_before_reset:
        return None
    rows, shape, runs = view(g, x, (1, 1, steps * batch, features)), (1, 1, batch, hidden_size), []
    for index in range(sizes(weight)[0]):
        biases = [None, None] if bias is None else g.split(g.gather(bias, 0, index), [sizes(bias)[1] // 2] * 2, 0)
        projected = _linear(g, rows, g.gather(weight, 0, index), biases[0])
        given = [*initial, None, None][: 1 + (op_type == "LSTM")]
        state = [
            g.full(shape, 0, x.dtype) if own is None else view(g, g.narrow(own, 0, index, 1), shape) for own in given
        ]
        outputs = {}
        for step in range(steps)[:: -1 if index or direction == "reverse" else 1]:
            carried = _linear(g, state[0], g.gather(recurrent, 0, index), biases[1])
            fresh = g.narrow(projected, 2, step * batch, batch)
            state = _step(g, op_type, fresh, carried, state, activations[index] if activations else "Tanh")
            outputs[step] = state[0]
        runs.append([g.concat([outputs[step] for step in range(steps)], 1), *state])
    joined = [g.concat(parts, 2) for parts in zip(*runs)]
    shapes = [(steps, len(runs), batch, hidden_size), *[(len(runs), batch, hidden_size)] * 2]
    return [view(g, y, own) for y, own in zip(joined, shapes)][: node.outputs]


def _linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    product = g.op("MatMul", x, g.swap_axes(weight, 0, 1))
    return product if bias is None else product + bias


def _step(g: Builder, op_type: str, fresh: Value, carried: Value, state: list[Value], activation: str) -> list[Value]:
    """The next state. ONNX orders the gates as input, output, forget and cell, or as update, reset and new."""
    width = sizes(state[0])[3]

    def gates(x: Value, first: int, count: int = 1) -> Value:
        return g.narrow(x, 3, first * width, count * width)

    if op_type == "RNN":
        return [g.op(activation, fresh + carried)]
    if op_type == "GRU":
        opened = g.op("Sigmoid", gates(fresh, 0, 2) + gates(carried, 0, 2))
        new = g.op("Tanh", gates(fresh, 2) + gates(opened, 1) * gates(carried, 2))
        return [new + gates(opened, 0) * (state[0] - new)]
    opened = g.op("Sigmoid", gates(total := fresh + carried, 0, 3))
    memory = gates(opened, 2) * state[1] + gates(opened, 0) * g.op("Tanh", gates(total, 3))
    return [gates(opened, 1) * g.op("Tanh", memory), memory]
