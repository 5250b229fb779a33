"""Operators whose form or meaning changed between opsets, down and up."""

import importlib
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from tests.importing.support import assert_converts, assert_same, converted, floats, model, op_types, results
from torch_onnx_legacy import UnsupportedOperatorError

IMAGES = [{"x": floats(2, 4, 6, 7)}, {"x": floats(1, 4, 9, 12)}]
WEIGHTS = {
    "scales": np.float32([1, 1, 1.5, 0.6]),
    "doubles": np.float32([1, 1, 2, 2]),
    "sizes": np.array([5, 11]),
    "last": np.array([-1]),
    "three": np.array(3),
    "pads": np.array([2, 3]),
    "cuts": np.array([0, 0, -1, 2, 0, 0, 1, -2]),
    "kernel": floats(3, 4, 2, 3),
    "gain": floats(4),
    "shift": floats(4, 1)[:, 0] ** 2,
    "none": np.float32([]),
}


def on_images(opset, nodes, rank=4):
    used = {name: x for name, x in WEIGHTS.items() if re.search(rf"\b{name}\b[,)]", nodes)}
    return model(opset, f"(float[n, 4, h, w] x) => (float[{', '.join('?' * rank)}] y) {{ {nodes} }}", **used)


@pytest.mark.parametrize("opset", [9, 11, 21])
@pytest.mark.parametrize(
    "nodes",
    [
        'y = Resize <mode = "linear"> (x, "", scales)',
        'y = Resize <mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5> (x, "", scales)',
        'y = Resize <mode = "linear", antialias = 1, axes = [2, 3]> (x, "", "", sizes)',
        'y = Resize <axes = [3, 2], keep_aspect_ratio_policy = "not_larger"> (x, "", "", sizes)',
        'y = Resize <axes = [2, 3], mode = "linear", coordinate_transformation_mode = "align_corners"> '
        '(x, "", "", sizes)',
        'y = Resize <mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric"> (x, "", scales)',
        'y = Pad <mode = "wrap"> (x, pads, "", last)',
        'y = Pad <mode = "reflect"> (x, cuts)',
        "y = Pad (x, cuts)",
        "y = MaxPool <kernel_shape = [2, 3], strides = [3, 2], pads = [1, 0, 1, 1], ceil_mode = 1> (x)",
        "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, "
        "count_include_pad = 1> (x)",
        "y = AveragePool <kernel_shape = [2, 2], dilations = [2, 3], pads = [1, 0, 1, 0]> (x)",
        "y = LpPool <kernel_shape = [2, 2], dilations = [2, 1], p = 3> (x)",
        'y = Conv <auto_pad = "SAME_LOWER"> (x, kernel)',
        'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, kernel)',
        "y = Hardmax <axis = 1> (x)",
        "y = GroupNormalization <num_groups = 2> (x, gain, shift)",
        "y = BatchNormalization <momentum = 0.8> (x, gain, gain, gain, shift)",
        "y = CumSum <reverse = 1, exclusive = 1> (x, three)",
        'y = Einsum <equation = "bchw,bdhw->bcdw"> (x, x)',
        "i = ArgMin <axis = -1, select_last_index = 1> (x) y = GatherElements <axis = -1> (x, i)",
        "i = ArgMax <axis = -1> (x) j = Neg (i) y = ScatterElements <axis = -1> (x, j, k) k = ReduceL1 (x, last)",
        "t = Transpose <perm = [0, 2, 3, 1]> (x) a, b = Split <axis = 3, num_outputs = 2> (t) "
        'y = GridSample <padding_mode = "border"> (x, a)',
    ],
)
def test_layers_on_images_of_any_size(nodes, opset):
    assert_converts(on_images(21, nodes), *IMAGES, opset=opset)


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("own", "nodes"),
    [
        (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 3.0], mode = "linear"> (x)'),
        (9, "y = Upsample (x, doubles)"),
        (10, "y = Resize (x, scales)"),
        (11, 'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, none, doubles)'),
        (9, "y = Slice <starts = [1], ends = [-1], axes = [3]> (x)"),
        (9, "y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5> (x)"),
        (9, "y, i = TopK <k = 2> (x)"),
        (9, "v, i = TopK <k = 2> (x) w = Neg (v) y = Scatter <axis = 3> (x, i, w)"),
        (9, "y = Dropout <ratio = 0.3> (x)"),
        (11, "y = LogSoftmax <axis = 2> (x)"),
        (7, "y = BatchNormalization <spatial = 1> (x, gain, gain, gain, shift)"),
    ],
)
def test_old_files_go_up(own, nodes, opset):
    assert_converts(on_images(own, nodes), *IMAGES, opset=opset)


def test_the_broadcasting_of_opset_6():
    proto = converted(on_images(6, "t = Add <broadcast = 1, axis = 1> (x, gain) y = PRelu (t, shift)"))
    total = IMAGES[0]["x"] + WEIGHTS["gain"][:, None, None]
    assert_same(results(proto, IMAGES[0]), [np.where(total < 0, total * WEIGHTS["shift"][:, None, None], total)])


@pytest.mark.parametrize(
    ("avoided", "nodes"),
    [
        ("Resize", 'y = Resize <mode = "cubic"> (x, "", scales)'),
        ("Pad", "y = Pad (x, cuts)"),
        (
            "GatherND",
            "i = ArgMax <axis = 3> (x) t = Transpose <perm = [0, 1, 3, 2]> (x) y = GatherND <batch_dims = 2> (t, i)",
        ),
        (
            "ScatterND",
            "i = Constant <value = int64[1, 1, 1] {-1}> () r = GatherND (x, i) s = Neg (r) y = ScatterND (x, i, s)",
        ),
        ("Einsum", 'y = Einsum <equation = "...hw,...kw"> (x, x)'),
    ],
)
def test_an_operator_that_the_file_may_not_have(avoided, nodes):
    assert avoided not in op_types(assert_converts(on_images(21, nodes), *IMAGES, opset=18, avoid_ops=[avoided]))


