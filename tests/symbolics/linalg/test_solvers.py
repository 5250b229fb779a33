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


def test_only_the_determinant_takes_a_dynamic_size():
    examples = needs_pivoting(2, 3), needs_pivoting(2, 4)
    assert_matches_eager(linalg.det, *examples)
    assert_refused(linalg.inv, *examples, match=r"axis 2 \('x0_2'\) of 'x0'. Make that static")


def test_a_large_matrix_is_refused():
    assert_refused(linalg.inv, torch.eye(65), match="up to 64 rows, and this one has 65")
