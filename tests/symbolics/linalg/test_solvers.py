import pytest
import torch
from torch import linalg

from tests.harness import assert_matches_eager, assert_refused


def needs_pivoting(batch, size, dtype=torch.float32):
    """Well conditioned, with each matrix's rows in an order of its own, and a zero in the first corner if possible."""
    strong = torch.rand(batch, size, size, dtype=dtype) + size * torch.eye(size)
    strong[:, 1:, 0] = 0
    return torch.stack([matrix[torch.randperm(size)] for matrix in strong])


def systems(size, dtype=torch.float32):
    return [(needs_pivoting(batch, size, dtype), torch.randn(batch, size, size, dtype=dtype)) for batch in (2, 5)]


def positive(a):
    return a @ a.mT


def with_factors(a, b):
    factors = linalg.lu_factor(a)
    sides = [
        linalg.lu_solve(*factors, b, left=left, adjoint=adjoint) for left in (False, True) for adjoint in (False, True)
    ]
    return factors, sides, linalg.lu(b[:, :1]), linalg.lu(b[..., :2])


FUNCTIONS = {
    "inverse": lambda a, b: (linalg.inv(a), linalg.inv_ex(a), linalg.matrix_power(a, -2)),
    "determinants": lambda a, b: (linalg.det(a), linalg.slogdet(a), a.logdet()),
    "solve": lambda a, b: (linalg.solve(a, b), linalg.solve(a, b[:, 0]), linalg.solve_ex(a[0], b, left=False)),
    "triangular": lambda a, b: [
        linalg.solve_triangular(positive(a), b[:1], upper=upper, left=left, unitriangular=upper and left)
        for upper in (False, True)
        for left in (False, True)
    ],
    "cholesky": lambda a, b: (
        linalg.cholesky(positive(a).tril()),
        linalg.cholesky_ex(positive(a), upper=True),
        b.cholesky_solve(linalg.cholesky(positive(a))),
        linalg.cholesky(positive(a)).cholesky_inverse(),
    ),
    "tensorsolve": lambda a, b: linalg.tensorsolve(a[0, None], b[0, 0], [0]),
    "lu": with_factors,
}


@pytest.mark.parametrize(
    ("size", "dtype", "opset"), [(1, torch.float32, 13), (3, torch.float32, 9), (4, torch.float64, 11)]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_batches_of_small_matrices(name, size, dtype, opset):
    assert_matches_eager(FUNCTIONS[name], *systems(size, dtype), opset=opset)


@pytest.mark.parametrize("opset", [9, 11])
def test_singular_matrices_are_reported(opset):
    def inspect(a):
        return linalg.det(a), linalg.slogdet(a), linalg.inv_ex(a).info, linalg.cholesky_ex(a).info

    a = torch.tensor([[[0.0, 0], [0, 1]], [[1, 2], [2, 4]], [[0, 1], [1, 0]], [[2, 1], [1, 2]]])
    assert_matches_eager(inspect, a, opset=opset)


@pytest.mark.parametrize("name", ["inverse", "determinants", "cholesky", "lu"])
def test_a_dynamic_size_takes_a_loop(name):
    assert_matches_eager(FUNCTIONS[name], systems(3)[0], systems(5)[1], atol=1e-4)


def test_ldl_with_pivots_of_one_row_and_of_two():
    def ldl(a, b):
        factors, pivots = linalg.ldl_factor(a)
        return factors, pivots, linalg.ldl_solve(factors, pivots, b)

    assert_matches_eager(ldl, *(torch.randn(2, 20, n, n, dtype=torch.float64).unbind() for n in (5, 2)))


def test_a_large_system_gives_a_small_file():
    a, b = needs_pivoting(1, 100), torch.randn(1, 100, 2)
    assert assert_matches_eager(FUNCTIONS["solve"], (a, b.repeat(1, 1, 50))).ByteSize() < 50_000
    assert_refused(linalg.inv, a, match="up to 64 steps, and this needs 99", avoid_ops=["Loop"])
