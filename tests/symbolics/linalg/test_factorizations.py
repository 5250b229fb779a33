import pytest
import torch
from torch import linalg, nn

import torch_onnx_legacy
from tests.harness import assert_matches_eager, assert_refused, export, op_types


def matrices(height, width, dtype=torch.float32):
    """Random ones, then one of rank 1, one of zeros and an identity."""
    thin = torch.randn(height, 1, dtype=dtype) @ torch.randn(1, width, dtype=dtype)
    return torch.randn(2, height, width, dtype=dtype), torch.stack([thin, thin * 0, torch.eye(height, width)])


def svd(a):
    u, values, vh = linalg.svd(a)
    count = values.size(-1)
    return values, u[..., :count] * values[..., None, :] @ vh[..., :count, :], u.mT @ u, vh @ vh.mT


def eigh(a):
    values, vectors = linalg.eigh(a)
    return values, vectors * values[..., None, :] @ vectors.mH, vectors.mH @ vectors


def inverses(a):
    return linalg.pinv(a), linalg.matrix_rank(a), linalg.matrix_norm(a, "nuc"), linalg.matrix_norm(a, 2)


@pytest.mark.parametrize("avoided", [[], ["Loop"]])
@pytest.mark.parametrize(("function", "shape"), [(svd, (3, 5)), (eigh, (3, 3)), (torch.matrix_exp, (3, 3))])
def test_any_rank_with_a_loop_and_without(function, shape, avoided):
    proto = assert_matches_eager(function, *matrices(*shape), opset=9, avoid_ops=avoided, atol=1e-4)
    assert ("Loop" in op_types(proto)) == (not avoided)


@pytest.mark.parametrize("function", [svd, inverses])
def test_dynamic_sizes(function):
    assert_matches_eager(function, matrices(5, 3)[0], matrices(2, 4)[1], matrices(7, 6)[1], atol=1e-4)


def test_qr_has_the_signs_of_lapack():
    assert_matches_eager(lambda a: (linalg.qr(a), linalg.qr(a.mT)), torch.randn(2, 4, 3), torch.eye(4, 3)[None])


def test_least_squares():
    examples = [(torch.randn(2, rows, 3), torch.randn(2, rows, 1)) for rows in (5, 8)]
    assert_matches_eager(lambda a, b: linalg.lstsq(a, b, driver="gelsd"), *examples, atol=1e-4)
    assert_refused(lambda a, b: linalg.lstsq(a, b, 0.1).solution, examples[0], match='driver="gelsd"')


def test_complex_matrices():
    def beamform(a):
        covariance = a @ a.mH + torch.eye(3)
        factor = linalg.cholesky(covariance)
        return (
            eigh(covariance),
            linalg.solve(covariance, a),
            factor,
            linalg.pinv(a),
            linalg.solve_triangular(factor, a, upper=False),
        )

    assert_matches_eager(beamform, *matrices(3, 2, torch.complex64), atol=1e-4)


def test_a_function_of_weights_is_folded():
    layer = nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))
    assert op_types(export(layer, torch.randn(2, 4))) == ["Gemm"]


@pytest.mark.parametrize("function", [linalg.svd, lambda a: linalg.eigh(a @ a.mT + torch.eye(5).cumsum(0))])
def test_verification_allows_for_signs_and_no_more(function):
    program = torch_onnx_legacy.export(lambda a: tuple(function(a)), a := torch.randn(4, 5, 3), verify=True)
    assert torch_onnx_legacy.verify(program, lambda a: tuple(x.flip(-1) for x in function(a)), a).mismatches
