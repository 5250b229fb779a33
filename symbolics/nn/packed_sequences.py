"""Packed sequences: the elements of a padded [time, batch] tensor that a mask keeps, in their order."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic


def _input_of(value: Value | None, op_type: str) -> Value | None:
    producer = None if value is None else value.producer
    return producer.inputs[0] if producer is not None and producer.op_type == op_type else None


def _counts(g: GraphContext, mask: Value, axis: int) -> Value:
    return g.reduce("ReduceSum", g.cast(mask, torch.int64), [axis])


def _largest(g: GraphContext, descending: Value) -> Size:
    size = g.as_size(g.gather(descending, 0, 0))
    dims.assume_at_least(size, 1)
    return size


def step_mask(g: GraphContext, batch_sizes: Value) -> Value:
    """[time, batch]: whether each sequence has each step."""
    mask = _input_of(_input_of(batch_sizes, "ReduceSum"), "Cast")
    times = _input_of(mask, "Less")
    if mask is not None and times is not None and mask.rank == 2 and times is _times(g, mask.shape[0]):
        return mask  # The one that packing made, which knows the batch's size.
    return g.arange(_largest(g, batch_sizes)) < g.unsqueeze(batch_sizes, [1])


def _times(g: GraphContext, count: Size) -> Value:
    return g.unsqueeze(g.arange(count), [1])


def lengths_of(g: GraphContext, mask: Value) -> Value:
    return _counts(g, mask, 0)


def _kept(g: GraphContext, mask: Value) -> Value:
    if mask.const is not None:
        return g.constant(mask.const.flatten().nonzero().flatten())
    return g.squeeze(g.op("NonZero", g.flatten(mask)), [0])


def pack(g: GraphContext, padded: Value, mask: Value) -> Value:
    return g.op("Gather", g.reshape(padded, [mask.numel, *padded.shape[2:]]), _kept(g, mask), axis_i=0)


def unpack(g: GraphContext, data: Value, mask: Value, fill: Any) -> Value:
    kept, features = _kept(g, mask), data.shape[1:]
    rows = _input_of(data, "Gather")
    if rows is not None and data.producer and data.producer.inputs[1] is kept and rows.shape == (mask.numel, *features):
        # It was packed just before, so the file needs neither NonZero nor a scatter.
        padded = g.reshape(rows, [*mask.shape, *features])
        return g.op("Where", g.unsqueeze(mask, range(2, padded.rank)), padded, g.tensor(fill, data.dtype))
    count = data.shape[0]
    reads = g.op("ScatterElements", g.full([mask.numel], count, torch.int64), kept, g.arange(count))
    rows = g.concat([data, g.full([1, *features], fill, data.dtype)], 0)
    return g.op("Gather", rows, g.reshape(reads, mask.shape), axis_i=0)


@symbolic("aten::_pack_padded_sequence")
def pack_padded(g: GraphContext, x: Value, lengths: Value, batch_first: bool) -> tuple[Value, Value]:
    longest = _largest(g, lengths)
    mask = _times(g, longest) < lengths
    return pack(g, g.narrow(g.swap_axes(x, 0, int(batch_first)), 0, 0, longest), mask), _counts(g, mask, 1)


def _lengthen(g: GraphContext, x: Value, length: Size, fill: Any, at_start: bool = False) -> Value:
    parts = [x, g.full([length - x.shape[0], *x.shape[1:]], fill, x.dtype)]
    return g.assume_shape(g.concat(parts[::-1] if at_start else parts, 0), [length, *x.shape[1:]])


@symbolic("aten::_pad_packed_sequence")
def pad_packed(
    g: GraphContext, data: Value, batch_sizes: Value, batch_first: bool, fill: Any, length: Size
) -> tuple[Value, Value]:
    mask = step_mask(g, batch_sizes)
    padded = unpack(g, data, mask, fill)
    padded = padded if dims.at_least(0, length) else _lengthen(g, padded, length, fill)
    return g.swap_axes(padded, 0, int(batch_first)), lengths_of(g, mask)


@symbolic("aten::pad_sequence")
def pad_sequence(
    g: GraphContext, sequences: list[Value], batch_first: bool = False, fill: Any = 0.0, side: str = "right"
) -> Value:
    length = functools.reduce(dims.maximum, (x.shape[0] for x in sequences))
    padded = [_lengthen(g, g.cast(x, sequences[0].dtype), length, fill, side == "left") for x in sequences]
    return g.stack(padded, 0 if batch_first else 1)
