"""The symbolic shapes of a node's outputs.

A rule takes a `NodeSpec` and returns one shape, or a list of them for several outputs. A size of None is unknown, and
becomes a symbol of its own. Operators without a rule get ONNX's inference, which knows only static sizes and names.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.schemas import Schema
from torch_onnx_legacy.builder.values import NodeSpec, Value, known_ints
from torch_onnx_legacy.ir.serializing import add_attributes
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import TO_ONNX

Partial = tuple[Size | None, ...]
END = 2**63 - 1
"""A slice bound beyond any size."""


def _operand(node: NodeSpec, name: str, index: int) -> Any:
    """Integers that are an attribute in older opsets and an input in later ones. None if they are absent."""
    if name in node.attributes:
        return node.attributes[name]
    if (value := node.input(index)) is None:
        return None
    if (known := known_ints(value)) is None:
        raise _Unknown
    return known


class _Unknown(Exception):
    """The rule cannot tell; ONNX's inference may still know the rank."""


_RULES: dict[str, Callable[[NodeSpec], Any]] = {}


def _rule(op_types: str) -> Callable[[Callable[[NodeSpec], Any]], Callable[[NodeSpec], Any]]:
    def register(rule: Callable[[NodeSpec], Any]) -> Callable[[NodeSpec], Any]:
        _RULES.update(dict.fromkeys(op_types.split(), rule))
        return rule

    return register


def infer_shapes(schema: Schema, node: NodeSpec) -> list[Partial | None]:
    rule = _RULES.get(schema.op_type)
    for value in node.inputs:
        if value is not None and value._shape is None:
            rule = None
    try:
        shapes = None if rule is None else rule(node)
    except _Unknown:
        shapes = None
    if shapes is None:
        return _onnx_inference(schema, node)
    return shapes if isinstance(shapes, list) else [shapes] * node.outputs


def _onnx_inference(schema: Schema, node: NodeSpec) -> list[Partial | None]:
    names = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
    proto = onnx.helper.make_node(schema.op_type, names, [f"out{index}" for index in range(node.outputs)])
    add_attributes(proto.attribute, attrs.to_ir(node.attributes))
    symbols: dict[Dim, str] = {}
    types, data = {}, {}
    for name, value in zip(names, node.inputs):
        if value is None:
            continue
        shape = None
        if value.has_rank:
            shape = [symbols.setdefault(s, f"s{len(symbols)}") if isinstance(s, Dim) else s for s in value.shape]
        types[name] = onnx.helper.make_tensor_type_proto(TO_ONNX[value.dtype], shape)
        if value.const is not None and value.const.numel() <= 64:
            data[name] = onnx.helper.make_tensor(
                name, TO_ONNX[value.dtype], value.const.shape, value.const.flatten().tolist()
            )
    inferred = onnx.shape_inference.infer_node_outputs(schema.onnx_schema, proto, types, data)
    by_name = {name: size for size, name in symbols.items()}
    tensors = [inferred.get(name, onnx.TypeProto()).tensor_type for name in proto.output]
    return [
        tuple(d.dim_value if d.HasField("dim_value") else by_name.get(d.dim_param) for d in tensor.shape.dim)
        if tensor.HasField("shape")
        else None
        for tensor in tensors
    ]


@_rule(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh CumSum DequantizeLinear Dropout Elu "
    "Erf Exp EyeLike Floor Gelu HardSigmoid HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN LRN LeakyRelu "
    "Log LogSoftmax LpNormalization Mish Neg Not PRelu QuantizeLinear RandomNormalLike RandomUniformLike Reciprocal "
    "Relu ReverseSequence Round Scatter ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus "
    "Softsign Sqrt Tan Tanh ThresholdedRelu Trilu"
)
def _same_shape(node: NodeSpec) -> Partial:
    return node.inputs[0].shape


@_rule("BatchNormalization LayerNormalization RMSNormalization RotaryEmbedding")
def _normalization(node: NodeSpec) -> Partial:
    if node.outputs > 1:
        raise _Unknown
    return node.inputs[0].shape


@_rule(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "
    "Mod Mul Or Pow Sub Sum Where Xor"
)
def _broadcast(node: NodeSpec) -> Partial:
    return dims.broadcast_shapes(*[value._shape for value in node.inputs])


def matmul_shape(a: dims.Shape, b: dims.Shape) -> dims.Shape:
    return (*dims.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@_rule("MatMul MatMulInteger")
def _matmul(node: NodeSpec) -> Partial:
    return matmul_shape(node.inputs[0].shape, node.inputs[1].shape)


@_rule("Gemm")
def _gemm(node: NodeSpec) -> Partial:
    a, b = node.inputs[:2]
    return a.shape[node.attributes.get("transA", 0)], b.shape[1 - node.attributes.get("transB", 0)]


@_rule("Shape")
def _shape(node: NodeSpec) -> Partial:
    return (len(node.inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]),)


