"""Dynamically quantized LSTM and GRU layers."""

from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder.values import Origin
from torch_onnx_legacy.lowering.control_flow import loop
from torch_onnx_legacy.source.packed import Packed
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic

from ..nn.packed_sequences import pack, step_mask, unpack
from ..nn.rnn_cells import STEPS
from .dynamic_layers import half_weight, quantize_dynamically
from .static_layers import multiply
from .weights import float_bias


def _linear(g: GraphContext, x: Value, packed: Packed) -> Value:
    return multiply(g, quantize_dynamically(g, x, torch.quint8, packed.reduce_range), packed, as_integers=True)


def _direction(
    g: GraphContext, kind: str, x: Value, mask: Value | None, cell: list[Packed], initial: list[Value], backward: bool
) -> list[Value]:
    """One layer's results in one direction, then its final states. With a `mask`, `x` and the results are packed."""
    from_input = _linear(g, x, cell[0])  # PyTorch quantizes all steps of the input together.
    from_input = from_input if mask is None else unpack(g, from_input, mask, 0)
    length = from_input.shape[0]

    def step(iteration: Any, *states: Value) -> list[Any]:
        time = g.tensor(length - 1 - iteration if backward else iteration)
        is_active = None if mask is None else g.unsqueeze(g.op("Gather", mask, time), [1])
        # A sequence that has no such step must not widen the range that the others are rounded to.
        hidden = states[0] if is_active is None else g.op("Where", is_active, states[0], 0)
        sums = g.op("Gather", from_input, time), _linear(g, hidden, cell[1])
        new = STEPS[kind](g, *sums, states) if kind == "lstm" else [STEPS[kind](g, *sums, states[0])]
        new = new if is_active is None else [g.op("Where", is_active, *pair) for pair in zip(new, states)]
        return [True, *(g.assume_shape(*pair) for pair in zip(new, (state.shape for state in states))), new[0]]

    *final, steps = loop(g, length, True, initial, step, Origin.DATA)
    steps = g.slice(steps, 0, step=-1) if backward else steps
    steps = g.assume_shape(steps, [length, *initial[0].shape])
    return [steps if mask is None else pack(g, steps, mask), *final]


def _in_float(name: str, g: GraphContext, sequence: list[Value], initial: Any, cells: Any, *rest: Any) -> list[Value]:
    def bias(packed: Packed) -> Value:
        return g.full(packed.weight.shape[:1], 0, torch.float32) if (own := float_bias(g, packed)) is None else own

    parameters = [part for cell in cells for part in (*(half_weight(g, p) for p in cell), *map(bias, cell))]
    return g.call(f"aten::{name}", *sequence, initial, parameters, True, *rest)


def _recurrent(name: str, g: GraphContext, *args: Any, dtype: Any = None, use_dynamic: bool = True) -> list[Value]:
    """With 8-bit weights it is a Loop, which rounds the hidden state at each step as PyTorch does."""
    kind, is_packed = name.partition(".")[0], name.endswith(".data")
    (x, *batch_sizes), (initial, cells, _, *settings) = args[: 1 + is_packed], args[1 + is_packed :]
    if not cells[0][0].weight.is_quantized:
        return _in_float(name, g, [x, *batch_sizes], initial, cells, *settings)
    _, dropout, train, bidirectional, *batch_first = settings
    mask, time_axis = step_mask(g, *batch_sizes) if is_packed else None, int(any(batch_first))
    x, finals = g.swap_axes(x, 0, time_axis), []
    for first in range(0, len(cells), 1 + bidirectional):
        x, results = g.call("aten::dropout", x, dropout, train) if first else x, []
        for index in range(first, first + 1 + bidirectional):
            states = [g.gather(state, 0, index) for state in (initial if kind == "lstm" else [initial])]
            steps, *final = _direction(g, kind, x, mask, cells[index], states, index > first)
            results.append(steps)
            finals.append(final)
        x = g.concat(results, -1)
    return [g.swap_axes(x, 0, time_axis), *(g.stack(parts, 0) for parts in zip(*finals))]


for _name in ("lstm.input", "lstm.data", "gru.input", "gru.data"):
    symbolic(f"aten::quantized_{_name}")(partial(_recurrent, _name))
