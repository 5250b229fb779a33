"""A small valid node for each ONNX operator that the kernel probe runs."""

from typing import Any, NamedTuple

import numpy
import onnx


class Fixed(NamedTuple):
    """An initializer. Any other operand is the shape of an input full of ones, or None."""

    values: Any


def _ones(*shape: int) -> Fixed:
    return Fixed(numpy.ones(shape))


X = (1, 2, 4, 4)
_UNARY = """Abs Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Det Dropout DynamicQuantizeLinear
Elu Erf Exp Flatten Floor GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid HardSwish Hardmax Identity IsInf
IsNaN LeakyRelu Log LogSoftmax LpNormalization Neg NonZero Not Reciprocal Relu Round Selu Shape Shrink Sigmoid Sign Sin
Sinh Size Softmax Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Trilu Unique"""
_BINARY = "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Or Sub Sum Xor"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_GRID = [Fixed(1), Fixed(0)]

# By operator, or by operator and the opset from which the form holds: operands and attributes.
_NODES: dict[str, tuple[list[Any], dict[str, Any]]] = {
    **{name: ([X], {}) for name in _UNARY.split()},
    **{name: ([X, X], {}) for name in _BINARY.split()},
    **{f"Reduce{name}": ([X], {"axes": [2, 3]}) for name in _REDUCTIONS.split()},
    **{name: ([X], {"kernel_shape": [2, 2]}) for name in ("AveragePool", "MaxPool", "LpPool")},
    **{name: ([X, _ones(2, 2, 1, 1)], {"kernel_shape": [1, 1]}) for name in ("Conv", "ConvTranspose", "ConvInteger")},
    **{name: ([X, X, X], {"axis": 2}) for name in ("Scatter", "ScatterElements")},
    **{name: ([(2, 2), _ones(2, 2)], {}) for name in ("MatMul", "MatMulInteger")},
    **{name: ([X, *_GRID], {}) for name in ("QuantizeLinear", "DequantizeLinear")},
    **{
        name: ([(2, 1, 3), _ones(1, 2 * gates, 3), _ones(1, 2 * gates, 2), _ones(1, 4 * gates)], {"hidden_size": 2})
        for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    },
    "BatchNormalization": ([X, *[_ones(2)] * 4], {}),
    "BitShift": ([X, X], {"direction": "LEFT"}),
    "Cast": ([X], {}),
    "Compress": ([X, (4,)], {"axis": 2}),
    "Concat": ([X, X], {"axis": 1}),
    "ConstantOfShape": ([(2,)], {}),
    "CumSum": ([X, Fixed(1)], {}),
    "DepthToSpace": ([(1, 4, 2, 2)], {"blocksize": 2}),
    "Einsum": ([(2, 2), (2, 2)], {"equation": "ij,jk->ik"}),
    "Expand": ([(1, 2, 1, 1), Fixed(X)], {}),
    "Gather": ([X, Fixed(1)], {"axis": 1}),
    "GatherElements": ([X, X], {"axis": 2}),
    "GatherND": ([(2, 2), (1, 2)], {}),
    "Gemm": ([(2, 2), _ones(2, 2), _ones(2)], {"transB": 1}),
    "InstanceNormalization": ([X, _ones(2), _ones(2)], {"epsilon": 1e-5}),
    "LRN": ([X], {"size": 3}),
    "Mod": ([X, X], {"fmod": 1}),
    "OneHot": ([(2,), Fixed([3]), Fixed([0, 1])], {}),
    "PRelu": ([X, _ones(2, 1, 1)], {}),
    "Pad": ([X], {"pads": [0, 0, 1, 1] * 2}),
    "Pad-11": ([X, Fixed([0, 0, 1, 1] * 2)], {}),
    "Pow": ([X, Fixed(2)], {}),
    "QLinearConv": ([X, *_GRID, _ones(2, 2, 1, 1), *_GRID, *_GRID], {"kernel_shape": [1, 1]}),
    "QLinearMatMul": ([(2, 2), *_GRID, _ones(2, 2), *_GRID, *_GRID], {}),
    "Range": ([(), Fixed(4), Fixed(1)], {}),
    "ReduceSum-13": ([X, Fixed([2, 3])], {}),
    "Reshape": ([X, Fixed([2, 16])], {}),
    "Resize": ([X, Fixed([1, 1, 2, 2])], {"mode": "nearest"}),
    "Resize-11": ([X, Fixed([]), Fixed([1, 1, 2, 2])], {"mode": "nearest"}),
    "ReverseSequence": ([(2, 2), (2,)], {}),
    "ScatterND": ([(2, 2), (1, 2), (1,)], {}),
    "Slice": ([X], {"starts": [0], "ends": [1], "axes": [1]}),
    "Slice-10": ([X, Fixed([0]), Fixed([1]), Fixed([1])], {}),
    "SpaceToDepth": ([X], {"blocksize": 2}),
    "Split": ([X], {"axis": 1, "split": [1, 1]}),
    "Split-13": ([X, Fixed([1, 1])], {"axis": 1}),
    "Squeeze": ([X], {"axes": [0]}),
    "Squeeze-13": ([X, Fixed([0])], {}),
    "Tile": ([X, Fixed([1, 1, 2, 2])], {}),
    "TopK": ([X], {"k": 2}),
    "TopK-10": ([X, Fixed([2])], {}),
    "Transpose": ([X], {"perm": [0, 2, 3, 1]}),
    "Unsqueeze": ([X], {"axes": [0]}),
    "Unsqueeze-13": ([X, Fixed([0])], {}),
    "Upsample": ([X], {"scales": [1.0, 1.0, 2.0, 2.0], "mode": "nearest"}),
    "Upsample-9": ([X, Fixed([1, 1, 2, 2])], {"mode": "nearest"}),
    "Where": ([X, X, X], {}),
}


def example_node(schema: onnx.defs.OpSchema, dtypes: dict[str, str]) -> tuple[list[Any], dict[str, Any]] | None:
    """Operands and attributes, for these dtypes of the type variables. None for an operator that is not probed."""
    keys = [*(f"{schema.name}-{opset}" for opset in range(schema.since_version, 0, -1)), schema.name]
    if (node := next((_NODES[key] for key in keys if key in _NODES), None)) is None or "bfloat16" in dtypes.values():
        return None
    result = numpy.ones(1, dtypes[schema.outputs[0].type_str])
    if schema.name == "Cast":
        return node[0], {"to": onnx.helper.np_dtype_to_tensor_dtype(result.dtype)}
    if schema.name == "ConstantOfShape":
        return node[0], {"value": onnx.numpy_helper.from_array(result)}
    return node
