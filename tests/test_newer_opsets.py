"""Opsets above 20: their own operators where these are exact, and the older forms elsewhere."""

import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
import torch.onnx.ops
from torch import nn

from tests.harness import assert_matches_eager, assert_refused, op_types, randn
from torch_onnx_legacy import InvalidArgumentError, export
from torch_onnx_legacy.options.settings import MAX_OPSET

DECOMPOSED = torch.ops.quantized_decomposed


@pytest.mark.parametrize("opset", range(21, MAX_OPSET + 1))
def test_each_opset_gets_its_ir_version(opset):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.MaxPool2d(2, 3, 1, ceil_mode=True), nn.GroupNorm(2, 4), nn.Flatten())
    proto = assert_matches_eager(model, *randn((2, 2, 7, 7), (3, 2, 9, 8)), opset=opset)
    assert proto.ir_version == onnx.helper.find_min_ir_version_for(proto.opset_import)


def test_what_onnx_runtime_cannot_load_is_refused_or_written_otherwise():
    assert_refused(torch.randn_like, torch.ones(2), opset=22, match="ONNX Runtime lacks above opset 21")
    model, x = lambda x: x.dequantize(), torch.quantize_per_tensor(torch.randn(9), 0.1, 3, torch.quint8)
    assert "DequantizeLinear" in op_types(assert_matches_eager(model, x, opset=27))
    assert "DequantizeLinear" not in op_types(assert_matches_eager(model, x, opset=28))


def hiding(mask, fill):
    """The first query may see no key."""
    return torch.cat([torch.full_like(mask[..., :1, :], fill), mask[..., 1:, :]], -2)


ATTENTIONS = {
    "plain": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, scale=0.3),
    "causal": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "grouped": lambda q, k, v, m: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], m, enable_gqa=True),
    "shared keys": lambda q, k, v, m: F.scaled_dot_product_attention(q, k[:1, :1], v[:1, :1]),
    "no heads": lambda q, k, v, m: F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0], m[:, 0]),
    "padding": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m[:, :, :1] > 0),
    "by query": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m[..., :1] > 0),
    "blind": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, hiding(m, -torch.inf)),
    "least": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, hiding(m, torch.finfo().min)),
    "onnx.ops": lambda q, k, v, m: torch.onnx.ops.attention(q, k, k, m > 0)[0],
}


def attention_inputs(batch, queries, keys):
    return randn((batch, 4, queries, 8), (batch, 4, keys, 8), (batch, 4, keys, 6), (batch, 1, queries, keys))


@pytest.mark.parametrize("opset", [23, MAX_OPSET])
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_is_one_node(case, opset):
    proto = assert_matches_eager(ATTENTIONS[case], attention_inputs(2, 3, 5), attention_inputs(3, 7, 2), opset=opset)
    assert "Attention" in op_types(proto) and "Softmax" not in op_types(proto)


def repeated(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, width).reshape(batch, 2 * heads, length, width)


@pytest.mark.parametrize(
    "mask",
    [
        lambda m: None,
        lambda m: hiding(m, -1) > 0,
        lambda m: hiding(m, -torch.inf)[0, 0],
        lambda m: torch.cat([hiding(m, -1), m, -m, m], 1) > 0,
    ],
)
def test_attention_cuts_and_repeats_its_own_heads(mask):
    def model(q, k, v, m):
        angles = q[..., :4]
        q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x, heads in ((q, 4), (k, 2), (v, 2)))
        q = torch.onnx.ops.rotary_embedding(q, angles.cos(), angles.sin(), interleaved=True)
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask(m)).transpose(1, 2).flatten(2)

    inputs = [randn((n, q, 32), (n, k, 16), (n, k, 12), (n, 1, q, k)) for n, q, k in ((2, 3, 5), (3, 7, 2))]
    types = op_types(assert_matches_eager(model, *inputs, opset=23))
    assert "Attention" in types and types.count("Transpose") <= 1