def reshaped(shape: dims.Shape, target: Sequence[Size]) -> dims.Shape:
    """`target`, with the size that its -1 stands for."""
    if -1 not in target:
        return tuple(target)
    have, rest = list(shape), []
    for size in target:
        if size in have and size != 0:
            have.remove(size)
        elif size != -1:
            rest.append(size)
    missing = dims.product(have) // dims.product(rest)
    return tuple(missing if size == -1 else size for size in target)


@_rule("Reshape")
def _reshape(node: NodeSpec) -> Partial:
    shape, target = node.inputs[0].shape, known_ints(node.inputs[1])
    if target is None:
        return _unknown_sizes(node.inputs[1])
    copies = not node.attributes.get("allowzero")
    return reshaped(shape, [shape[axis] if size == 0 and copies else size for axis, size in enumerate(target)])


def _unknown_sizes(vector: Value) -> Partial:
    if not isinstance(length := vector.shape[0], int):
        raise _Unknown
    return (None,) * length


@_rule("ConstantOfShape")
def _constant_of_shape(node: NodeSpec) -> Partial:
    known = known_ints(node.inputs[0])
    return _unknown_sizes(node.inputs[0]) if known is None else known


@_rule("Expand")
def _expand(node: NodeSpec) -> Partial:
    return dims.broadcast_shapes(node.inputs[0].shape, _operand(node, "shape", 1))


@_rule("Tile")
def _tile(node: NodeSpec) -> Partial:
    return tuple(size * times for size, times in zip(node.inputs[0].shape, _operand(node, "repeats", 1)))


@_rule("Flatten")
def _flatten(node: NodeSpec) -> Partial:
    shape, axis = node.inputs[0].shape, node.attributes.get("axis", 1)
    return dims.product(shape[:axis]), dims.product(shape[axis:])


@_rule("Transpose")
def _transpose(node: NodeSpec) -> Partial:
    shape = node.inputs[0].shape
    return tuple(shape[axis] for axis in node.attributes["perm"]) if "perm" in node.attributes else shape[::-1]


@_rule("Unsqueeze")
def _unsqueeze(node: NodeSpec) -> Partial:
    shape, axes = list(node.inputs[0].shape), _operand(node, "axes", 1)
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return tuple(shape)


@_rule("Squeeze")
def _squeeze(node: NodeSpec) -> Partial:
    shape, axes = node.inputs[0].shape, _operand(node, "axes", 1)
    if axes is None:
        raise _Unknown
    return tuple(size for axis, size in enumerate(shape) if axis not in axes and axis - len(shape) not in axes)


def _replaced(shape: Sequence[Size | None], axis: int, *sizes: Size | None) -> Partial:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@_rule("Concat")
def _concat(node: NodeSpec) -> Partial:
    columns = list(zip(*(value.shape for value in node.inputs)))
    shared = [next((size for size in column if isinstance(size, int)), column[0]) for column in columns]
    return _replaced(shared, node.attributes["axis"], dims.total(columns[node.attributes["axis"]]))


@_rule("Split")
def _split(node: NodeSpec) -> list[Partial]:
    shape, axis, sizes = node.inputs[0].shape, node.attributes.get("axis", 0), _operand(node, "split", 1)
    if sizes is None:
        raise _Unknown
    return [_replaced(shape, axis, size) for size in sizes]


def slice_length(size: Size, start: Size, end: Size, step: Size) -> Size | None:
    if not isinstance(step, int):
        return None
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Size) -> Size | None:
        if isinstance(bound, int) and abs(bound) >= END // 2:
            return high if bound > 0 else low
        if dims.at_least(bound, 0):
            return dims.minimum(bound, high)
        return dims.maximum(bound + size, low) if dims.at_least(-1, bound) else None

    first, last = clamped(start), clamped(end)
    if first is None or last is None:
        return None
    return dims.ceil_divide(dims.maximum(last - first if step > 0 else first - last, 0), abs(step))


@_rule("Slice")
def _slice(node: NodeSpec) -> Partial:
    shape = list(node.inputs[0].shape)
    axes = _operand(node, "axes", 3)
    try:
        starts, ends, steps = _operand(node, "starts", 1), _operand(node, "ends", 2), _operand(node, "steps", 4)
    except _Unknown:
        return tuple(size if axes and not {i, i - len(shape)} & {*axes} else None for i, size in enumerate(shape))
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        shape[axis] = slice_length(shape[axis], start, end, step)
    return tuple(shape)


@_rule("Gather")
def _gather(node: NodeSpec) -> Partial:
    return _replaced(node.inputs[0].shape, node.attributes.get("axis", 0), *node.inputs[1].shape)


@_rule("GatherElements")
def _gather_elements(node: NodeSpec) -> Partial:
    return node.inputs[1].shape


