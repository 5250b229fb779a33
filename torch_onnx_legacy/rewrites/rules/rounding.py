"""Rules for rounding and casts."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.narrow_types import is_held, widened
from torch_onnx_legacy.rewrites.operands import hidden, inputs_of
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, TO_ONNX, is_plain

_ALL_WHOLE_FROM = 2.0**52


@rule("Floor Ceil Round Cast", When.ALWAYS)
def _of_a_near_quotient(g: Builder, x: Value, to: int | None = None, **_: Any) -> None:
    if x in g.near_quotients and (to is None or not FROM_ONNX[to].is_floating_point):
        refuse("It rounds a quotient, which without Div can fall on the wrong side of a whole number. Allow Div.")


@rule("Abs Neg", When.ALWAYS)
def _still_a_near_quotient(g: Builder, x: Value, node: NodeSpec) -> Sequence[Value] | None:
    if x not in g.near_quotients:
        return None
    g.near_quotients.update(results := g.write(node))
    return results


rule("Ceil")(lambda g, x: -g.op("Floor", -x))
rule("Floor")(lambda g, x: -g.op("Ceil", -x))
rule("Floor", fault="floor-through-int32")(lambda g, x: None if x.dtype == torch.float64 else -g.op("Ceil", -x))


@rule("Floor")
def _floor(g: Builder, x: Value) -> Value:
    whole = g.cast(g.cast(x, torch.int64), x.dtype)
    fits = g.cast(g.op("Abs", x), torch.float32) < _ALL_WHOLE_FROM
    return g.op("Where", fits, whole - g.cast(x < whole, x.dtype), x)


@rule("Round", When.BEFORE_WIDENING)
def _round(g: Builder, x: Value) -> Value | None:
    if g.has("Round"):
        return None
    below = g.op("Floor", x)
    fraction, is_odd = x - below, g.op("Floor", below / 2) * 2 < below
    return g.op("Where", (fraction > 0.5) | (~(fraction < 0.5) & is_odd), below + 1, below)


@rule("Cast", fault="cast-pairs")
def _cast_back(g: Builder, x: Value, to: int) -> Value | None:
    if (source := inputs_of(x, "Cast")) is None or source[0].dtype != FROM_ONNX[to]:
        return None
    return g.plain("Cast", hidden(g, x), to=to)


@rule("Cast CastLike", When.OTHER_VERSION)
def _cast_of_any_version(g: Builder, x: Value, like: Any = None, to: Any = None, **options: Any) -> Value:
    to = onnx.TensorProto.DataType.Value(to) if isinstance(to, str) else to  # It was text before opset 6.
    if (dtype := FROM_ONNX.get(to) if like is None else like.dtype) is None:
        refuse("It casts to a dtype that is unknown, or that this package does not have.")
    g.check_dtype(dtype)
    x = x if is_held(g, x.dtype) else widened(g, x)
    own = schema_at("Cast", g.opset).onnx_schema.attributes  # type: ignore[union-attr]
    options = {name: value for name, value in options.items() if name in own and not is_plain(dtype)}
    return g.node("Cast", [x], {"to": int(TO_ONNX[dtype]), **options}, 1)[0]


@rule("BitCast")
def _same_bits(g: Builder, x: Value, to: int) -> Value | None:
    """A Cast between integers of one width keeps the bits."""
    dtypes = x.dtype, FROM_ONNX.get(to)
    are_integers = all(is_plain(dtype) and not dtype.is_floating_point for dtype in dtypes)  # type: ignore[union-attr]
    return g.cast(x, dtypes[1]) if are_integers and dtypes[1] != torch.bool else None
