"""Example nodes in the forms that models have, and in those that `rewrites/fitting` falls back on.

Each is drawn in three *styles*, since tool chains trip on different sizes: odd ones, equal ones that fill their
vectors, and some of 1. The same seed gives the same examples.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import onnx

from torch_onnx_legacy.options.targets import forms

STYLES = ("odd", "equal", "thin")
LAYOUTS = ("x4", "x3", "x2", "x4b", "x3b", "x2b", "x5", "x5b", "x1b", "x1", "x0")
_SINGLE, _USUAL = LAYOUTS[:3], LAYOUTS[:6]


class Data(NamedTuple):
    """An operand that is an input of the file. Any other array is an initializer."""

    array: numpy.ndarray


class Example(NamedTuple):
    op_type: str
    operands: Sequence[Data | numpy.ndarray | None]
    settings: dict[str, Any]
    """Attributes, or fixed inputs where the opset has them as such."""
    outputs: int = 1


class Draw:
    """Random sizes and elements, in one style."""

    def __init__(self, style: str, seed: str) -> None:
        self.style, self._random = style, numpy.random.default_rng(zlib.crc32(f"{style} {seed}".encode()))

    def pick(self, *choices: Any) -> Any:
        return choices[self._random.integers(len(choices))]

    def by_style(self, *choices: Any) -> Any:
        return choices[STYLES.index(self.style)]

    def shape(self, layout: str, long: Sequence[int] = ()) -> list[int]:
        """The axes in `long` are never thin."""
        rank = int(layout[1])
        odd = self._random.permutation([3, 5, 6, 7, 9])[:rank].tolist()
        sizes = [16 if rank < 5 else 4] * rank if self.style == "equal" else odd
        if self.style == "thin" and (free := [axis for axis in range(1, rank) if axis not in long]):
            for axis in (self.pick(*free), self.pick(*free)):
                sizes[axis] = 1
        return [self.by_style(3, 4, 2) if layout.endswith("b") else 1, *sizes[1:]][:rank]

    def fixed(self, shape: Sequence[int], dtype: str = "float32", low: float = -2, high: float = 2) -> numpy.ndarray:
        """On a grid of sixteenths, which float16 holds exactly and on which there are ties."""
        values = numpy.round(self._random.uniform(low, high, shape) * 16) / 16
        return numpy.asarray(values > 0 if dtype == "bool" else values if dtype == "float32" else values * 2, dtype)

    def data(self, shape: Sequence[int], dtype: str = "float32", low: float = -2, high: float = 2) -> Data:
        return Data(self.fixed(shape, dtype, low, high))

    def indices(self, shape: Sequence[int], size: int) -> numpy.ndarray:
        return numpy.asarray(self._random.integers(size, size=shape))


Maker = Callable[..., Example]
_FAMILIES: list[tuple[Maker, list[tuple[Any, ...]]]] = []


def family(*choices: Any) -> Callable[[Maker], Maker]:
    """Registers a function of a `Draw` and one item of each choice. A text is its words, and a tuple is unpacked."""

    def register(make: Maker) -> Maker:
        products = itertools.product(*(c.split() if isinstance(c, str) else c for c in choices))
        unpacked = [sum((x if isinstance(x, tuple) else (x,) for x in items), ()) for items in products]
        _FAMILIES.append((make, unpacked))
        return make

    return register


def examples() -> Iterator[Example]:
    for make, cases in _FAMILIES:
        for case, style in itertools.product(cases, STYLES):
            yield make(Draw(style, repr(case)), *case)


def _axes(layouts: Sequence[str]) -> list[tuple[str, int]]:
    """Each layout with each of its axes that can be long."""
    return [(x, axis) for x in layouts for axis in range(0 if x.endswith("b") else 1, int(x[1]))]


# Elementwise.

_DOMAINS = {
    **dict.fromkeys(("Log", "Sqrt", "Reciprocal"), (0.1, 30)),
    **dict.fromkeys(("Asin", "Acos", "Atanh", "Tan"), (-0.9, 0.9)),
    **dict.fromkeys(("Exp", "Sinh", "Cosh"), (-5, 5)),
    "Acosh": (1.1, 9),
}
_SCALED = {
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu"), ({"alpha": 0.2}, {"alpha": 0.5}, {})),
    "HardSigmoid": ({"alpha": 1 / 6, "beta": 0.5}, {"alpha": 0.5, "beta": 0.25}, {}),
    "Selu": ({"alpha": 1.6732632, "gamma": 1.050701}, {"alpha": 0.5, "gamma": 2.0}, {}),
}
_PLAIN_UNARY = [name for name in forms.UNARY.split() if name not in ("Not", "Cast", "Clip", "IsNaN", "IsInf")]


@family(_PLAIN_UNARY, _SINGLE)
def _unary(draw: Draw, op_type: str, layout: str) -> Example:
    reach = draw.by_style(3, 100, 10)
    x = draw.data(draw.shape(layout, [1]), "float32", *_DOMAINS.get(op_type, (-reach, reach)))
    return Example(op_type, [x], draw.by_style(*_SCALED.get(op_type, [{}] * 3)))


@family([("Not", "bool"), ("Neg", "int64"), ("Abs", "int64"), ("Identity", "int64"), ("Identity", "bool")])
def _unary_of_integers(draw: Draw, op_type: str, dtype: str) -> Example:
    return Example(op_type, [draw.data(draw.shape(draw.by_style(*_SINGLE), [1]), dtype)], {})


@family(_SINGLE)
def _tanh_gelu(draw: Draw, layout: str) -> Example:
    return Example("Gelu", [draw.data(draw.shape(layout, [1]))], {"approximate": "tanh"})


@family([(0, 6), (-0.5, 1), (0, 1), (0.5, math.inf), (-math.inf, 0.5), (0.5, None), (None, 0.5)])
def _clip(draw: Draw, low: float | None, high: float | None) -> Example:
    x = draw.data(draw.shape(draw.by_style(*_SINGLE), [1]), low=-9, high=9)
    return Example("Clip", [x], {name: float(end) for name, end in (("min", low), ("max", high)) if end is not None})


@family(itertools.permutations(("float32", "int64", "int32", "bool"), 2))
@family([("uint8", "float32"), ("float32", "uint8")])
def _cast(draw: Draw, source: str, result: str) -> Example:
    limits = (0, 120) if "uint8" in (source, result) else (-2, 2)
    x = draw.data(draw.shape(draw.by_style(*_SINGLE), [1]), source, *limits)
    return Example("Cast", [x], {"to": onnx.helper.np_dtype_to_tensor_dtype(numpy.dtype(result))})


def _operand(draw: Draw, shape: list[int], code: str, dtype: str, low: float = -2) -> Any:
    """`code` is as in a form: "x=", "w0" or "w1n11"."""
    pattern = "n" * len(shape) if code[1:] == "=" else code[1:].strip("0")
    own = [size if letter == "n" else 1 for letter, size in zip(pattern, shape[len(shape) - len(pattern) :])]
    return (draw.data if code[0] == "x" else draw.fixed)(own, dtype, low)


_SIMPLE = [(layout, pair) for layout in ("x4", "x3") for pair in ("x= x=", "x= w=", "w= x=", "x= w0", "w0 x=")]
_PATTERNS = {
    "x4": "1n11 11n1 111n 1nn1 1n1n 11nn 1111",
    "x3": "1n1 11n",
    "x2": "11",
    "x4b": "1n11 nn11 n1nn 1nnn nnn1",
    "x3b": "nn1 1nn",
    "x2b": "n1",
}
_BROADCASTS = [
    *((layout, f"x= {kind}{p}") for layout, own in _PATTERNS.items() for p in own.split() for kind in "xw"),
    *((layout, f"{kind}{p} x=") for layout in ("x4", "x3") for p in _PATTERNS[layout].split() for kind in "x"),
    *((layout, pair) for layout in _USUAL for pair in ("x= wn", "wn x=")),
    ("x4", "x= wn11"),
    ("x4", "x= wnn"),
    ("x4", "x1nn1 x1n1n"),
    ("x4", "x1nn1 w111n"),
    *((layout, pair) for layout in LAYOUTS[2:7] for pair in ("x= x=", "x= w=", "x= w0")),
]


@family("Add Sub Mul Div", _SIMPLE + _BROADCASTS, ["float32"])
@family("Max Min Equal Less Greater LessOrEqual GreaterOrEqual", [*_SIMPLE, ("x4", "x= x1nn1")], ["float32"])
@family("Add Sub Mul Div Max Min Equal Less Greater", _SIMPLE[:5], ["int64"])
@family("And Or Xor", _SIMPLE[:3], ["bool"])
@family(
    "PRelu", [("x4", "x= wn11"), ("x4", "x= w1"), ("x4b", "x= wn11"), ("x3", "x= wn1"), ("x2", "x= wn")], ["float32"]
)
def _binary(draw: Draw, op_type: str, layout: str, pair: str, dtype: str) -> Example:
    shape, (a, b) = draw.shape(layout, range(5) if set(pair) & set("1n") else [1]), pair.split()
    operands = [_operand(draw, shape, a, dtype), _operand(draw, shape, b, dtype, 0.5 if op_type == "Div" else -2)]
    return Example(op_type, operands, {})


@family(_SINGLE, [2.0, 3.0, -1.0, 0.5, 1.5, "x="])
def _power(draw: Draw, layout: str, exponent: Any) -> Example:
    shape, is_whole = draw.shape(layout, [1]), exponent in (2, 3) or (exponent == "x=" and draw.style == "equal")
    second = draw.data(shape, low=0 if is_whole else -2) if exponent == "x=" else numpy.array(exponent, "float32")
    second = Data(second.array.round()) if exponent == "x=" and is_whole else second
    return Example("Pow", [draw.data(shape, low=-2 if is_whole else 0.5), second], {})


@family(("x4", "x3"), "x= w=", ["x= x=", "x= w0", "w0 x=", "w0 w0"], ["float32"])
@family(["x4"], "x11nn x111n w11nn wnn", ["x= w0", "w0 x="], ["float32"])
@family(["x4"], ["x="], ["x= x=", "x= w0", "w0 x="], ["int64"])
def _where(draw: Draw, layout: str, condition: str, pair: str, dtype: str) -> Example:
    shape = draw.shape(layout, range(4))
    condition = "x=" if "x" not in condition + pair else condition
    choices = [_operand(draw, shape, code, dtype) for code in pair.split()]
    return Example("Where", [_operand(draw, shape, condition, "bool"), *choices], {})


# Along axes.

_SUBSETS = [("x4", [2, 3]), ("x4", [1, 2, 3]), ("x4", [1, 2]), ("x3", [1, 2]), ("x4b", [2, 3])]
_LAST = [("x4b", 3), ("x3b", 2), ("x2b", 1)]


@family("ReduceSum ReduceMean ReduceMax", [*_axes(_SINGLE), *_SUBSETS, *_LAST, ("x4b", 1)], (1, 0))
@family("ReduceMin ReduceL2 ReduceProd", [*_axes(["x4"]), ("x2", 1), ("x3", 2)], [1])
def _reduce(draw: Draw, op_type: str, layout: str, axes: Any, keepdims: int) -> Example:
    axes, limits = axes if isinstance(axes, list) else [axes], (0.5, 1.5) if op_type == "ReduceProd" else (-2, 2)
    x = draw.data(draw.shape(layout, axes), "float32", *limits)
    return Example(op_type, [x], {"axes": axes, "keepdims": keepdims})


@family("Softmax LogSoftmax", [*_axes(_SINGLE), *_LAST, ("x4b", 1)])
def _softmax(draw: Draw, op_type: str, layout: str, axis: int) -> Example:
    x = draw.data(draw.shape(layout, [axis]), low=-6, high=6)
    if op_type == "Softmax":  # As a mask does.
        x.array[(slice(None),) * axis + (1,)] = draw.by_style(-math.inf, -1e4, -1e4)
    return Example(op_type, [x], {"axis": axis})


@family("ArgMax ArgMin", _axes(_SINGLE), (1, 0))
def _arg_extreme(draw: Draw, op_type: str, layout: str, axis: int, keepdims: int) -> Example:
    x = draw.data(draw.shape(layout, [axis]), low=-0.2, high=0.2)
    return Example(op_type, [x], {"axis": axis, "keepdims": keepdims})


@family([("x4", 1), ("x4", 3), ("x3", 1), ("x3", 2), ("x2", 1)], (1, 0))
def _top_k(draw: Draw, layout: str, axis: int, largest: int) -> Example:
    x = draw.data(draw.shape(layout, [axis]), low=-0.5, high=0.5)
    return Example("TopK", [x], {"K": [draw.by_style(3, 5, 1)], "axis": axis, "largest": largest}, 2)


@family([("x4", 3), ("x3", 1), ("x3", 2), ("x2", 1)], "float32 int64")
def _running_sum(draw: Draw, layout: str, axis: int, dtype: str) -> Example:
    return Example("CumSum", [draw.data(draw.shape(layout, [axis]), dtype)], {"axis": axis})


@family(_axes(LAYOUTS[:7]), "xx", ["float32"])
@family(_axes(_SINGLE), "wx", ["float32"])
@family(_axes(["x4"]), "xx", "int64 bool")
def _concat(draw: Draw, layout: str, axis: int, kinds: str, dtype: str) -> Example:
    shape, kinds = draw.shape(layout), draw.by_style(kinds, kinds[::-1], kinds + "x")
    shapes = [[*shape[:axis], draw.by_style(index + 2, 16, 1), *shape[axis + 1 :]] for index in range(len(kinds))]
    operands = [(draw.data if kind == "x" else draw.fixed)(own, dtype) for kind, own in zip(kinds, shapes)]
    return Example("Concat", operands, {"axis": axis})


@family(_axes(_USUAL))
def _split(draw: Draw, layout: str, axis: int) -> Example:
    shape, sizes = draw.shape(layout), draw.by_style([2, 5], [8, 8], [1, 3, 1])
    shape[axis] = sum(sizes)
    return Example("Split", [draw.data(shape)], {"axis": axis, "split": sizes}, len(sizes))


@family(_axes(LAYOUTS[:7]), (1, 1.0), ["float32"])
@family(_axes(_SINGLE), (2, -1), ["float32"])
@family(_axes(["x4"]), [1], "int64 bool")
def _slice(draw: Draw, layout: str, axis: int, step: float, dtype: str) -> Example:
    """A step that is a float stands for bounds that count from the end."""
    shape, end = draw.shape(layout), 2**63 - 1
    shape[axis] = draw.by_style(7, 16, 4)
    bounds = (
        draw.by_style((1, end), (0, 8), (2, 3)) if type(step) is int else draw.by_style((-3, end), (0, -1), (-3, -1))
    )
    bounds = draw.by_style((-1, -end), (9, 2), (-1, -end)) if step < 0 else bounds
    settings = {"starts": [bounds[0]], "ends": [bounds[1]], "axes": [axis]}
    return Example("Slice", [draw.data(shape, dtype)], settings | ({} if step == 1 else {"steps": [int(step)]}))


@family(_axes(_SINGLE), (0, 1), ["float32"])
@family([("x4b", 0), ("x3b", 0), ("x3b", 1), ("x5b", 0), ("x5", 4)], [0], ["float32"])
@family([("x2", 1), ("x4", 3)], [1], "int64 bool")
def _gather_fixed(draw: Draw, layout: str, axis: int, rank: int, dtype: str) -> Example:
    shape = draw.shape(layout, [axis])
    indices = draw.indices([draw.by_style(4, 32, 1)] * rank, shape[axis])
    return Example("Gather", [draw.data(shape, dtype), indices], {"axis": axis})


@family(("x2", "x3", "x2b", "x1b"), (4, 50), "w x", "int64 int32")
def _look_up(draw: Draw, layout: str, rows: int, kind: str, dtype: str) -> Example:
    table = (draw.data if kind == "x" else draw.fixed)([rows, draw.by_style(5, 16, 1)])
    return Example("Gather", [table, Data(draw.indices(draw.shape(layout, [1]), rows).astype(dtype))], {})


@family(_axes(_SINGLE), "x w")
def _gather_elements(draw: Draw, layout: str, axis: int, kind: str) -> Example:
    shape = draw.shape(layout, [axis])
    indices = draw.indices([*shape[:axis], draw.by_style(2, 32, 1), *shape[axis + 1 :]], shape[axis])
    return Example("GatherElements", [draw.data(shape), Data(indices) if kind == "x" else indices], {"axis": axis})


@family([("x4", 1), ("x4", 2), ("x3", 1), ("x3", 2), ("x2", 1), ("x4b", 2)], "constant", (0, -1.5))
@family([("x4", 2), ("x3", 2), ("x4b", 2)], "reflect edge", [0])
@family([("x4", 3)], "constant reflect edge", [0])
def _pad(draw: Draw, layout: str, first: int, mode: str, fill: float) -> Example:
    rank = int(layout[1])
    before, after = ([0] * first + [draw.pick(0, 1, 2) for _ in range(first, rank)] for _ in range(2))
    before[first], after[first] = draw.by_style((1, 2), (2, 0), (0, 1))
    settings = {"pads": before + after, "mode": mode} | ({"constant_value": float(fill)} if fill else {})
    return Example("Pad", [draw.data(draw.shape(layout, range(2, 4)))], settings)


# Layout.

_RESHAPED = LAYOUTS[:-2]


@family(_RESHAPED, _RESHAPED, ["float32"])
@family(_SINGLE, _SINGLE, "int64 bool")
def _reshape(draw: Draw, source: str, result: str, dtype: str) -> Example:
    def shape(layout: str) -> list[int]:
        sizes, free = [1] * int(layout[1]), range(0 if layout.endswith("b") else 1, int(layout[1]))
        for index, factor in enumerate(draw.by_style((3, 5, 2, 3, 7), (4, 4, 4, 4, 4, 4), (2, 12))):
            sizes[draw.pick(*free) if index else free[0]] *= factor
        return sizes

    return Example("Reshape", [draw.data(shape(source), dtype)], {"shape": shape(result)})


@family((4, 2), (0, 1), (1, -1))
def _reshape_a_number(draw: Draw, rank: int, least: int, direction: int) -> Example:
    source, result = [[1] * rank, [1] * least][::direction]
    return Example("Reshape", [draw.data(source, low=1)], {"shape": numpy.array(result, "int64")})


@family([("x4", 1), ("x4b", 1), ("x3", 1)])
def _flatten(draw: Draw, layout: str, axis: int) -> Example:
    return Example("Flatten", [draw.data(draw.shape(layout, [1]))], {"axis": axis})


@family([(x, list(p)) for x in ("x4", "x3") for p in itertools.permutations(range(int(x[1]))) if not p[0]][1:])
@family([("x4b", [0, 2, 1, 3]), ("x4b", [0, 1, 3, 2]), ("x4b", [0, 2, 3, 1]), ("x4b", [0, 3, 1, 2])])
@family([("x3b", [0, 2, 1]), ("x3b", [1, 0, 2]), ("x2b", [1, 0])])
def _transpose(draw: Draw, layout: str, order: list[int]) -> Example:
    return Example("Transpose", [draw.data(draw.shape(layout, [1]))], {"perm": order})


@family("Expand Tile", [*_axes(_SINGLE), ("x4", 0)], ["float32"])
@family("Expand", _axes(["x4"]), "int64 bool")
def _repeat(draw: Draw, op_type: str, layout: str, axis: int, dtype: str) -> Example:
    shape, count = draw.shape(layout), draw.by_style(3, 16, 2)
    if op_type == "Tile":
        return Example(op_type, [draw.data(shape)], {"repeats": [count if i == axis else 1 for i in range(len(shape))]})
    x = draw.data([*shape[:axis], 1, *shape[axis + 1 :]], dtype)
    return Example(op_type, [x], {"shape": [*shape[:axis], count, *shape[axis + 1 :]]})


@family("x4 x4b", "CRD DCR")
def _depth_to_space(draw: Draw, layout: str, mode: str) -> Example:
    (batch, channels, *image), block = draw.shape(layout), draw.by_style(3, 2, 2)
    return Example(
        "DepthToSpace", [draw.data([batch, channels * block**2, *image])], {"blocksize": block, "mode": mode}
    )


# Layers.


@family([(x, second) for x in _USUAL for second in ("w2", x)], [False])
@family([("x4", "w4"), ("x3", "w3"), ("w4", "x4"), ("w2", "x4"), ("w2", "x3")], [False])
@family([("x4", "x4"), ("x4", "w4")], [True])
def _matmul(draw: Draw, first: str, second: str, broadcasts: bool) -> Example:
    *stack, rows, inner = draw.shape(max(first, second, key=lambda x: x[1:]).replace("w", "x"), [1])
    inner = draw.by_style(3, 4, 2) if second == "x2b" else 1 if second == "x2" else inner
    sides = (
        (first, [*stack, rows, inner]),
        (second, [*([1, 1] if broadcasts else stack), inner, draw.by_style(4, 16, 1)]),
    )
    return Example("MatMul", [(draw.data if x[0] == "x" else draw.fixed)(own[-int(x[1]) :]) for x, own in sides], {})


@family("x2 x2b", (0, 1), (False, True))
def _gemm(draw: Draw, layout: str, is_transposed: int, has_bias: bool) -> Example:
    shape, count = draw.shape(layout, [1]), draw.by_style(4, 16, 1)
    weight = draw.fixed([shape[1], count][:: -1 if is_transposed else 1])
    return Example("Gemm", [draw.data(shape), weight, *[draw.fixed([count])] * has_bias], {"transB": is_transposed})


def _window(draw: Draw, layout: str, words: str) -> tuple[list[int], dict[str, Any]]:
    """The sizes of an image, and the attributes of a window that `words` describe."""
    count = int(layout[1]) - 2
    kernel = draw.by_style([3, 5, 3], [3, 3, 3], [1, 2, 1] if "padded" not in words else [2, 3, 2])[:count]
    kernel = draw.by_style([9, 13], [16, 16], [31, 3])[:count] if "large" in words else kernel
    strides = (kernel if draw.style == "equal" else [2, 1, 2]) if "strided" in words else [1] * 3
    dilations = [draw.by_style(2, 3, 6) if "dilated" in words else 1] * count
    before = [size // 2 * ("padded" in words) for size in kernel]
    after = [pad + draw.by_style(1, -1, -1) for pad in before] if "uneven" in words else before
    image = [size * step + draw.pick(1, 2, 4, 5) for size, step in zip(kernel, dilations)]
    image = [size - 1 for size in kernel] if "overhanging" in words else image
    return image, {"kernel_shape": kernel, "strides": strides[:count], "pads": before + after, "dilations": dilations}


def _any_of(words: str) -> list[str]:
    options = [("", word) for word in words.split()]
    return [" ".join(chosen) for chosen in itertools.product(*options)]


@family(["Conv"], ["x4"], "dense depthwise grouped", _any_of("padded strided dilated") + _any_of("large strided")[2:])
@family(["Conv"], ["x4"], "dense depthwise", ["padded uneven", "padded uneven strided", "large padded"])
@family(["Conv"], "x4b x3", "dense depthwise grouped", ["padded", "padded strided", "padded dilated"])
@family(["Conv"], "x5 x3b", "dense", ["padded", "padded strided"])
@family(["ConvTranspose"], ["x4"], "dense depthwise grouped", ["", "strided", "padded strided", "large padded strided"])
@family(["ConvTranspose"], "x4 x4b x3", "dense", ["padded strided", "padded strided extra"])
def _convolution(draw: Draw, op_type: str, layout: str, grouping: str, words: str) -> Example:
    image, settings = _window(draw, layout, words)
    each = {"dense": (3, 16, 1), "depthwise": (1, 1, 1), "grouped": (2, 4, 1)}[grouping]
    groups = 1 if grouping == "dense" else draw.by_style(3, 16 if grouping == "depthwise" else 4, 2)
    inputs, outputs = draw.by_style(*each), 1 if grouping == "depthwise" else draw.by_style(5, 4, 2)
    channels = [outputs * groups, inputs] if op_type == "Conv" else [inputs * groups, outputs]
    operands = [
        draw.data([draw.shape(layout)[0], inputs * groups, *image]),
        draw.fixed(channels + settings["kernel_shape"]),
    ]
    settings |= {"output_padding": [stride - 1 for stride in settings["strides"]]} if "extra" in words else {}
    bias = [draw.fixed([outputs * groups])] * (draw.style != "thin")
    return Example(op_type, operands + bias, settings | {"group": groups})


_POOLS = [*_any_of("padded strided large"), "padded uneven", "padded uneven strided"]


@family("MaxPool AveragePool", ["x4"], _POOLS)
@family("MaxPool AveragePool", "x4b x3 x5", ["strided", "padded strided"])
@family("AveragePool", "x4 x4b", ["padded counting", "padded strided counting"])
@family("MaxPool AveragePool", ["x4"], ["padded overhanging", "large padded overhanging"])
@family("AveragePool", ["x4"], ["padded overhanging counting"])
@family("MaxPool", ["x4"], ["dilated"])
def _pool(draw: Draw, op_type: str, layout: str, words: str) -> Example:
    image, settings = _window(draw, layout, words)
    if "dilated" not in words:
        del settings["dilations"]
    settings |= {"count_include_pad": int("counting" in words)} if op_type == "AveragePool" else {}
    return Example(op_type, [draw.data([*draw.shape(layout)[:2], *image], high=0.5)], settings)


@family("GlobalAveragePool GlobalMaxPool", "x4 x4b x3")
def _global_pool(draw: Draw, op_type: str, layout: str) -> Example:
    shape = draw.shape(layout)
    return Example(op_type, [draw.data([*shape[:-1], draw.by_style(5, 56, 1)], high=0.5)], {})


@family([("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")], "x4 x4b", (2, 3, 1.5, 0.5))
@family([("cubic", "half_pixel"), ("cubic", "align_corners")], ["x4"], (2, 1.5, 0.5))
def _resize(draw: Draw, mode: str, coordinates: str, layout: str, factor: float) -> Example:
    shape = [*draw.shape(layout)[:2], *draw.by_style([6, 10], [16, 16], [2, 4])]
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates}
    settings |= {"nearest_mode": "floor"} if mode == "nearest" else {}
    sizes = [*shape[:2], *(int(size * factor) for size in shape[2:])]
    extent = {"sizes": sizes} if factor % 1 else {"scales": [1.0, 1.0, float(factor), float(factor)]}
    return Example("Resize", [draw.data(shape)], settings | extent)


@family("bilinear nearest", "zeros border reflection", (0, 1))
def _grid_sample(draw: Draw, mode: str, padding: str, align: int) -> Example:
    grid = Data(draw.fixed([1, *draw.shape("x3")[1:], 2], low=-1.5, high=1.5) + numpy.float32(1 / 256))
    settings = {"mode": mode, "padding_mode": padding, "align_corners": align}
    return Example("GridSample", [draw.data(draw.shape("x4", [2, 3])), grid], settings)


@family([("BatchNormalization", 4)], _USUAL)
@family([("InstanceNormalization", 2)], "x4 x3 x4b x3b")
def _normalization(draw: Draw, op_type: str, vectors: int, layout: str) -> Example:
    shape = draw.shape(layout, [2])
    statistics = [draw.fixed([shape[1]], low=0.5) for _ in range(vectors)]
    return Example(op_type, [draw.data(shape), *statistics], {"epsilon": draw.by_style(0.5, 1e-5, 1e-3)})


@family(_USUAL, (1, 2))
def _layer_norm(draw: Draw, layout: str, vectors: int) -> Example:
    shape = draw.shape(layout, [int(layout[1]) - 1])
    operands = [draw.data(shape), *(draw.fixed(shape[-1:]) for _ in range(vectors))]
    return Example("LayerNormalization", operands, {"axis": -1, "epsilon": draw.by_style(0.5, 1e-5, 1e-3)})


@family([("LSTM", 4, 2), ("GRU", 3, 1)], (1, 2), (False, True))
def _recurrent(draw: Draw, op_type: str, gates: int, states: int, directions: int, has_state: bool) -> Example:
    steps, features, hidden = draw.by_style((5, 3, 6), (16, 16, 16), (2, 4, 8))
    shapes = (
        [directions, gates * hidden, features],
        [directions, gates * hidden, hidden],
        [directions, 2 * gates * hidden],
    )
    operands = [draw.data([steps, 1, features]), *(draw.fixed(shape, low=-0.4, high=0.4) for shape in shapes)]
    operands += [None, *(draw.data([directions, 1, hidden]) for _ in range(states))] * has_state
    settings = {"hidden_size": hidden} | ({"direction": "bidirectional"} if directions == 2 else {})
    return Example(op_type, operands, settings | ({"linear_before_reset": 1} if op_type == "GRU" else {}), 1 + states)
