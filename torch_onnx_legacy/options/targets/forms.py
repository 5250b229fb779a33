"""The *form* of a node: a short text that is equal for nodes that a tool chain can be expected to treat alike.

Tool chains convert some forms of an operator and misread others, so a profile lists the forms that were shown to work.
A form names the inputs, and then whatever is not plain about the node: `Slice` as "x4 axis=3 backward".

- `x4` is a tensor of four axes that is computed at run time, and `w4` a fixed one, or a dequantized weight.
  A dtype but float32 comes before it.
- `x4b` is a batch: its first axis is longer than 1.
- Where inputs broadcast, the result comes first. `x=` has its shape, and `w:1n11` is long on its second axis only.

The probe, the exporter and `check` all get their forms here. After a change, the profiles must be measured again.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity "
    "IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt "
    "Tan Tanh Cast Clip"
)
BROADCASTING = "Add Sub Mul Div Pow Mod Max Min PRelu Equal Less Greater LessOrEqual GreaterOrEqual And Or Xor Where"
REDUCING = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp"
_ONCE_ATTRIBUTES = frozenset("axes starts ends steps pads constant_value split K min max".split())
SETTINGS = _ONCE_ATTRIBUTES | frozenset("axis shape repeats roi scales sizes".split())
"""Inputs that say what to do, as attributes do."""
MOST_VALUES = 1024
LONG = 2
"""In place of a size that can vary."""
_SMALL_WINDOW = 7


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    is_fixed: bool = False
    values: Sequence[Any] | None = None
    """The flattened elements of a constant that has at most `MOST_VALUES`."""

    @property
    def layout(self) -> str:
        return f"x{len(self.shape)}{'b' * (self.shape[:1] > (1,))}"


class Use(NamedTuple):
    """A node, and the tensors that it takes and gives."""

    op_type: str
    opset: int
    inputs: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    outputs: Sequence[Tensor]

    @property
    def form(self) -> str:
        return _form_of(self)


def _form_of(use: Use) -> str:
    schema = onnx.defs.get_schema(use.op_type, use.opset)
    defaults = _defaults(use.op_type, use.opset)
    settings = {name: value for name, value in use.attributes.items() if value != defaults.get(name)}
    operands, words = [], list[str]()
    for index, tensor in enumerate(use.inputs):
        if (name := schema.inputs[min(index, len(schema.inputs) - 1)].name) not in SETTINGS:
            operands.append(tensor)
        elif tensor is not None and tensor.values is None:
            return f"computed {name}"
        elif tensor is not None and tensor.values:
            settings[name] = tensor.values
            words = words or ["by inputs" * (name in _ONCE_ATTRIBUTES)]
    own = [*_DESCRIBERS.get(use.op_type, _plain)(_Node(use, operands, settings, defaults))]
    rest = (f"{name}={value}" if isinstance(value, (int, str)) else name for name, value in sorted(settings.items()))
    return " ".join(filter(None, (*own, *rest, *words, "empty" * any(0 in x.shape for x in use.outputs))))


@functools.cache
def _defaults(op_type: str, opset: int) -> dict[str, Any]:
    attributes = onnx.defs.get_schema(op_type, opset).attributes.items()
    return {name: attribute_value(a.default_value) for name, a in attributes if a.default_value.type}


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Node:
    """What a describer gets. The settings that it does not take are named in the form as they are."""

    def __init__(self, use: Use, operands: list[Any], settings: dict[str, Any], defaults: Mapping[str, Any]) -> None:
        self.use, self.operands, self._settings, self._defaults = use, operands, settings, defaults
        self.shape: tuple[int, ...] = operands[0].shape if operands else ()

    def take(self, name: str, default: Any = None) -> Any:
        return self._settings.pop(name, self._defaults.get(name, default))

    def ignore(self, names: str) -> None:
        for name in names.split():
            self.take(name)

    def axes(self, *axes: int) -> str:
        return f"axis={','.join(map(str, sorted(axis % len(self.shape) for axis in axes)))}"


_Describer = Callable[[_Node], Iterator[str]]
_DESCRIBERS: dict[str, _Describer] = {}


def _describes(op_types: str) -> Callable[[_Describer], _Describer]:
    def register(describer: _Describer) -> _Describer:
        _DESCRIBERS.update(dict.fromkeys(op_types.split(), describer))
        return describer

    return register


def _kind(x: Tensor) -> str:
    return f"{'' if x.dtype == 'float32' else x.dtype + '.'}{'w' if x.is_fixed else 'x'}"


def _name(x: Tensor | None) -> str:
    return "-" if x is None else _kind(x) + (str(len(x.shape)) if x.is_fixed else x.layout[1:])


def _pattern(shape: Sequence[int]) -> str:
    return "".join("1" if size == 1 else "n" for size in shape)


def _plain(node: _Node) -> Iterator[str]:
    return map(_name, node.operands)


@_describes(UNARY)
def _unary(node: _Node) -> Iterator[str]:
    yield _kind(node.operands[0])
    node.ignore("alpha gamma" if node.use.op_type != "HardSigmoid" else "alpha beta")
    if node.take("to"):
        yield f"to {node.use.outputs[0].dtype}"
    for name in ("min", "max") if node.use.op_type == "Clip" else ():
        bound = node.take(name, math.inf)
        yield name * (abs(bound[0] if isinstance(bound, Sequence) else bound) < 3e38)


@_describes(BROADCASTING)
def _broadcasting(node: _Node) -> Iterator[str]:
    result = node.use.outputs[0]
    is_simple = all(x.shape == result.shape or (x.is_fixed and not x.shape) for x in node.operands)
    yield "" if is_simple else f"{result.layout}:"
    for x in node.operands:
        yield _kind(x) + ("=" if x.shape == result.shape else f":{_pattern(x.shape)}" if x.shape else "0")
    numbers = [x.values[0] for x in node.operands if x.values and len(x.values) == 1 and node.use.op_type != "Where"]
    yield "infinite" * any(map(math.isinf, numbers))
    if node.use.op_type == "Pow" and (exponent := node.operands[1].values) and len(exponent) == 1:
        yield "square" if exponent[0] == 2 else "whole" if exponent[0] % 1 == 0 else ""


@_describes(REDUCING)
def _reducing(node: _Node) -> Iterator[str]:
    yield from (*_plain(node), node.axes(*node.take("axes", range(len(node.shape)))))


@_describes("Softmax LogSoftmax ArgMax ArgMin Split TopK CumSum GatherElements ScatterElements LayerNormalization")
def _along_one_axis(node: _Node) -> Iterator[str]:
    axis = node.take("axis", 0)
    node.ignore("split k K epsilon")
    yield from (*_plain(node), node.axes(*axis if isinstance(axis, Sequence) else [axis]))
    yield "flattening" * (node.use.op_type.endswith("Softmax") and node.use.opset < 13)


@_describes("Concat")
def _concat(node: _Node) -> Iterator[str]:
    names = {_name(x._replace(shape=node.use.outputs[0].shape)) for x in node.operands}
    yield from (*sorted(names, reverse=True), node.axes(node.take("axis")), "alone" * (len(node.operands) == 1))


@_describes("Gather")
def _gather(node: _Node) -> Iterator[str]:
    axis, indices = node.take("axis"), node.operands[1]
    yield from (*_plain(node), node.axes(axis), "negative" * (min(indices.values or [0]) < 0))
    yield "short" * (node.shape[axis] < 10 and not indices.is_fixed)  # pnnx tries indices up to 9 on any table.


@_describes("Slice")
def _slice(node: _Node) -> Iterator[str]:
    starts, steps = node.take("starts"), node.take("steps", [1])
    node.ignore("ends")
    yield from (*_plain(node), node.axes(*node.take("axes", range(len(starts)))))
    yield "backward" if min(steps) < 0 else "strided" if max(steps) > 1 else ""


@_describes("Pad")
def _pad(node: _Node) -> Iterator[str]:
    pads, fill = node.take("pads"), node.take("constant_value", [node.take("value", 0)])[0]
    first = next((axis for axis in range(len(node.shape)) if any(pads[axis :: len(node.shape)])), 0)
    yield from (*_plain(node), f"from axis {first}", "negative" * (min(pads) < 0), "filled" * bool(fill))


@_describes("Reshape Flatten Squeeze Unsqueeze")
def _reshaping(node: _Node) -> Iterator[str]:
    node.ignore("shape axis")
    yield from (*_plain(node), f"to {node.use.outputs[0].layout}")
    yield f"axis={','.join(map(str, axes))}" if (axes := node.take("axes")) else ""


@_describes("Expand Tile")
def _repeating(node: _Node) -> Iterator[str]:
    node.ignore("shape repeats")
    result = node.use.outputs[0].shape
    grown = [axis for axis, (old, new) in enumerate(zip(node.shape, result)) if old != new]
    yield from (*_plain(node), node.axes(*grown) if len(result) == len(node.shape) else "more axes")


@_describes("Transpose")
def _transpose(node: _Node) -> Iterator[str]:
    yield from (*_plain(node), "".join(map(str, node.take("perm", range(len(node.shape))[::-1]))))


@_describes("MatMul")
def _matmul(node: _Node) -> Iterator[str]:
    stacks = [x.shape[:-2] for x in node.operands if len(x.shape) > 2]
    yield from (*_plain(node), "broadcast" * (len(set(stacks)) > 1))


@_describes("Conv ConvTranspose MaxPool AveragePool")
def _sliding(node: _Node) -> Iterator[str]:
    is_pool, count = node.use.op_type.endswith("Pool"), len(node.shape) - 2
    kernel = node.take("kernel_shape") or node.operands[1].shape[2:]
    strides, dilations = node.take("strides", [1]), node.take("dilations", [1] * count)
    pads, groups = node.take("pads", [0] * 2 * count), node.take("group", 1)
    yield from map(_name, [*node.operands[:2], *(bias for bias in node.operands[2:] if bias and not bias.is_fixed)])
    yield "" if groups == 1 else "depthwise" if groups == node.shape[1] == node.use.outputs[0].shape[1] else "grouped"
    yield "large" * (max(*kernel, *strides) > _SMALL_WINDOW)
    yield "overhanging" * (is_pool and any(width > size for width, size in zip(kernel, node.shape[2:])))
    yield "dilated" * (max(dilations) > 1)
    yield "" if is_pool or max(strides) == 1 else "strided"
    if any(pad > (size - 1) * step for pad, size, step in zip(pads, [*kernel] * 2, [*dilations] * 2)):
        yield "overpadded"
    elif pads[:count] != pads[count:]:
        yield "unevenly padded"
    elif is_pool and any(pads):
        yield "padded"
    yield "counting pads" * bool(node.take("count_include_pad") and any(pads))
    yield "with output padding" * any(node.take("output_padding", ()))


@_describes("Resize Upsample")
def _resize(node: _Node) -> Iterator[str]:
    factors = [new / old for old, new in zip(node.shape, node.use.outputs[0].shape)]
    yield from (*_plain(node), "whole" if all(factor % 1 == 0 for factor in factors) else "fractional")
    yield "of channels" * (factors[:2] != [1, 1])
    yield f"at opset {node.use.opset}" * (node.use.opset < 11)


@_describes("QuantizeLinear DequantizeLinear")
def _quantizing(node: _Node) -> Iterator[str]:
    x, scale, *_ = node.operands
    axis = node.take("axis")
    yield from (_kind(x), f"to {node.use.outputs[0].dtype}", node.axes(axis) if math.prod(scale.shape) > 1 else "")
    yield "" if all(x is None or x.is_fixed for x in node.operands[1:]) else "computed scale"


@_describes("BatchNormalization InstanceNormalization DepthToSpace LSTM GRU RNN")
def _of_any_size(node: _Node) -> Iterator[str]:
    node.ignore("epsilon blocksize hidden_size")
    yield from (*_plain(node), *dict.fromkeys(node.take("activations", ())))
    yield "of a batch" * (node.use.op_type in ("LSTM", "GRU", "RNN") and node.shape[1] > 1)
