import pytest
import torch

from tests.harness import assert_matches_eager, assert_refused, op_types
from tests.tables import awkward, cases, check, huge, normal, tied, truths

SHAPES = [(3, 6), (8, 3), (2, 70)]
ORDER = {
    "sort": lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True), x.argsort(stable=True)),
    "topk": lambda x: [x.topk(k, 1, largest).values for k in (0, 1, 2, x.shape[1] - 1) for largest in (True, False)],
    "kthvalue": lambda x: (x.kthvalue(2).values, x.kthvalue(1, 0, keepdim=True).values),
    "median": lambda x: (*x.median(1), *x.nanmedian(0, keepdim=True), x.median(), x.nanmedian()),
    "consecutive": lambda x: (*x.unique_consecutive(True, True), *x[:, :2].unique_consecutive(True, True, 0)),
    "isin": lambda x: (torch.isin(x, x[0]), torch.isin(x, 2), torch.isin(x, x[:0], invert=True)),
}


@cases(ORDER, 10, 11)
@pytest.mark.parametrize("make", [awkward, huge])
@pytest.mark.as_script("does not compile", only=".*-topk-.*")
def test_order_with_ties_nan_and_large_integers(model, make, opset):
    check(model, make, SHAPES, opset)


@cases(ORDER, 9)
@pytest.mark.as_script("does not compile", only="topk-.*")
def test_opset_9_sorts_static_shapes(model, opset):
    check(model, lambda *shape: awkward(*shape).double(), [(4, 6)] * 3, opset)


def test_opset_9_refuses_to_sort_a_dynamic_axis():
    assert_refused(torch.sort, normal(3), normal(4), opset=9, match="axis 0.*opset_version=10")


def test_indices_of_distinct_values():
    check(lambda x: (*x.topk(2), *x.topk(2, 0, False), *x.kthvalue(3), x.msort()), normal, SHAPES, 11)
    assert op_types(check(lambda x: x.topk(2), normal, SHAPES, 11)) == ["TopK"]


@pytest.mark.as_script("loses 1 case", "loses 1 case")
def test_empty_and_zero_dimensional_tensors():
    check(lambda x: (*x.sort(), x.median(), *x.unique(True, True, True)), normal, [(3,), (0,), (1,)], 11)
    check(lambda x: (*x.sort(), *x.median(0), *x.mode(), x.quantile(0.3), *x.topk(1), x.unique()), normal, [()] * 2, 11)


@pytest.mark.parametrize("opset", [10, 11])
@pytest.mark.parametrize("make", [tied, huge, truths])
@pytest.mark.as_script("does not compile")
def test_unique_and_mode(make, opset):
    def model(x):
        rows = x.unique(return_inverse=True, return_counts=True, dim=0)
        return x.unique(), *x.unique(True, True, True), *rows, x[:, :2].unique(dim=0), x.mode(0).values, *x.mode()

    check(model, make, [(3, 6), (40, 6), (1, 6)], opset)


@pytest.mark.as_script("does not compile")
def test_unique_rows_of_any_width():
    check(lambda x: x.unique(True, True, True, 0), lambda *shape: tied(*shape).sign(), [(20, 2), (30, 3)], 11)


@pytest.mark.as_script("loses 1 case")
def test_histogram():
    def model(x, edges):
        return *x.histogram(4, range=(-1, 2)), *x.histogram(edges, weight=x.abs() + 1, density=True)

    cases = [(9, -1.0, 1.0), (40, -3, 0, 0.5, 2), (40, 0, -2, 3, -1.5, 1)]  # PyTorch takes edges out of order too.
    check(model, lambda count, *edges: (tied(count), torch.tensor(edges)), cases, 11)
    assert_refused(lambda x: x.histogram(4), normal(9), match="Pass `range`")


def test_unique_consecutive_along_the_only_axis():
    check(lambda x: (x.unique_consecutive(dim=0), x.unique_consecutive(dim=-1)), tied, [(9,), (20,)], 11)


@pytest.mark.as_script("does not compile")
def test_unique_keeps_each_nan():
    check(lambda x: x.unique(), awkward, [(30,), (50,)], 11)


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
@pytest.mark.as_script("does not compile")
def test_quantile(interpolation):
    def model(x, q):
        how = {"interpolation": interpolation}
        return x.quantile(q, 1, **how), x.nanquantile(0.3, 0, True, **how), x.nanquantile(q, keepdim=True, **how)

    examples = (normal(3, 6), torch.tensor([0.0, 0.5, 1.0])), (awkward(9, 4), torch.rand(2))
    assert_matches_eager(model, *examples, opset=10 if interpolation == "nearest" else 11)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("make", [awkward, huge])
def test_searchsorted(make, opset):
    def model(knots, order, ordered, x):
        return (
            torch.searchsorted(knots, x, sorter=order, side="right"),
            torch.bucketize(x, ordered[0], out_int32=True),
            torch.searchsorted(ordered[1], 0.5),
        )

    def example(rows, count, values):
        knots = make(rows, count)
        return knots, knots.argsort(), knots.sort().values, make(rows, values)

    check(model, example, [(2, 8, 3), (3, 21, 30), (2, 0, 2)], opset)
    check(model, example, [(2, 8, 3), (3, 8, 30)], opset)


@pytest.mark.parametrize("opset", [10, 11, 16])
def test_bincount_and_histc(opset):
    def model(labels, x):
        return labels.bincount(), labels.bincount(x, 7), x.histc(5, -1, 2), x.histc(4)

    check(model, lambda n, top: (torch.randint(top, (n,)), tied(n)), [(9, 3), (200, 12), (1, 1)], opset)
    check(lambda labels: labels.bincount(minlength=2), lambda n: torch.randint(4, (n,)), [(3,), (0,)], opset)


def test_the_median_of_a_filled_tensor():
    assert_matches_eager(lambda x: x + torch.full_like(x, 2).median(-1)[0], torch.randn(6))