@pytest.mark.parametrize(
    "model",
    [
        lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, scale=-1.0),
        lambda q, k, v, m: F.scaled_dot_product_attention(q.double(), k.double(), v.double()),
        lambda q, k, v, m: F.scaled_dot_product_attention(q[:, :1], k, v),
        lambda q, k, v, m: F.scaled_dot_product_attention(q[:, :, q[0, 0, :, 0] > 9], k, v),
    ],
)
def test_attention_that_the_operator_would_get_wrong_stays_written_out(model):
    assert "Attention" not in op_types(assert_matches_eager(model, attention_inputs(2, 3, 5), opset=23))


class Llama(nn.RMSNorm):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2))


@pytest.mark.parametrize("model", [nn.RMSNorm(4), nn.RMSNorm([3, 4], 0.1, elementwise_affine=False), Llama(4)])
def test_an_rms_norm_is_one_node(model):
    for weight in model.parameters():
        nn.init.normal_(weight)
    examples = randn((2, 3, 4), (5, 3, 4), (0, 3, 4))
    assert op_types(assert_matches_eager(model, *examples, opset=23)) == ["RMSNormalization"]
    assert "RMSNormalization" not in op_types(
        assert_matches_eager(model, *examples, opset=23, avoid_ops=["RMSNormalization"])
    )


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1),
        lambda x: x * torch.rsqrt(x.pow(2).mean(2) + 0.1),
        lambda x: x * torch.rsqrt(x.pow(4).mean(2, keepdim=True) + 0.1),
        lambda x: x / torch.sqrt(x.sin().pow(2).mean(2, keepdim=True) + 0.1),
    ],
)
def test_what_only_resembles_an_rms_norm_stays(model):
    assert "RMSNormalization" not in op_types(assert_matches_eager(model, torch.randn(3, 3, 3), opset=23))


def rotated(x, angles, halves=lambda x: (x[..., :4], x[..., 4:])):
    first, second = halves(x)
    return x * (angles.cos() * 0.9).unsqueeze(1) + torch.cat([-second, first], -1) * angles.sin().unsqueeze(1)


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        (lambda x: rotated(x, torch.cat([(a := x[:, 0, :, :4] * 2), a], -1)), True),
        (lambda x: rotated(x, torch.cat([(a := x[:1, 0, :, :4] * 2), a], -1), lambda x: x.chunk(2, -1)), True),
        (lambda x: torch.onnx.ops.rotary_embedding(x, x[:, 0, :, :2], x[:, 1, :, :2], rotary_embedding_dim=4), True),
        (lambda x: rotated(x, x[:, 0]), False),
        (lambda x: rotated(x, torch.cat([(a := x[:, 0, :, :4] * 2), a], -1), lambda x: x.chunk(2, -1)[::-1]), False),
        (
            lambda x: rotated(x, torch.cat([(a := x[:, 0, :, :4] * 2), a], -1), lambda x: (x[..., ::2], x[..., 4:])),
            False,
        ),
    ],
)
def test_a_rotary_embedding_is_one_node(model, is_fused):
    examples = randn((2, 3, 5, 8), (3, 3, 2, 8), (2, 3, 0, 8))
    assert ("RotaryEmbedding" in op_types(assert_matches_eager(model, *examples, opset=23))) == is_fused


@pytest.mark.parametrize(
    ("width", "cut", "is_whole"),
    [
        (12, lambda x: (x[..., :8], x[..., 8:]), True),
        (12, lambda x: x.split([8, 4], -1), True),
        (11, lambda x: (x[..., :8], x[..., 8:]), False),
        (12, lambda x: (x[..., :8], x[..., 8:10]), False),
        (12, lambda x: (x[..., 4:], x[..., :4]), False),
        (12, lambda x: (x[..., :8], (x * 2)[..., 8:]), False),
    ],
)
@pytest.mark.parametrize("attends", [False, True])
def test_a_rotary_embedding_of_a_part_takes_the_whole_head(width, cut, is_whole, attends):
    def model(x):
        front, back = cut(x := x.transpose(1, 2))
        y = torch.cat([rotated(front, torch.cat([(a := x[:, 0, :, :4] * 2), a], -1)), back], -1)
        return torch.nn.functional.scaled_dot_product_attention(y, y, x) if attends else y

    proto = assert_matches_eager(model, *randn((2, 5, 3, width), (3, 2, 3, width)), opset=23)
    [node] = [node for node in proto.graph.node if node.op_type == "RotaryEmbedding"]
    assert any(attribute.name == "rotary_embedding_dim" for attribute in node.attribute) == is_whole


