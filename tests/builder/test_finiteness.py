"""`assume_finite`: no node for NaN or infinity is left, and the masks that a model writes still work."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_onnx_legacy
from tests.harness import assert_matches_eager, export, op_types, randn
from tests.tables import cases, tied
from torch_onnx_legacy import InvalidArgumentError, VerificationError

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
        (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), "MaxPool MaxPool Mod"),
        (lambda x: F.adaptive_max_pool2d(x, (2, 3), return_indices=True), "MaxPool MaxPool Mod"),
        (lambda x: x.sign(), "Sign"),
        (lambda x: x >= 1, "Less Not"),
        (lambda x: x.mean(), "ReduceMean"),
        (lambda x: F.logsigmoid(x * 60), "Mul Softplus Sub"),
        (lambda x: torch._safe_softmax(x, -1), "Softmax"),
    ],
)
def test_only_the_operator_itself_is_left(model, nodes):
    assert lean(model, tied(2, 3, 4, 6), tied(1, 3, 4, 6)) == nodes.split()


SERVING_NAN = {
    "sort": lambda x: x.sort(stable=True),
    "median": lambda x: (x.median(1)[0], x.quantile(0.3, 2)),
    "cummax": lambda x: x.cummax(1),
    "scatter": lambda x: x.scatter_reduce(1, (x > 0).long(), x * 2, "amax"),
    "equal": lambda x: (x == 1, x.isclose(x * x), x.angle(), x.hypot(x + 1), x.xlogy(x * x)),
    "windows": lambda x: F.adaptive_max_pool1d(x, 3, return_indices=True),
}


@cases(SERVING_NAN, 9, 18)
def test_no_node_looks_for_nan(model, opset):
    assert not {"IsNaN", "IsInf"} & set(lean(model, tied(2, 3, 4), opset=opset))


def test_log1p_keeps_its_digits_without_comparisons():
    x = torch.tensor([-1, -0.75, -1e-4, 0, 1e-30, 1e-8, 1e-3, 2, 1e30])
    assert not SELECTING & set(lean(torch.log1p, x, rtol=1e-6, atol=0))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("sizes", [(3, 4), (1, 4), (2, 3, 4)])
def test_grid_sample_needs_no_comparisons(padding, sizes):
    grid = torch.randn(2, *[3] * len(sizes), len(sizes)) * 1.5
    grid[0, 0] *= 1 if padding == "reflection" else 1e20
    nodes = lean(lambda x, grid: F.grid_sample(x, grid, "bilinear", padding, True), (torch.randn(2, 2, *sizes), grid))
    assert (padding, sizes[0]) == ("reflection", 1) or not SELECTING & set(nodes)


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


def test_an_input_whose_example_has_infinity_is_a_mask():
    lean(
        attend, (*randn(*[(2, 8, 4)] * 3), PAST.float().log()), (*randn(*[(2, 8, 4)] * 3), PAST.tril(-1).float().log())
    )


def test_verification_leaves_out_made_up_inputs_that_lead_to_nan():
    def model(x):
        return torch.cat([x.mean(0), x.std(0)]).argmax()  # The deviation of one row is NaN.

    options = {"dynamic_axes": {"x": {0: "batch"}}, "assume_finite": True}
    report = torch_onnx_legacy.export(model, torch.randn(4, 3), verify=True, **options).verification
    assert report.passed
    assert [(check.inputs, "aten::std" in check.message) for check in report.not_verified] == [("batch=1", True)]
    with pytest.raises(VerificationError, match=r"aten::std.* gives NaN or infinity there, which assume_finite"):
        torch_onnx_legacy.export(model, torch.randn(4, 3), verify={"inputs": [torch.randn(1, 3)]}, **options)


def test_the_option_is_a_bool():
    with pytest.raises(InvalidArgumentError, match="assume_finite must be True or False, not 'no'"):
        export(nn.ReLU(), torch.ones(2), assume_finite="no")
