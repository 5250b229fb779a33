"""ONNX Runtime's fused operators become standard ones that give what its own kernels give."""

import numpy as np
import pytest

import torch_onnx_legacy
from tests.importing.support import assert_converts, converted, floats, model

X = "float[b, s, 32] x"
SIZES = ((2, 5), (3, 1))


def check(graph, *feeds, opset=11, **weights):
    proto = assert_converts(model(17, graph, **weights), *feeds, opset=opset)
    assert len(proto.opset_import) == 1
    return proto


def int32(values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    "node",
    [
        "y = com.microsoft.Gelu (x)",
        "y = com.microsoft.BiasGelu (x, b)",
        "y = com.microsoft.FastGelu (x, b)",
        "y = com.microsoft.QuickGelu (x)",
        "y = SimplifiedLayerNormalization <epsilon = 0.01> (x, w)",
        "t = Neg (x) u = Exp (t) y = com.microsoft.SkipLayerNormalization <epsilon = 0.01> (x, u, w, b, w)",
        'n, "", "", t = com.microsoft.SkipLayerNormalization (x, x, w, "", b) y = Add (n, t)',
        'n, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, x, w, b) y = Add (n, t)',
        "t = com.microsoft.FusedMatMul <transB = 1, alpha = 0.1> (x, x) "
        "y = com.microsoft.FusedMatMul <transA = 1> (t, x)",
    ],
)
def test_activations_and_norms(node):
    feeds = [{"x": floats(*size, 32)} for size in SIZES]
    check(f"({X}) => (float[b, s, 32] y) {{ {node} }}", *feeds, w=floats(32), b=floats(1, 32)[0])


def test_embeddings_with_their_norm():
    graph = """(int32[b, s] ids, int32[b, s] kinds, int32[b, s] mask) => (float[b, s, 8] y, int32[b] n)
    { y, n = com.microsoft.EmbedLayerNormalization <epsilon = 1e-5> (ids, kinds, words, places, types, w, v, mask) }"""
    feed = {
        "ids": int32([[3, 1, 4], [1, 5, 2]]),
        "kinds": int32([[0, 1, 1]] * 2),
        "mask": int32([[1, 1, 1], [1, 0, 0]]),
    }
    check(graph, feed, words=floats(6, 8), places=floats(5, 8), types=floats(2, 8), w=floats(8), v=floats(1, 8)[0])


@pytest.mark.parametrize(
    ("declared", "mask"),
    [
        ("b", int32([5, 2])),
        ("m", int32([5, 4, 1, 2])),
        ("b, s", int32([[1, 1, 0, 1, 1], [0, 1, 1, 0, 0]])),
        ("b, s, s", (floats(2, 5, 5) > -1).astype(np.int32)),
    ],
)
def test_attention_with_each_kind_of_mask(declared, mask):
    graph = f"""({X}, int32[{declared}] mask) => (float[b, s, 16] y)
    {{ y = com.microsoft.Attention <num_heads = 4, qkv_hidden_sizes = [8, 8, 16]> (x, w, v, mask) }}"""
    check(graph, {"x": floats(2, 5, 32), "mask": mask}, w=floats(32, 32) / 5, v=floats(32))


def test_causal_attention_with_a_cache():
    graph = f"""({X}, float[2, b, 4, p, 4] past) => (float[b, s, 16] y, float[2, b, 4, t, 4] present)
    {{ y, present = com.microsoft.Attention <num_heads = 4, unidirectional = 1, scale = 0.3> (x, w, v, "", past) }}"""
    feeds = [{"x": floats(b, s, 32), "past": floats(2, b, 4, p, 4)} for b, s, p in ((2, 5, 0), (2, 3, 4), (1, 1, 6))]
    check(graph, *feeds, w=floats(32, 48) / 5, v=floats(48))


@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention(causal):
    graph = f"""({X}, float[b, s, 32] k, int32[b, t] mask, float[1, 4, s, t] bias, float[b, 4, p, 8] old)
    => (float[b, s, 32] y, float[b, 4, t, 8] keys, float[b, 4, t, 8] values)
    {{ y, keys, values = com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = {causal}>
       (x, k, x, v, mask, bias, old, old) }}"""
    feeds = [
        {
            "x": floats(b, s, 32),
            "k": floats(b, s, 32, 1)[..., 0],
            "mask": int32([[1, *[row % 2] * (s + 2)] for row in range(b)]),
            "bias": floats(1, 4, s, s + 3),
            "old": floats(b, 4, 3, 8),
        }
        for b, s in SIZES
    ]
    check(graph, *feeds, v=floats(96))