def test_the_operators_of_torch_onnx_ops_export_at_old_opsets_too():
    def model(x, cos, sin):
        x = torch.onnx.ops.rotary_embedding(x, cos, sin, interleaved=True)
        return torch.onnx.ops.attention(x, x, x, is_causal=True, softcap=2.0)

    assert_matches_eager(model, randn((2, 3, 5, 4), (2, 5, 2), (2, 5, 2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_cumprod_is_one_node(dtype):
    examples = ((3 * x).to(dtype) for x in randn((2, 5), (3, 9), (2, 0)))
    assert "CumProd" in op_types(assert_matches_eager(lambda x: x.cumprod(-1), *examples, opset=26))


def test_bits_are_read_as_another_dtype():
    def model(x):
        return (x.view(torch.int32) + 1).view(torch.float32), x.half().view(torch.int16)

    assert "BitCast" in op_types(assert_matches_eager(model, *randn((2, 3), (4, 3)), opset=26, rtol=0, atol=0))


class Packed(nn.Module):
    def __init__(self, dequantize, low, high, blocks=2):
        super().__init__()
        self.dequantize, self.ends = dequantize, (low, high)
        self.register_buffer("integers", torch.randint(low, high + 1, (5, 64), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(5, blocks))
        self.register_buffer("zero", torch.randint(low, high + 1, (5, blocks), dtype=torch.int32))

    def forward(self, x):
        return F.linear(x, self.dequantize(self.integers, self.scale, self.zero, *self.ends))


def by_group(*args):
    return DECOMPOSED.dequantize_per_channel_group(*args, torch.int8, 32, torch.float32)


def by_channel(x, scale, zero, *ends):
    return DECOMPOSED.dequantize_per_channel(x, scale[:, 0], zero[:, 0], 0, *ends, torch.int8)


def by_torchao(x, scale, zero, *ends, block=(1, 32)):
    pytest.importorskip("torchao.quantization")
    return torch.ops.torchao.dequantize_affine(x, block, scale, zero, torch.int8, *ends)


def stored_type(proto):
    [node] = [node for node in proto.graph.node if node.op_type == "DequantizeLinear"]
    return onnx.TensorProto.DataType.Name(next(x for x in proto.graph.initializer if x.name == node.input[0]).data_type)


@pytest.mark.parametrize("dequantize", [by_group, by_channel, by_torchao])
@pytest.mark.parametrize(("low", "high", "stored"), [(-8, 7, "INT4"), (0, 15, "UINT4"), (-128, 127, "INT8")])
def test_weights_are_stored_in_the_bits_that_they_need(dequantize, low, high, stored):
    model = Packed(dequantize, low, high)
    assert stored_type(assert_matches_eager(model, torch.randn(2, 3, 64), opset=21, atol=1e-3)) == stored


def test_weights_beyond_their_stated_range_are_never_truncated():
    model, x = Packed(by_group, -8, 7), torch.randn(2, 64)
    program = export(model, x, opset_version=21)
    program.apply_weights({**model.state_dict(), "integers": model.integers + 1})
    with pytest.raises(InvalidArgumentError, match="'integers' must hold whole numbers from -8 to 7"):
        program(x)
    model.integers += 1
    assert stored_type(assert_matches_eager(model, x, opset=21, atol=1e-3)) == "INT8"


def test_blocks_that_the_operator_lacks_are_plain_arithmetic():
    model = Packed(lambda x, scale, zero, *ends: by_torchao(x, scale[0], zero[0], *ends, block=(5, 32)), -8, 7)
    assert_matches_eager(model, torch.randn(2, 64), opset=21, atol=1e-3)


@pytest.mark.parametrize("ends", [(-32768, 32767), (0, 65535), (0, 1023)])
def test_fake_quantizers_have_16_bits(ends):
    model, x = lambda x: torch.fake_quantize_per_tensor_affine(x, 2**-14, 100, *ends), 3 * torch.randn(50)
    assert "QuantizeLinear" in op_types(assert_matches_eager(model, x, opset=21))
    assert_refused(model, x, opset=20, match="Supported from opset 21")