@pytest.mark.parametrize("reduction", ["add", "mul", "max"])
def test_scattering_combines_what_meets(reduction):
    graph = f"""(float[n, 3, 2] x, int64[k, 2] at, float[k, 2] new) => (float[n, 3, 2] y)
    {{ y = ScatterND <reduction = "{reduction}"> (x, at, new) }}"""
    at = np.array([[0, 1], [-1, -1], [0, 1], [3, 2], [0, -2]])
    assert_converts(model(18, graph), {"x": floats(4, 3, 2), "at": at, "new": floats(5, 2)}, by_reference=True)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = STFT (x, three, w)",
        "t = DFT <axis = 1> (x) u = DFT <axis = 1, inverse = 1> (t) y = Unsqueeze (u, last)",
    ],
)
def test_fourier_transforms_of_any_length(nodes):
    graph = f"(float[b, n, 1] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}"
    original = model(17, graph, w=floats(8), three=3, last=[-1])
    assert_converts(original, {"x": floats(2, 20, 1)}, {"x": floats(1, 13, 1)}, by_reference=True)


def test_an_operator_without_a_rule_is_built_from_its_function_body():
    graph = """(float[b, 4, s, 8] q, float[b, 2, s, 8] k) => (float[b, 4, s, 8] y)
    { a = Attention <is_causal = 1> (q, k, k) y = RMSNormalization (a, w) }"""
    feeds = [{"q": floats(b, 4, s, 8), "k": floats(b, 2, s, 8)} for b, s in ((2, 3), (1, 6))]
    original = model(23, graph, w=floats(8))
    assert_converts(original, *feeds)
    assert op_types(assert_converts(original, *feeds, opset=24)) == ["Attention", "RMSNormalization"]


NARROW = {"int4": (-8, 8), "uint4": (0, 16), "int8": (-128, 128), "float8_e4m3fn": (-9, 9), "float4_e2m1fn": (-4, 4)}


@pytest.mark.parametrize("opset", [9, 11, 13, 23])
@pytest.mark.parametrize(("attributes", "shape"), [("axis = 0", (5,)), ("axis = 1, block_size = 4", (5, 2))])
@pytest.mark.parametrize("name", NARROW)
def test_quantized_weights_stay_small(name, attributes, shape, opset):
    if (name, opset) == ("float4_e2m1fn", 23) or (name.startswith("float8") and opset == 23 and len(shape) > 1):
        opset = 18  # ONNX Runtime has no such kernel.
    dtype, generator = getattr(ml_dtypes, name, name), np.random.default_rng(0)
    codes, zero = generator.integers(*NARROW[name], (5, 7)), generator.integers(*NARROW[name], shape) * ("int" in name)
    graph = f"(float[n, 5] x) => (float[n, 7] y) {{ d = DequantizeLinear <{attributes}> (w, s, z) y = MatMul (x, d) }}"
    original = model(23, graph, w=codes.astype(dtype), z=zero.astype(dtype), s=floats(*shape) / 100)
    proto = assert_converts(original, {"x": floats(3, 5)}, opset=opset, by_reference=True)
    assert next(len(x.raw_data) for x in proto.graph.initializer if x.name == "w") <= 2 * codes.size


@pytest.mark.parametrize("opset", [9, 11, 21])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.uint8, np.int16])
@pytest.mark.parametrize("shape", [(), (4,)])
def test_quantized_activations_round_and_saturate_alike(shape, dtype, opset):
    graph = "(float[n, 4] x) => (float[n, 4] y) { q = QuantizeLinear (x, s, z) y = DequantizeLinear (q, s, z) }"
    original = model(21, graph, s=np.full(shape, 0.5, np.float32), z=np.full(shape, 3).astype(dtype))
    x = np.float32([[0.25, 0.75, -0.25, 1.25], [1e6, -1e6, 0.3, -7.1]])
    assert_converts(original, {"x": x}, opset=opset)


def test_rounding_to_float8_needs_opset_19():
    graph = "(float[4] x) => (float[4] y) { t = Cast <to = 17> (x) y = Cast <to = 1> (t) }"
    with pytest.raises(UnsupportedOperatorError, match=r"(?s)float8_e4m3fn.*opset_version=19"):
        converted(model(21, graph))
    assert_converts(model(21, graph), {"x": np.float32([0.3, 1000, -1000, 17])}, opset=19)


@pytest.mark.parametrize(
    "module",
    "batch_normalization bitshift bitwisexor col2im cumprod deformconv gathernd gemm gru mod onehot resize roialign "
    "scatterelements softmax_cross_entropy_loss tensorscatter".split(),
)
def test_onnxs_own_node_tests(module):
    """Importing a module makes its cases. Small operands become initializers, as in real files."""
    count = len(node_cases._NodeTestCases)
    importlib.import_module(f"{node_cases.__name__}.{module}")
    cases = [case for case in node_cases._NodeTestCases[count:] if "expanded" not in case.name]
    plain = [case for case in cases if all(np.asarray(x).dtype.kind in "biuf" for x in case.data_sets[0][0])]
    assert plain
    for case in plain:
        original, [(inputs, outputs)] = case.model, case.data_sets
        feeds = {declared.name: np.asarray(x) for declared, x in zip(original.graph.input, inputs)}
        for name in [name for name, x in list(feeds.items())[1:] if x.dtype == np.int64 or x.size == 1]:
            original.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        proto = converted(original, keep_initializers_as_inputs=False)
        assert_same(results(proto, feeds), [np.asarray(x) for x in outputs], 1e-3)
