import math

import pytest
import torch

from tests.harness import assert_matches_eager

EDGES = [0.0, 1e-30, -1e-8, 0.5, 1, -1, 2, -3, 30, -30, 1e4, math.inf, -math.inf, math.nan]
TOLERANCES = {torch.float32: 5e-6, torch.float64: 1e-12}
each_dtype = pytest.mark.parametrize(("dtype", "opset"), [(torch.float32, 9), (torch.float32, 17), (torch.float64, 11)])


def points(dtype, low=-12.0):
    grid = torch.cat([torch.linspace(low, 12, 401) + 0.0123, torch.logspace(-20, 1.5, 100)])
    return grid.to(dtype), torch.tensor(EDGES, dtype=dtype)


@each_dtype
@pytest.mark.parametrize(
    "name",
    "erf erfc erfcx erfinv ndtri entr i0 i0e i1 i1e modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 "
    "modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1".split(),
)
def test_relative_error_is_small(name, dtype, opset):
    near_one = 1 - torch.logspace(-7, 0, 50, dtype=dtype)
    tolerance = {"rtol": TOLERANCES[dtype], "atol": torch.finfo(dtype).tiny}
    assert_matches_eager(getattr(torch.special, name), *points(dtype), near_one, opset=opset, **tolerance)


@each_dtype
@pytest.mark.parametrize("name", ["ndtr", "log_ndtr", "gammaln", "digamma", "sinc", "logit", "spherical_bessel_j0"])
def test_functions_with_zeros_have_a_small_absolute_error_there(name, dtype, opset):
    tolerance = TOLERANCES[dtype]
    assert_matches_eager(getattr(torch.special, name), *points(dtype), opset=opset, rtol=tolerance, atol=tolerance / 2)


@each_dtype
@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1"])
def test_ordinary_bessel_functions(name, dtype, opset):
    tolerance = 2e-6 if dtype == torch.float32 else 1e-10
    model = getattr(torch.special, f"bessel_{name}")
    assert_matches_eager(model, *points(dtype), opset=opset, rtol=tolerance, atol=tolerance)


@each_dtype
def test_airy_function(dtype, opset):
    tolerance = 1e-12 if dtype == torch.float64 else 5e-6
    assert_matches_eager(torch.special.airy_ai, *points(dtype), opset=opset, rtol=tolerance, atol=tolerance)


def test_lgamma_keeps_its_digits_near_its_zeros():
    offsets = torch.logspace(-7, -1, 20)
    assert_matches_eager(torch.lgamma, torch.cat([1 + offsets, 1 - offsets, 2 + offsets]), rtol=2e-6, atol=0)


@pytest.mark.parametrize("order", range(5))
def test_polygamma(order):
    assert_matches_eager(lambda x: torch.polygamma(order, x), *points(torch.float32), torch.arange(-9.0, 9))


def test_zeta_and_multigammaln():
    s = torch.tensor([0.5, 1, 1.01, 2, 3, 4.5, 30, math.nan])[:, None]
    assert_matches_eager(torch.special.zeta, (s, torch.tensor([[-7.3, -2, -0.5, 0, 0.01, 1, 8.5, 1e4]])), rtol=2e-6)
    assert_matches_eager(lambda x: (torch.mvlgamma(x, 3), x.logit(0.1), x.logit(0.7)), torch.rand(3, 4) * 9 + 1)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float16])
def test_other_dtypes_are_computed_in_float32(dtype):
    model = lambda x: (x.erfc(), x.lgamma(), x.digamma(), x.i0(), x.erfinv())  # noqa: E731
    assert_matches_eager(model, torch.arange(-4, 5).to(dtype), rtol=1e-3)


@pytest.mark.parametrize("prefix", ["", "shifted_"])
@pytest.mark.parametrize("kind", "tuvw")
def test_chebyshev_polynomials_take_degrees_at_run_time(prefix, kind):
    x = torch.tensor([-3, -1, -0.7, 0, 0.2, 0.5, 1, 1.5, math.inf, -math.inf, math.nan], dtype=torch.float64)[:, None]
    model = getattr(torch.special, f"{prefix}chebyshev_polynomial_{kind}")
    assert_matches_eager(model, (x, torch.arange(-2, 20)), (x, torch.arange(3)), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    "name", ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]
)
def test_other_polynomials_of_fixed_and_varying_degrees(name):
    function, degrees = getattr(torch.special, name), torch.tensor([-1, 0, 1, 6])
    assert_matches_eager(lambda x: (function(x, 5), function(x, degrees)), torch.randn(3, 1), torch.randn(5, 1))
    assert_matches_eager(lambda x, n: function(x, n), (torch.randn(4), degrees), (torch.randn(4), degrees + 2))


def test_incomplete_gamma_functions():
    x = torch.tensor([0, 0.01, 1, 2.5, 30, 31, 1e4, 1.01e4, 1e8, 1.0001e8, torch.inf, -1, torch.nan]).double()
    assert_matches_eager(lambda a, x: (torch.igamma(a, x), torch.igammac(a, x)), (x[:, None], x), rtol=1e-6, atol=1e-7)
