"""`nn.LSTMCell`, `nn.GRUCell` and `nn.RNNCell`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic


def _gates(g: GraphContext, x: Value, count: int) -> list[Value]:
    return g.split(x, [x.shape[-1] // count] * count, -1)


def _lstm(g: GraphContext, from_input: Value, from_state: Value, states: list[Value]) -> tuple[Value, Value]:
    admit, forget, candidate, emit = _gates(g, from_input + from_state, 4)
    cell = g.op("Sigmoid", forget) * states[1] + g.op("Sigmoid", admit) * g.op("Tanh", candidate)
    return g.op("Sigmoid", emit) * g.op("Tanh", cell), cell


def _gru(g: GraphContext, from_input: Value, from_state: Value, state: Value) -> Value:
    a, b = _gates(g, from_input, 3), _gates(g, from_state, 3)
    reset, keep = (g.op("Sigmoid", a[gate] + b[gate]) for gate in (0, 1))
    candidate = g.op("Tanh", a[2] + reset * b[2])
    return (state - candidate) * keep + candidate


STEPS: dict[str, Callable[..., Any]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda g, from_input, from_state, state: g.op("Tanh", from_input + from_state),
    "rnn_relu": lambda g, from_input, from_state, state: g.op("Relu", from_input + from_state),
}


def apply_cell(
    linear: Callable[..., Value],
    step: Callable[..., Any],
    g: GraphContext,
    x: Value,
    state: Any,
    for_input: Any,
    for_state: Any,
    input_bias: Any = None,
    state_bias: Any = None,
) -> Any:
    hidden = state[0] if isinstance(state, list) else state
    return step(g, linear(g, x, for_input, input_bias), linear(g, hidden, for_state, state_bias), state)


for _name, _step in STEPS.items():
    symbolic(f"aten::{_name}_cell")(partial(apply_cell, lambda g, *args: g.call("aten::linear", *args), _step))
