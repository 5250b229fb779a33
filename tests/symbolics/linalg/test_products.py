import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, op_types, randn

# In a shape, "n" and "m" are dynamic.
EQUATIONS = {
    "bhid,bhjd->bhij": ("n2m3", "n243"),
    "...ij,...jk": ("n1m3", "432"),
    "ii": ("nn",),
    "iji->ji": ("n3n",),
    "Ba, aA": ("n3", "32"),
    "i,j->ji": ("n", "m"),
    "ij,ij->": ("nm", "n1"),
    "ij,jk->ik": ("2m", "m3"),
    "a...b,b->a": ("n23m", "m"),
    "ab,cd,bc,d->a": ("n2", "3m", "23", "m"),
    ",i->i": ("", "n"),
    "ij,kl->il": ("n2", "3m"),
}
PRODUCTS = {
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([0, -1], [2, 0])), "n2m", "m3n"),
    "inner": (torch.inner, "n3", "2m3"),
    "bilinear": (F.bilinear, "n23", "n24", "534", "5"),
    "addmm": (lambda c, a, b: (c.addmm(a, b), c.addmm(a, b, beta=2, alpha=3)), "3", "nm", "m3"),
    "addbmm": (lambda c, a, b: c.addbmm(a, b, beta=2, alpha=3), "3", "n2m", "nm3"),
    "baddbmm": (lambda c, a, b: c.baddbmm(a, b, beta=0), "3", "n2m", "nm3"),
    "addr": (lambda c, a, b: c.addr(a, b, alpha=2), "m", "n", "m"),
    "vectors": (lambda a, b: (a @ b, b @ a.mT, b.dot(b), b.outer(b)), "n2m", "m"),
    "multi_dot": (lambda *xs: torch.linalg.multi_dot(xs), "n", "nm", "m3"),
    "kron": (torch.kron, "n2m", "3n"),
    "cross": (lambda a, b: (torch.linalg.cross(a, b, dim=1), a.cross(b, 1)), "n3m", "13m"),
    "matrix_power": (lambda x: [torch.linalg.matrix_power(x, n) for n in (0, 1, 3)], "2nn"),
}


def examples(patterns, make=torch.randn):
    sizes = {"n": 2, "m": 5}, {"n": 4, "m": 1}
    return [tuple(make([known.get(axis) or int(axis) for axis in axes]) for axes in patterns) for known in sizes]


def large_integers(shape):
    return torch.randint(-(2**14), 2**14, shape)


@pytest.mark.parametrize(("opset", "make"), [(9, torch.randn), (11, large_integers), (12, torch.randn)])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation, opset, make):
    assert_matches_eager(lambda *xs: torch.einsum(equation, *xs), *examples(EQUATIONS[equation], make), opset=opset)


def test_einsum_of_one_operand_sums_bytes_in_int64():
    assert_matches_eager(lambda x: torch.einsum("ij->i", x), torch.full((2, 3), 200, dtype=torch.uint8))


def test_a_summed_letter_broadcasts_at_run_time():
    assert_matches_eager(
        lambda a, b: torch.einsum("ij,jk", a, b), randn((2, 3), (3, 4)), randn((2, 1), (5, 4)), opset=12
    )


@pytest.mark.parametrize(("opset", "node"), [(11, "MatMul"), (12, "Einsum")])
def test_a_plain_einsum_is_one_node(opset, node):
    proto = assert_matches_eager(
        lambda a, b: torch.einsum("bij,bjk->bik", a, b), randn((2, 3, 4), (2, 4, 5)), opset=opset
    )
    assert op_types(proto) == [node]


@pytest.mark.parametrize(("opset", "make"), [(9, torch.randn), (13, large_integers)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, opset, make):
    function, *patterns = PRODUCTS[name]
    assert_matches_eager(function, *examples(patterns, make), opset=opset)


@pytest.mark.parametrize(("shape", "nodes"), [((2, 3), ["Gemm"]), ((2, 5, 3), ["MatMul", "Add"])])
def test_linear_has_the_forms_that_quantizers_look_for(shape, nodes):
    assert op_types(assert_matches_eager(nn.Linear(3, 4), torch.randn(shape))) == nodes


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("features", [3, 12])
@pytest.mark.as_script("loses 3 cases")
def test_distances(features, opset):
    def distances(a, b):
        return [(torch.cdist(a, b, p), F.pdist(b, p)) for p in (0, 1, 2, 2.5, torch.inf)]

    same = torch.randn(4, features)
    others = randn((3, 30, features), (2, features)), (same[None], same)
    assert_matches_eager(distances, randn((2, 4, features), (5, features)), *others, opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 18])
def test_grouped_products_follow_the_offsets(opset):
    weights = torch.randn(3, 8, 4)
    examples = [(torch.randn(ends[-1], 8), torch.tensor(ends).int()) for ends in ([1, 3, 6], [0, 9, 9], [4, 4, 5])]
    assert_matches_eager(lambda x, ends: torch._grouped_mm(x, weights, ends), *examples, opset=opset)


@pytest.mark.parametrize("opset", [9, 13])
def test_a_transposed_matrix_times_a_vector_survives_the_optimizer(opset):
    def model(x, v):
        return x.mT @ v, (x[0].T * 2) @ v, torch.addmv(x[0, 0], x[1].T, v)

    assert_matches_eager(model, (torch.randn(2, 2, 3), torch.randn(2)), opset=opset)


def test_multi_dot_overflows_only_where_pytorch_does():
    def model(huge, ones, tiny):
        return torch.linalg.multi_dot([huge, huge, tiny]), torch.linalg.multi_dot([tiny[:, 0], huge, ones, huge])

    example = torch.full((4, 4), 1e30), torch.ones(4, 4), torch.full((4, 1), 1e-30)
    assert all(result.isfinite().all() for result in model(*example))
    assert_matches_eager(model, example)
