"""Embedding tables, and bags of their rows."""

from typing import Any

import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import Unusable, known_ints
from torch_onnx_legacy.rewrites.algorithms.scatter_reductions import scatter_along
from torch_onnx_legacy.rewrites.algorithms.stable_sort import owners
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic

from ..reductions.norms import renorm

_MODES = ("sum", "mean", "amax")
_ONLY_FIRST = "Only the first result of embedding_bag exports. Call F.embedding_bag, which returns only that."


@symbolic("aten::embedding")
def embedding(g: GraphContext, weight: Value, indices: Value, *_: Any) -> Value:
    return g.op("Gather", weight, indices)


@symbolic("aten::embedding_renorm")
def embedding_renorm(g: GraphContext, weight: Value, indices: Value, largest: float, order: float) -> Value:
    """`nn.Embedding` with `max_norm` copies its table in each run."""
    used = g.flatten(g.wrap_index(indices, weight.shape[0]))
    return scatter_along(g, weight, 0, used, renorm(g, g.op("Gather", weight, used), order, 0, largest))


@symbolic("aten::embedding_bag")
@parse_args("v", "v", "v", "none", "i", "none", "v", "b", "i")
def embedding_bag(
    g: GraphContext,
    weight: Value,
    indices: Value,
    offsets: Value,
    scales_gradient: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Value | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> list[Value]:
    """Slower below opset 16 (18 for "max"), where it sorts. Opset 9 needs a static number of indices."""
    count = offsets.shape[0] - has_last_offset
    others = [Unusable(g, indices.dtype, None, _ONLY_FIRST) for _ in range(3)]
    if (length := _bag_length(offsets)) and length * count == indices.numel and padding is factors is None:
        rows = g.op("Gather", weight, g.reshape(indices, [count, length]))
        return [g.call(f"aten::{_MODES[mode]}", rows, [1]), *others]
    bounds = g.concat([g.cast(offsets, torch.int64), g.tensor([indices.numel])], 0)
    bags = owners(g, g.call("aten::diff", bounds), indices.numel)
    # One more bag takes the padding, and whatever follows the last offset.
    if padding is not None:
        bags = g.assume_shape(
            g.op("Where", g.op("Equal", indices, g.wrap_index(padding, weight.shape[0])), count, bags), indices.shape
        )
    rows = g.op("Gather", weight, indices)
    if factors is not None:
        rows = g.assume_shape(rows * g.unsqueeze(factors, [1]), rows.shape)
    empty = g.full([count + 1, weight.shape[1]], 0, weight.dtype)
    result = scatter_along(g, empty, 0, bags, rows, _MODES[mode], include_self=mode == 0)
    return [g.narrow(result, 0, 0, count), *others]


def _bag_length(offsets: Value) -> Size | None:
    """The step of offsets that are `arange(0, end, step)`, as PyTorch makes them for a matrix of indices."""
    if offsets.const is not None:
        step = int(offsets.const[1]) if offsets.const.numel() > 1 else 0
        return step if offsets.const.tolist() == [step * index for index in range(offsets.const.numel())] else None
    if offsets.producer is None or offsets.producer.op_type != "Mul":
        return None
    counter, step = offsets.producer.inputs
    is_range = counter.producer and counter.producer.op_type == "Range"
    if not is_range or [*map(known_ints, counter.producer.inputs[::2])] != [(0,), (1,)] or step.rank:
        return None
    return (known_ints(step) or [None])[0]


@symbolic("aten::_embedding_bag", "aten::_embedding_bag_forward_only")
def embedding_bag_kernel(g: GraphContext, *args: Any) -> list[Value]:
    # Here a negative padding index means that there is none.
    return g.call("aten::embedding_bag", *args[:-1], None if args[-1] < 0 else args[-1])