@_rule("GatherND")
def _gather_nd(node: NodeSpec) -> Partial:
    data, indices = node.inputs
    return *indices.shape[:-1], *data.shape[node.attributes.get("batch_dims", 0) + int(indices.shape[-1]) :]


@_rule("NonZero")
def _nonzero(node: NodeSpec) -> Partial:
    return node.inputs[0].rank, None


@_rule("Range")
def _range(node: NodeSpec) -> Partial:
    start, end, step = (known_ints(value) for value in node.inputs)
    if start is None or end is None or step is None or not isinstance(step[0], int):
        return (None,)
    distance = end[0] - start[0] if step[0] > 0 else start[0] - end[0]
    return (dims.ceil_divide(dims.maximum(distance, 0), abs(step[0])),)


@_rule("Pad")
def _pad(node: NodeSpec) -> Partial:
    shape, pads = node.inputs[0].shape, _operand(node, "pads", 1)
    if node.input(3) is not None:
        raise _Unknown
    return tuple(size + before + after for size, before, after in zip(shape, pads, pads[len(shape) :]))


def _reduced(node: NodeSpec, axes: Sequence[int] | None) -> Partial:
    shape = node.inputs[0].shape
    gone = {axis % len(shape) for axis in axes} if axes else range(len(shape))
    if node.attributes.get("keepdims", 1):
        return tuple(1 if axis in gone else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in gone)


@_rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
def _reduce(node: NodeSpec) -> Partial:
    if node.attributes.get("noop_with_empty_axes"):
        raise _Unknown
    return _reduced(node, _operand(node, "axes", 1))


@_rule("ArgMax ArgMin")
def _arg_reduce(node: NodeSpec) -> Partial:
    return _reduced(node, [node.attributes.get("axis", 0)])


@_rule("TopK")
def _top_k(node: NodeSpec) -> Partial:
    count = node.attributes["k"] if "k" in node.attributes else (known_ints(node.inputs[1]) or (None,))[0]
    return _replaced(node.inputs[0].shape, node.attributes.get("axis", -1), count)


@_rule("GlobalAveragePool GlobalMaxPool")
def _global_pool(node: NodeSpec) -> Partial:
    return *node.inputs[0].shape[:2], *(1,) * (node.inputs[0].rank - 2)


def _windows(node: NodeSpec, kernel: Sequence[Size]) -> list[tuple[Size, Size, int, int]]:
    """For each spatial axis: the input's size, the window's reach, the stride, and both paddings together."""
    if node.attributes.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in node.attributes:
        raise _Unknown
    count = len(kernel)
    strides, dilations = (node.attributes.get(name, [1] * count) for name in ("strides", "dilations"))
    pads = node.attributes.get("pads", [0] * 2 * count)
    reaches = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]
    return list(zip(node.inputs[0].shape[2:], reaches, strides, map(sum, zip(pads, pads[count:]))))


def _window_counts(node: NodeSpec, kernel: Sequence[Size]) -> list[Size]:
    counts = []
    for size, reach, stride, padding in _windows(node, kernel):
        counts.append((size + padding - reach) // stride + 1)
        dims.assume_at_least(counts[-1], 1)
    return counts


def _convolution(weight: int, node: NodeSpec) -> Partial:
    shape = node.inputs[weight].shape
    return node.inputs[0].shape[0], shape[0], *_window_counts(node, shape[2:])


_rule("Conv ConvInteger")(functools.partial(_convolution, 1))
_rule("QLinearConv")(functools.partial(_convolution, 3))


@_rule("ConvTranspose")
def _transposed_convolution(node: NodeSpec) -> Partial:
    x, weight = node.inputs[:2]
    extra = node.attributes.get("output_padding", [0] * (x.rank - 2))
    windows = zip(_windows(node, weight.shape[2:]), extra)
    sizes = [(size - 1) * stride + reach - padding + more for (size, reach, stride, padding), more in windows]
    return x.shape[0], weight.shape[1] * node.attributes.get("group", 1), *sizes


@_rule("AveragePool LpPool MaxPool")
def _pool(node: NodeSpec) -> Partial:
    if node.attributes.get("ceil_mode"):
        raise _Unknown
    return *node.inputs[0].shape[:2], *_window_counts(node, node.attributes["kernel_shape"])


@_rule("Resize Upsample")
def _resize(node: NodeSpec) -> Partial:
    if "axes" in node.attributes:
        raise _Unknown
    if node.input(3) is not None:
        return _operand(node, "sizes", 3)
    scales = node.attributes.get("scales") or node.inputs[-1].const
    if scales is None:
        raise _Unknown
    return tuple(size * int(s) if s == int(s) else None for size, s in zip(node.inputs[0].shape, map(float, scales)))


@_rule("GRU LSTM RNN")
def _recurrent(node: NodeSpec) -> list[Partial]:
    length, batch, _ = node.inputs[0].shape
    state = node.inputs[1].shape[0], batch, node.attributes["hidden_size"]
    return [(length, *state), state, state][: node.outputs]