def test_cross_attention_on_cached_keys():
    graph = f"""({X}, float[b, 4, t, 8] k) => (float[b, s, 32] y)
    {{ y = com.microsoft.MultiHeadAttention <num_heads = 4> (x, k, k, v) }}"""
    check(graph, {"x": floats(2, 3, 32), "k": floats(2, 4, 7, 8)}, v=floats(96))


@pytest.mark.parametrize(
    ("attributes", "half"),
    [("interleaved = 0", 4), ("interleaved = 1", 8), ("num_heads = 2, rotary_embedding_dim = 8", 4)],
)
@pytest.mark.parametrize(("declared", "positions"), [("1", [3]), ("b, s", [[0, 2, 5], [7, 1, 1]])])
def test_rotary_embedding(attributes, half, declared, positions):
    graph = f"""({X}, int64[{declared}] at) => (float[b, s, 32] y)
    {{ y = com.microsoft.RotaryEmbedding <{attributes}> (x, at, cos, sin) }}"""
    angles = floats(9, half)
    check(graph, {"x": floats(2, 3, 32), "at": np.array(positions)}, cos=np.cos(angles), sin=np.sin(angles))


@pytest.mark.parametrize("attributes", ["do_rotary = 0", "do_rotary = 1", "local_window_size = 2, softcap = 2.0"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_group_query_attention_over_a_prompt_and_the_next_tokens(attributes, is_packed):
    operands = 'x, "", ""' if is_packed else "q, k, v"
    tables = ", cos, sin" * ("rotary = 1" in attributes)
    graph = f"""(float[b, s, 128] x, float[b, 2, p, 16] old, int32[b] lasts, int32 total)
    => (float[b, s, 64] y, float[b, 2, t, 16] keys, float[b, 2, t, 16] values)
    {{ q, k, v = Split <axis = 2> (x, widths) other = Neg (old)
       y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, {attributes}>
       ({operands}, old, other, lasts, total{tables}) }}"""
    feeds = [
        {
            "x": floats(len(lasts), s, 128),
            "old": floats(len(lasts), 2, p, 16),
            "lasts": int32(lasts),
            "total": int32(s + p),
        }
        for s, p, lasts in ((4, 0, [3, 3]), (1, 4, [4, 2]), (3, 4, [6]))
    ]
    check(graph, *feeds, widths=np.array([64, 32, 32]), cos=np.cos(floats(9, 8)), sin=np.sin(floats(9, 8)))


def quantized_product(bits, depth, zero):
    blocks, generator = -(-depth // 16), np.random.default_rng(0)
    weights = {"w": generator.integers(0, 256, (6, blocks, 2 * bits), np.uint8), "s": floats(6 * blocks) / 2**bits}
    if zero == "packed":
        weights["z"] = generator.integers(0, 256, 6 * -(-blocks * bits // 8), np.uint8)
    elif zero == "float":
        weights["z"] = floats(6 * blocks) + 7
    graph = f"""(float[b, {depth}] x) => (float[b, 6] y) {{ y = com.microsoft.MatMulNBits
    <K = {depth}, N = 6, bits = {bits}, block_size = 16> (x, w, s, {"z" if zero else '""'}, "", v) }}"""
    return model(17, graph, v=floats(6), **weights)


@pytest.mark.parametrize("opset", [9, 11, 21])
@pytest.mark.parametrize(
    ("bits", "depth", "zero"), [(4, 48, None), (4, 48, "packed"), (4, 40, "float"), (8, 32, "packed"), (2, 64, None)]
)
def test_products_with_packed_weights(bits, depth, zero, opset):
    proto = assert_converts(quantized_product(bits, depth, zero), {"x": floats(3, depth)}, opset=opset)
    [weight] = [tensor for tensor in proto.graph.initializer if tensor.name == "w"]
    assert len(weight.raw_data) == 6 * depth // (2 if bits == 4 else 1)


def test_an_option_without_a_form_is_refused():
    original = model(
        17,
        f"({X}) => (float[b, s, 16] y) {{ y = com.microsoft.Attention <num_heads = 4, do_rotary = 1> (x, w) }}",
        w=floats(32, 48),
    )
    with pytest.raises(torch_onnx_legacy.UnsupportedOperatorError, match="rotary") as caught:
        converted(original)
    assert caught.value.operators == ("com.microsoft::Attention",)
