import math

import pytest
import torch

from tests.harness import assert_matches_eager, op_types
from tests.tables import awkward, cases, check, huge, normal, truths

SHAPES = [(3, 4, 5), (2, 7, 1), (5, 2, 19)]
ANY_DTYPE = {
    "sum": lambda x: (x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), x.nansum(0), x.count_nonzero((0, 1))),
    "prod": lambda x: (x.prod(1), x.prod(0, keepdim=True)),
    "extremes": lambda x: (x.max(), x.amin((0, 2)), *x.max(1), *x.min(-1, keepdim=True), *x.aminmax(dim=0)),
    "truth": lambda x: (x.any(), x.all(1), x.any((0, 2), keepdim=True), x.all(())),
    "cumulative": lambda x: (x.cumsum(1), x.cumprod(-1)),
    "running_extremes": lambda x: (*x.cummax(2), *x[0, :1].cummin(0)),
    "diff": lambda x: (x.diff(), x.diff(2, 1, x[:, :1], x)),
}
FLOATING = {
    "mean": lambda x: (x.mean(), x.mean((0, 2), keepdim=True), x.nanmean(1), x.mean(0, dtype=torch.float64)),
    "logsumexp": lambda x: (x.logsumexp(1), (x * 500).logsumexp((0, 2), keepdim=True), x.logsumexp(-1)),
    "variance": lambda x: (
        x.var(),
        x.std(1, False),
        torch.var(x, (0, 2), keepdim=True),
        x.var(1, correction=1.5),
    ),
    "vector_norm": lambda x: [torch.linalg.vector_norm(x, p, (0, 2)) for p in (0, 1, 2, 3.5, -1, math.inf, -math.inf)],
    "matrix_norm": lambda x: [torch.linalg.norm(x, p, (2, 0)) for p in ("fro", 1, -1, math.inf, -math.inf, None)],
    "norm": lambda x: (x.norm(), x.norm(1, 1, True), torch.dist(x, x[:1], 3), x.renorm(2, 1, 2.5)),
    "position": lambda x: (x.argmax(), x.argmin(1), x.argmax(keepdim=True)),
}


@cases(ANY_DTYPE | FLOATING, 9, 18)
def test_nan_and_infinity_spread_as_in_pytorch(model, opset):
    assert_matches_eager(model, normal(3, 4, 5), awkward(2, 7, 1), awkward(5, 2, 19), awkward(6, 5, 3), opset=opset)


@cases(ANY_DTYPE, 10, 13)
@pytest.mark.parametrize("make", [huge, truths])
def test_integers_are_exact(model, make, opset):
    check(model, make, SHAPES, opset)


@pytest.mark.parametrize("opset", [9, 11])
def test_logcumsumexp(opset):
    assert_matches_eager(lambda x: x.logcumsumexp(1), normal(3, 9) * 100, awkward(20, 9), opset=opset)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.as_script("loses 1 case")
def test_reductions_of_nothing(opset):
    def model(x):
        whole = x.long()
        return (
            x.sum(1),
            x.mean(1),
            x.prod(1),
            x.var(1),
            x.norm(dim=1),
            x.all(1),
            whole.sum(1),
            whole.prod(),
            x.cumsum(1),
        )

    check(model, normal, [(2, 3), (2, 0), (0, 3)], opset)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_zero_dimensional_tensors():
    def model(x):
        return x.sum(0), x.mean(), x.prod(0), *x.max(0), x.var(), x.norm(), x.logsumexp(0), x.cumsum(0), *x.cummax(0)

    assert_matches_eager(model, torch.tensor(-2.0), torch.tensor(3.0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logsumexp_of_small_numbers_beside_minus_infinity(dtype):
    x = torch.tensor([[-math.inf, -900.0], [-900.0, -math.inf], [-math.inf, -math.inf]], dtype=dtype).repeat(1, 9)
    assert_matches_eager(lambda x: (x.logsumexp(0), x.logsumexp(1), x.logsumexp((0, 1))), x)


def test_narrow_types_accumulate_widely():
    assert_matches_eager(lambda x: (x.mean(), x.var(), x.norm()), (normal(4000) * 100 + 50).half(), rtol=2e-3)
    assert_matches_eager(lambda x: (x.sum(), x.sum(dtype=torch.int32)), torch.full((5,), 2**30 + 1, dtype=torch.int32))


def test_variance_is_accurate_far_from_zero():
    assert_matches_eager(lambda x: (*torch.var_mean(x, 1), *torch.std_mean(x)), normal(3, 50) + 1e4, rtol=1e-3)


def test_counting_a_mask_is_one_reduction():
    assert op_types(check(lambda x: x.sum(1), truths, SHAPES, 11)) == ["Cast", "ReduceSum"]


def test_a_norm_that_needs_singular_values():
    check(lambda x: torch.linalg.matrix_norm(x, 2), normal, [(3, 3)], 11)
