"""Opsets 7 and 8, for what they can express."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, assert_refused, export

opsets = pytest.mark.parametrize("opset", [7, 8])


@opsets
def test_a_convolutional_network_with_dynamic_axes(opset):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)),
        *(nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3, bias=False), nn.Softmax(1)),
    )
    graph = assert_matches_eager(model, torch.randn(2, 3, 8, 8), torch.randn(1, 3, 11, 9), opset=opset).graph
    assert {tensor.name for tensor in graph.initializer} <= {value.name for value in graph.input}


@opsets
def test_integer_constants_stay_in_a_file_without_weights(opset):
    model = nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (2, 2)))
    proto = export(model, torch.randn(2, 4), opset=opset, export_params=False)
    assert proto.ir_version == 3
    assert [tensor.data_type for tensor in proto.graph.initializer] == [7]


@opsets
@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.where(x > 0, x[:1], -math.inf),
        lambda x: (x.isnan(), torch.maximum(x, x[:, :1]), x[:1].expand(4, 2, 3), x.tril()),
        lambda x: x + torch.ones(700, 1, 3),
        lambda x: F.scaled_dot_product_attention(*[x.nan_to_num(0, 1, -1)[None]] * 3, is_causal=True),
    ],
)
def test_missing_operators_have_exact_stand_ins(model, opset):
    assert_matches_eager(model, torch.tensor([[1.0, -2.0, math.inf], [math.nan, 0.0, 3.0]]), opset=opset)


@opsets
def test_large_integers_compare_exactly(opset):
    x = torch.tensor([2**63 - 1, 2**63 - 2, -(2**63), 2**32, 2**32 - 1, -1, 0, -(2**32)])
    assert_matches_eager(lambda x: (x[:, None] < x, x[:, None] > x, x.sign()), x, opset=opset)


def test_what_they_cannot_express_names_opset_9():
    assert_refused(torch.nonzero, torch.randn(3), opset=8, match="opset_version=9")
