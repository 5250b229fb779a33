"""`assume_finite`: no node for NaN or infinity is left, and the masks that a model writes still work."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, export, op_types, randn
from tests.tables import cases, tied
from torch_onnx_legacy import InvalidArgumentError

attend = F.scaled_dot_product_attention
SELECTING = {"IsNaN", "IsInf", "Where", "Less", "Greater", "Equal", "Not", "And", "Or"}


def lean(model, *examples, **options):
    return op_types(assert_matches_eager(model, *examples, assume_finite=True, **options))


@pytest.mark.parametrize(
    ("model", "nodes"),
    [
        (lambda x: x.amax((1, 2)), "ReduceMax"),
        (lambda x: x.min(1), "ReduceMin ArgMin"),
        (lambda x: x.argmax(2, keepdim=True), "ArgMax"),
        (lambda x: (x * 200).logsumexp(1), "Mul ReduceLogSumExp"),
        (lambda x: x.norm(math.inf, 1), "Abs ReduceMax"),
        (lambda x: x.clamp(min=0.5), "Clip"),
        (lambda x: F.adaptive_max_pool2d(x, 1), "MaxPool"),
        (lambda x: F.adaptive_max_pool2d(x, (2, 3)), "MaxPool"),
        (lambda x: torch._safe_softmax(x, -1), "Softmax"),
    ],
)
def test_only_the_operator_itself_is_left(model, nodes):
    assert lean(model, tied(2, 3, 4, 6), tied(1, 3, 4, 6)) == nodes.split()


def hide(x):
    return x.masked_fill(x > 0, -math.inf)


MASKED = {
    "logsumexp": lambda x: (hide(x) - 300).logsumexp(-1),
    "padded": lambda x: F.pad(x - 300, (1, 0), value=-math.inf).logsumexp(-1),
    "logarithm": lambda x: ((x > 0).float().log() - 300).logsumexp(-1),
    "clamp": lambda x: hide(x).clamp(max=-1),
    "pool": lambda x: F.adaptive_max_pool1d(hide(x), 2),
    "softmax": lambda x: torch._safe_softmax(hide(x), -1),
    "attention": lambda x: attend(x, x, x, hide(x)),
    "own tests": lambda x: (hide(x).softmax(-1).nan_to_num(), hide(x).isinf(), (x / x).isnan(), (x / x).nansum()),
}


@cases(MASKED, 9, 17)
def test_infinity_that_the_model_writes_still_works(model, opset):
    x = tied(2, 4, 4)
    x[0, 1], x[1, 2, 0] = 1, 1
    lean(model, x, opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_a_query_without_keys_gets_zeros_by_arithmetic(opset):
    def example(batch, length):
        kept = torch.arange(length) >= torch.arange(1, batch + 1)[:, None]
        return *randn(*[(batch, 2, length, 4)] * 3), kept[:, None, None] & torch.ones(length, length).tril().bool()

    assert not SELECTING & set(lean(attend, example(2, 5), example(3, 3), opset=opset))


class Holder(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, x):
        return attend(x, x, x, self.mask[:5, :5])


PAST = torch.ones(8, 8).tril().bool()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: attend(x, x, x, is_causal=True),
        lambda x: attend(x, x, x, torch.ones(5, 5).tril().bool()),
        Holder(PAST),
        Holder(PAST.float().log()),
    ],
)
def test_a_fixed_mask_is_one_addition(model):
    assert lean(model, *randn((2, 2, 5, 4), (1, 2, 5, 4))) == "Transpose MatMul Mul Add Softmax MatMul".split()


@pytest.mark.parametrize("mask", [PAST.tril(-1), PAST.tril(-1).float().log()])
def test_a_fixed_mask_may_leave_a_query_no_key(mask):
    assert not SELECTING & set(lean(Holder(mask), torch.randn(2, 2, 5, 4)))


def test_a_finite_float_mask_is_only_added():
    nodes = lean(lambda x, mask: attend(x, x, x, mask * -1e4), (torch.randn(2, 2, 5, 4), torch.ones(5, 5).triu()))
    assert sorted(nodes) == sorted("Mul Transpose MatMul Mul Add Softmax MatMul".split())


def test_the_option_is_a_bool():
    with pytest.raises(InvalidArgumentError, match="assume_finite must be True or False, not 'no'"):
        export(nn.ReLU(), torch.ones(2), assume_finite="no")
