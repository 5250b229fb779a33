"""`avoid_ops`: an operator is rewritten exactly or refused, and is never in the file."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_onnx_legacy
from tests.harness import assert_matches_eager, assert_refused, export, op_types, randn, run

EXTREMES = [0.0, 1e-20, 1e-4, 0.5, 1.0, 2.5, 3.0, 17.0, 90.0, 1e4, 1e30, math.inf]
POINTS = torch.tensor([*EXTREMES, *(-x for x in EXTREMES), math.nan])
ELEMENTWISE = {
    "Softplus": F.softplus,
    "HardSigmoid": F.hardsigmoid,
    "HardSwish HardSigmoid": F.hardswish,
    "Erf": torch.erf,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Sigmoid Exp": torch.sigmoid,
    "Mish Softplus Tanh": F.mish,
    "Neg": torch.neg,
    "Neg Mul": torch.neg,
    "Abs": torch.abs,
    "Relu": torch.relu,
    "Relu Clip Max": torch.relu,
    "Clip": F.relu6,
    "Clip Max Min Where": F.relu6,
    "Max Min": lambda x: torch.maximum(x, x.flip(0)) + torch.minimum(x, x.roll(1)),
    "LeakyRelu": F.leaky_relu,
    "PRelu": lambda x: F.prelu(x, torch.tensor([-1.5])),
    "Elu": F.elu,
    "Selu Elu": F.selu,
    "Celu": lambda x: F.celu(x, 2.0),
    "Reciprocal": torch.reciprocal,
    "Reciprocal Div": torch.reciprocal,
    "Div": lambda x: x / 3 + 2 / x,
    "Sub": lambda x: 2 - x,
    "Add": lambda x: x + 2,
    "Sqrt": torch.sqrt,
    "Pow": lambda x: (x**2, x**5, x**-3, x**1.7, 3**x),
    "Where": lambda x: (
        torch.where(x > 0, x, x.flip(0)),
        x.masked_fill(x < 1, -math.inf),
        torch.where(x > 0, 2.0, 3.0),
    ),
    "Where GatherElements": lambda x: torch.where(x > 0, x, x.flip(0)),
    "Floor Ceil Round": lambda x: (x.floor(), x.ceil(), x.round()),
    "Equal Greater GreaterOrEqual IsNaN IsInf": lambda x: (x == x.abs(), x > 1, x >= 1, x.isnan(), x.isinf()),
    "And Or Xor Not": lambda x: ((x > 0) & (x < 2), (x > 3) | (x < 0), (x > 0) ^ (x < 2), ~(x > 0)),
}


def assigned(x):
    x = x.clone()
    x[:, 1:3] = 0
    x[1::2, :, -5::2] = x[1::2, :, :1] * 2
    x[:, [3, 0]] = x[:, :2] + 1
    return x


def trained(*layers):
    model = nn.Sequential(*layers)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return model


# On [batch, 4, length].
SHAPED = {
    "Expand": lambda x: (x[:, :1].expand(-1, 5, -1), x[:1, :, :1].expand_as(x), (x[:1] > 0).expand_as(x)),
    "Expand ConstantOfShape": lambda x: (x[0, :, 0, None].expand(x.shape[0], 4, 3), torch.ones_like(x)),
    "Expand Tile": lambda x: (x.sum() + torch.ones(40, 40), x.repeat(2, 1, 3)),
    "ConstantOfShape": torch.zeros_like,
    "Tile": lambda x: x.repeat(x.shape[0], 1, 2),
    "Range": lambda x: torch.arange(2, x.shape[2]),
    "Range CumSum": lambda x: (torch.arange(x.shape[2]), x.cumsum(1)),
    "Trilu Where": lambda x: x.triu(1),
    "Einsum": lambda x: torch.einsum("bcl,bdl->bcd", x, x),
    "LayerNormalization": lambda x: F.layer_norm(x.mT, [4], torch.arange(4.0), torch.ones(4)),
    "Gelu Erf Tanh": lambda x: (F.gelu(x * 3), F.gelu(x * 3, approximate="tanh")),
    "ScatterND ScatterElements Scatter": assigned,
    "Gemm": nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3)),
    "MatMul": lambda x: x.mT @ torch.arange(12.0).reshape(4, 3),
    "Flatten Squeeze Unsqueeze": lambda x: (x.flatten(1), x[:, None], x[:, :1].squeeze(1), x.shape[0] * x),
    "Reshape": lambda x: x.reshape(x.shape[0], 1, 4, -1),
    "Split": lambda x: x.split([1, 3], 1),
    "Slice": lambda x: x[1:, ::2, -3:],
    "Gather": lambda x: x[:, -1] * x.shape[0],
    "GatherElements": lambda x: x.gather(1, x.argmax(1, keepdim=True)),
    "Pad": lambda x: (F.pad(x, (1, 2), value=3), F.pad(x, (2, 1), mode="reflect")),
    "Softmax LogSoftmax": lambda x: ((x * 50).softmax(1), (x * 50).log_softmax(-1)),
    "InstanceNormalization": trained(nn.InstanceNorm1d(4, affine=True), nn.GroupNorm(2, 4)),
    "BatchNormalization": trained(nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1), nn.BatchNorm1d(2)),
    "GlobalAveragePool ReduceMean": lambda x: (F.adaptive_avg_pool1d(x, 1), x.mean((0, 2))),
    "ReduceSum ReduceL2 ReduceMin ArgMin": lambda x: (x.sum(1), x.norm(dim=2), x.amin(0), x.argmin(1)),
    "Resize Upsample": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=2, mode="linear")),
    "DepthToSpace": lambda x: F.pixel_shuffle(x[..., None], 2),
    "Identity Constant": lambda x: (x, x, x + 1, torch.ones(2)),
}


def assert_avoided(names, model, *examples, **options):
    proto = assert_matches_eager(model, *examples, avoid_ops=names.split(), **options)
    assert not {node.op_type for node in proto.graph.node} & set(names.split())
    return proto


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("names", ELEMENTWISE)
def test_elementwise_operators(names, opset):
    assert_avoided(names, ELEMENTWISE[names], POINTS, torch.linspace(-12, 12, 961), opset=opset, rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("names", SHAPED)
def test_shaped_operators(names, opset):
    assert_avoided(names, SHAPED[names], *randn((2, 4, 6), (5, 4, 9)), opset=opset)
    assert_avoided(names, SHAPED[names], *randn((2, 4, 6)), opset=opset)


@pytest.mark.parametrize("name", ["Erf", "Tanh", "Softplus"])
def test_the_relative_error_is_that_of_float32(name):
    x = torch.cat([torch.linspace(-30, 30, 200001), torch.logspace(-30, 0, 1000)])
    (result,) = run(export(ELEMENTWISE[name], x, avoid_ops=[name]), x)
    torch.testing.assert_close(result.double(), ELEMENTWISE[name](x.double()), rtol=5e-7, atol=0)


def test_integers_stay_exact():
    x = torch.tensor([2**62 + 1, -(2**63), 3, -7])
    model = lambda x: (torch.where(x > 0, x, -x), x.clamp(-5, 2**60), x.byte() - 9, x.abs())  # noqa: E731
    assert_avoided("Where Neg Sub Abs", model, x)


def test_half_precision_is_widened():
    assert_avoided("Erf Softplus Clip", lambda x: F.softplus(x.erf()), torch.randn(50).half(), rtol=2e-3)


def test_an_operator_on_weights_alone_is_folded_away():
    proto = assert_avoided("Transpose", nn.Linear(6, 3), *randn((2, 4, 6)))
    assert op_types(proto) == ["MatMul", "Add"]
    proto = assert_avoided(
        "BatchNormalization Mul Add Sub Div Sqrt", trained(nn.Conv1d(4, 2, 1), nn.BatchNorm1d(2)), *randn((2, 4, 6))
    )
    assert op_types(proto) == ["Conv"]


def test_constants_do_not_become_inputs_beside_weights():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU6())
    proto = export(model, torch.randn(1, 2), avoid_ops=["Constant"], keep_initializers_as_inputs=True)
    assert [value.name for value in proto.graph.input] == ["x0", "0.weight", "0.bias"]


@pytest.mark.parametrize(
    ("names", "model", "message"),
    [
        ("Sin", lambda x: x.sin(), r"x.sin\(\).*needs Sin, which is in avoid_ops"),
        ("Neg Mul Sub", lambda x: -x, "needs Neg, which is in avoid_ops"),
        ("Softplus Log", lambda x: F.softplus(x), "needs Softplus.*needs Log, which is in avoid_ops"),
        ("Div", lambda x: (x / 41).floor(), "rounds a quotient"),
        ("ScatterElements", lambda x: x.scatter(0, x.long(), x), "needs ScatterElements"),
    ],
)
def test_what_has_no_other_form_is_refused(names, model, message):
    assert_refused(model, torch.rand(3), match=f"test_avoid_ops.py:.*{message}", avoid_ops=names.split())


def test_names_are_checked():
    assert "Neg" not in op_types(export(torch.neg, torch.rand(3), avoid_ops="neg"))
    with pytest.raises(torch_onnx_legacy.InvalidArgumentError, match=r"'Sofplus'.*nearest valid name is 'Softplus'"):
        export(torch.neg, torch.rand(3), avoid_ops=["Sofplus"])
    with pytest.raises(torch_onnx_legacy.InvalidArgumentError, match="avoid_ops must be a list"):
        export(torch.neg, torch.rand(3), avoid_ops=[3])


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-40), (torch.float64, 1e-320)])
def test_an_avoided_div_takes_a_subnormal_divisor(dtype, tiny):
    a, b = torch.tensor([[tiny, 0, 3 * tiny, 1, 1e30, 6], [tiny, tiny, -tiny, 0, 1e-3, 3]], dtype=dtype)
    proto = assert_matches_eager(lambda a, b: (a / b, a[:3] / b.new_full((), tiny)), (a, b), avoid_ops=["Div"])
    assert "Div" not in op_types(proto)
