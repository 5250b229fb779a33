import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.harness import assert_matches_eager, op_types

ACTIVATIONS = [
    *(F.relu, F.relu6, F.silu, F.sigmoid, F.hardtanh, F.hardsigmoid, F.hardswish, F.leaky_relu, F.rrelu, F.elu, F.selu),
    *(F.celu, F.softplus, F.logsigmoid, F.mish, F.softsign, F.tanhshrink, F.hardshrink, F.softshrink),
    *(partial(F.elu, alpha=0.3), partial(F.celu, alpha=2.0), partial(F.celu, alpha=-20.0)),
    *(
        partial(F.softplus, beta=2, threshold=1),
        partial(F.softplus, beta=-0.5),
        partial(F.leaky_relu, negative_slope=3),
    ),
    *(partial(F.threshold, threshold=0.5, value=-7), partial(F.gelu, approximate="tanh")),
    lambda x: torch.ops.aten.elu(x, 2, 3, 0.5),
]


@pytest.mark.parametrize("opset", [9, 11, 12, 14, 18, 20])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
@pytest.mark.as_script("loses 2 cases")
def test_elementwise_activations(dtype, tolerance, opset):
    edges = torch.tensor([0, 0.5, -0.5, 3, -3, 20, 100, -100, math.inf, -math.inf, math.nan], dtype=dtype)
    examples = edges, torch.linspace(-25, 25, 300, dtype=dtype), edges[:0]
    assert_matches_eager(lambda x: [f(x) for f in ACTIVATIONS], *examples, opset=opset, rtol=tolerance, atol=tolerance)
    assert_matches_eager(F.gelu, examples[1], opset=opset, rtol=tolerance, atol=tolerance)


@pytest.mark.as_script("loses 2 cases")
def test_half_precision_activations():
    assert_matches_eager(lambda x: [f(x) for f in ACTIVATIONS], torch.randn(50).half(), rtol=2e-3, atol=1e-3)


@pytest.mark.as_script("loses 2 cases")
def test_integer_activations_are_exact():
    model = lambda x: (x.relu(), F.relu6(x), F.hardtanh(x, -2, 2**40), F.threshold(x, 3, 9))  # noqa: E731
    assert_matches_eager(model, torch.tensor([-(2**60), -1, 3, 4, 2**30 + 1, 2**60 + 1]))


@pytest.mark.parametrize(("layer", "op_type"), [(nn.Softplus(), "Softplus"), (nn.SELU(), "Selu"), (nn.ELU(), "Elu")])
def test_default_activations_are_one_node(layer, op_type):
    assert op_types(assert_matches_eager(layer, torch.randn(4))) == [op_type]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("shape", "slopes"), [((), 1), ((4,), 1), ((2, 3), 3), ((2, 3, 4, 5), 3), ((2, 3, 4), 1)])
def test_prelu_has_a_slope_for_each_channel(shape, slopes, dtype):
    assert_matches_eager(F.prelu, (torch.randn(shape, dtype=dtype), torch.randn(slopes, dtype=dtype)), opset=9)


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_activations_along_an_axis(dim, opset):
    def model(x):
        aten = torch.ops.aten
        safe = aten._safe_softmax(x.masked_fill(x < 0.5, -math.inf), dim)
        low_level = aten._softmax(x, dim, False), aten._log_softmax(x, dim, False), safe
        return x.softmax(dim), x.log_softmax(dim, torch.float64), F.softmin(x, dim), F.glu(x, dim), low_level

    assert_matches_eager(model, torch.randn(2, 4, 6), torch.randn(4, 2, 8), opset=opset)


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_of_a_scalar_and_of_nothing(opset):
    model = lambda x: (x.softmax(0), x.log_softmax(-1))  # noqa: E731
    assert_matches_eager(model, torch.tensor(3.0), opset=opset)
    assert_matches_eager(model, torch.randn(2, 3), torch.randn(0, 3), torch.randn(2, 0), opset=opset)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_nan_spoils_its_whole_softmax(dtype, opset):
    rows = [[math.inf, 0, 1], [math.nan, 0, 1], [0, 1, math.nan], [-math.inf] * 3, [-math.inf, -800, -801]]
    x = torch.tensor(rows, dtype=dtype)
    assert_matches_eager(lambda x: (x.softmax(1), x.log_softmax(1)), x, x[:0], x[:, :0], opset=opset)


def test_the_logarithm_of_a_small_sigmoid():
    def model(x):
        return x.sigmoid().log(), (x.sigmoid() + 1e-8).log(), x.sigmoid()[1:].clamp(min=1e-6).log()

    assert_matches_eager(model, torch.linspace(-40, 20, 61))
