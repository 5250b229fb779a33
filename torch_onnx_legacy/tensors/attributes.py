"""Node attributes, from the keywords of `g.op`: `axis_i`, `alpha_f`, `mode_s` and `value_t`, or lists of such."""

from collections.abc import Callable, Hashable
from typing import Any

import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.tensors.weights import Weight

_Type = ir.AttributeType
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "i": int,
    "f": float,
    "s": lambda text: text if isinstance(text, bytes) else str(text),
    "t": lambda tensor: tensor.detach().cpu(),
}
_TYPES: dict[type, tuple[int, int]] = {
    int: (_Type.INT, _Type.INTS),
    float: (_Type.FLOAT, _Type.FLOATS),
    **dict.fromkeys((str, bytes), (_Type.STRING, _Type.STRINGS)),
}


class _NoFloats(tuple[float, ...]):
    """An empty list, which has no item to show its type."""


class _NoStrings(tuple[str, ...]):
    pass


_OWN_KEYS = frozenset((int, float, str, tuple))
_EMPTY = {"f": _NoFloats(), "s": _NoStrings()}


def parse(keywords: dict[str, Any]) -> dict[str, Any]:
    """The attributes by their ONNX names, lists as tuples. A keyword whose value is None is left out."""
    attributes = {}
    for keyword, value in keywords.items():
        name, _, suffix = keyword.rpartition("_")
        if suffix not in _CONVERSIONS or not name:
            raise TypeError(f"the attribute {keyword!r} needs a suffix for its type: _i, _f, _s or _t")
        if value is not None:
            convert = _CONVERSIONS[suffix]
            is_list = isinstance(value, (list, tuple, range))
            attributes[name] = (tuple(map(convert, value)) or _EMPTY.get(suffix, ())) if is_list else convert(value)
    return attributes


def identity(attributes: dict[str, Any]) -> Hashable:
    """Equal for attributes that are the same."""
    if _OWN_KEYS.issuperset(map(type, attributes.values())):
        return tuple(attributes.items())
    return tuple(
        (name, (value.dtype, repr(value.tolist())) if isinstance(value, torch.Tensor) else value)
        for name, value in attributes.items()
    )


def to_ir(attributes: dict[str, Any]) -> list[ir.Attr]:
    return [_attribute(name, value) for name, value in attributes.items()]


def _attribute(name: str, value: Any) -> ir.Attr:
    if type(value) in _TYPES:
        return ir.Attr(name, _TYPES[type(value)][0], value)
    if type(value) is tuple and value and type(value[0]) is int:
        return ir.Attr(name, _Type.INTS, value)
    if isinstance(value, torch.Tensor):
        return ir.Attr(name, _Type.TENSOR, Weight.of(value, is_constant=True))
    if isinstance(value, (_NoFloats, _NoStrings)):
        return ir.Attr(name, _Type.FLOATS if isinstance(value, _NoFloats) else _Type.STRINGS, ())
    if isinstance(value, tuple) and value and isinstance(value[0], torch.Tensor):
        return ir.Attr(name, _Type.TENSORS, [Weight.of(item, is_constant=True) for item in value])
    if isinstance(value, tuple):
        return ir.Attr(
            name,
            _TYPES[type(value[0]) if value else int][1],
            tuple(v.decode() if isinstance(v, bytes) else v for v in value),
        )
    if isinstance(value, ir.ProtoTensor):
        return ir.Attr(name, _Type.TENSOR, value)
    return ir.Attr(name, _TYPES[type(value)][0], value)


def from_proto(attribute: onnx.AttributeProto) -> Any:
    """The value as `Builder.node` takes it: text as a str, a list as a tuple and a tensor as a `torch.Tensor`."""
    value = onnx.helper.get_attribute_value(attribute)
    if not isinstance(value, list):
        return _decoded(value)
    return tuple(map(_decoded, value)) or {_Type.FLOATS: _NoFloats(), _Type.STRINGS: _NoStrings()}.get(
        attribute.type, ()
    )


def _decoded(item: Any) -> Any:
    if isinstance(item, onnx.TensorProto):
        return torch.from_numpy(onnx.numpy_helper.to_array(item).copy())
    return item.decode() if isinstance(item, bytes) else item
