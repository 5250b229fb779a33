import math
from functools import partial

import pytest
import torch

from tests.harness import assert_matches_eager, assert_refused, op_types

INF, NAN = math.inf, math.nan
EDGES = [0.0, -0.0, 1e-30, -1e-8, 1e-4, 0.1, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 8, -20, 88, 1e3, -1e30, INF, -INF, NAN]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def floats(dtype=torch.float32):
    return torch.tensor(EDGES, dtype=torch.float64).to(dtype)


def integers(dtype):
    info = torch.iinfo(dtype)
    edges = [0, 1, 2, 3, 7, 8, 31, 62, 63, 64, -1, -2, -7, 2**24 + 1, 2**31 + 5, 2**53 + 1, info.max, info.min + 1]
    return torch.cat([torch.tensor(edges), torch.randint(-(2**62), 2**62, (8,))]).to(dtype)


def pairs(x, y=None):
    return x[:, None], (x if y is None else y)[None]


def each(names):
    """One model for many operators, whose failure names the operator."""
    return lambda *args: {name: getattr(torch, name)(*args) for name in names.split()}


UNARY = (
    "abs neg sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10 log1p sqrt "
    "rsqrt reciprocal floor ceil round trunc sign sgn signbit angle square deg2rad rad2deg isnan isinf isposinf "
    "isneginf isfinite nan_to_num logical_not"
)
BINARY = (
    "add mul div maximum minimum fmax fmin atan2 copysign xlogy heaviside isclose eq ne lt le gt ge logical_and "
    "logical_or logical_xor"
)
TOLERANCES = {torch.float16: 2e-3, torch.float32: 2e-6, torch.float64: 1e-13}


@pytest.mark.parametrize("opset", [9, 11, 20])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_unary_functions_have_small_relative_errors(dtype, opset):
    examples = floats(dtype), torch.linspace(-9, 9, 200, dtype=dtype), torch.zeros(0, dtype=dtype)
    assert_matches_eager(each(f"{UNARY} frac frexp"), *examples, opset=opset, rtol=TOLERANCES[dtype], atol=0)


@pytest.mark.parametrize("opset", [9, 14])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_unary_functions_of_integers(dtype, opset):
    assert_matches_eager(each(f"{UNARY} bitwise_not"), integers(dtype), opset=opset)


def test_logarithms_of_exact_powers_are_whole():
    assert_matches_eager(torch.log2, 2.0 ** torch.arange(-126, 128), rtol=0, atol=0)
    assert_matches_eager(torch.log10, (10 ** torch.arange(11)).float(), rtol=0, atol=0)


@pytest.mark.parametrize("opset", [9, 11])
def test_rounding_to_decimals(opset):
    model = lambda x: [x.round(decimals=n) for n in (-2, 0, 1, 3)]  # noqa: E731
    assert_matches_eager(model, floats(), torch.arange(-300, 300) * 1.25, opset=opset, rtol=1e-7, atol=0)


@pytest.mark.parametrize("opset", [9, 11, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_binary_functions_on_all_pairs_of_edge_values(dtype, opset):
    model = each(f"{BINARY} sub rsub hypot logaddexp logaddexp2 pow float_power")
    examples = pairs(floats(dtype)), pairs(torch.randn(30, dtype=dtype))
    assert_matches_eager(model, *examples, opset=opset, rtol=TOLERANCES[dtype], atol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64])
def test_binary_functions_of_integers(dtype, opset):
    x = torch.tensor([False, True]) if dtype == torch.bool else integers(dtype)
    assert_matches_eager(each(BINARY), pairs(x), opset=opset)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nextafter_is_exact(dtype):
    info = torch.finfo(dtype)
    extremes = torch.tensor([info.max, info.tiny, info.tiny * 2, info.tiny * 3, info.tiny * info.eps], dtype=dtype)
    x = torch.cat([floats(dtype), extremes, -extremes, torch.randn(50, dtype=dtype)])
    assert_matches_eager(torch.nextafter, pairs(x), rtol=0, atol=0)


def test_nextafter_refuses_half_precision():
    assert_refused(torch.nextafter, pairs(floats(torch.float16)), match="other neighbours")


def divisions(a, b):
    return a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc"), a // 3, a % 5, torch.fmod(a, 7)


@pytest.mark.parametrize("opset", [9, 10, 11])
def test_float_division_rounds_as_pytorch_does(opset):
    # Where the quotient overflows, PyTorch's vectorized and scalar kernels disagree.
    examples = pairs(floats(), floats()[floats() != 1e-30]), pairs(torch.randn(40) * 100, torch.randn(30))
    assert_matches_eager(divisions, *examples, opset=opset, rtol=2e-7, atol=0)


def test_float64_remainder_needs_opset_10():
    assert_refused(torch.fmod, pairs(floats(torch.float64)), opset=9, match="opset_version=10")


@pytest.mark.parametrize("opset", [9, 10, 14])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_is_exact(dtype, opset):
    x = integers(dtype)
    assert_matches_eager(divisions, pairs(x, x[x != 0]), opset=opset)


@pytest.mark.parametrize("opset", [9, 14])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize(
    "divide", [torch.floor_divide, torch.fmod, torch.remainder, partial(torch.div, rounding_mode="trunc")]
)
def test_an_integer_reciprocal_is_not_fused_into_a_product(divide, dtype, opset):
    x = torch.tensor([1, -1, 2, 5]).to(dtype)
    assert_matches_eager(lambda x: divide(torch.tensor(1, dtype=dtype), x) * (x + 20), x, opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.as_script("does not compile")
def test_bitwise_operators_and_shifts(dtype, opset):
    def model(a, b):
        masks = 0, 1, 0x5A, -16 if dtype.is_signed else 240, torch.iinfo(dtype).max, torch.iinfo(dtype).min
        return a & b, a | b, a ^ b, a << b, a >> b, a >> 3, a << 2, 1 << b, [(a & m, m | a, a ^ m) for m in masks]

    x = torch.cat([integers(dtype), torch.tensor([torch.iinfo(dtype).min], dtype=dtype)])
    assert_matches_eager(model, pairs(x), pairs(x[:3]), pairs(x[:0]), opset=opset)


def test_bitwise_operators_on_scalars_and_bools():
    model = each("bitwise_and bitwise_or bitwise_xor")
    assert_matches_eager(model, (torch.tensor(-77), torch.tensor(2**40 + 9)))
    assert op_types(assert_matches_eager(model, pairs(torch.tensor([True, False])))) == ["And", "Or", "Xor"]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integer_powers_wrap_as_pytorch_does(dtype):
    fixed = torch.tensor([0, 1, 5], dtype=dtype)
    assert_matches_eager(lambda a, b: (a**b, a**0, a**13, 2**b, a**fixed), pairs(integers(dtype)))


@pytest.mark.parametrize(("dtype", "opset"), [(torch.uint8, 11), (torch.int32, 9), (torch.int64, 11)])
def test_gcd_and_lcm_finish_on_the_worst_case(dtype, opset):
    fibonacci = [1, 2]
    while sum(fibonacci[-2:]) <= torch.iinfo(dtype).max:
        fibonacci.append(sum(fibonacci[-2:]))
    x = torch.cat([integers(dtype), torch.tensor(fibonacci[-2:], dtype=dtype)])
    assert_matches_eager(each("gcd lcm"), pairs(x), opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.as_script("loses 1 case")
def test_operators_with_numbers_and_three_operands(opset):
    def model(a, b):
        return (
            [a**0.5, a**-0.5, a**2, 2**a, a.clamp(NAN, 1), a.clamp(1, -1), a.clamp(min=0), a.clamp(b, b + 1)],
            [a.nan_to_num(1, 2, -3), torch.isclose(a, b, 0.5, 0.1, True), torch.special.xlog1py(a, b)],
            [torch.addcmul(a, a, b, value=2), torch.addcdiv(a, a, b, value=2), torch.add(a, b, alpha=-2)],
        )

    assert_matches_eager(model, pairs(floats()), pairs(torch.randn(4)), opset=opset)


def test_lerp_gives_its_ends():
    model = lambda a, b, w: (a.lerp(b, w), a.lerp(b, 0.25), a.lerp(b, 1.0))  # noqa: E731
    assert_matches_eager(model, (torch.full((4,), 1e8), torch.ones(4), torch.tensor([0, 1, 0.3, -2])))


def test_ldexp_survives_an_overflowing_power():
    exponents = torch.tensor([0, 3, -5, 130, -140, 1000, -1000])
    assert_matches_eager(torch.ldexp, pairs(floats(), exponents), rtol=1e-6, atol=1e-44)
    assert_matches_eager(torch.ldexp, pairs(floats(), torch.randn(3)))


@pytest.mark.parametrize("first", [torch.bool, torch.uint8, torch.int32, torch.float16, torch.float64])
@pytest.mark.parametrize("second", [torch.int8, torch.int64, torch.float32])
def test_mixed_dtypes_promote(first, second):
    def model(a, b):
        return a + b, a * b[0], a / b, a * 2.5, a + 1, a < b, a.clamp(0.5, 4.5), torch.where(a > 1, a, b), a.maximum(b)

    assert_matches_eager(model, (torch.arange(6).to(first), torch.arange(1, 7).to(second)), rtol=1e-3)


@pytest.mark.parametrize("opset", [11, 17])
def test_float64_is_clamped_after_a_relu(opset):
    x = torch.tensor([-1.0, 0.5, 3, float("nan"), float("inf")], dtype=torch.float64)
    assert_matches_eager(lambda x: (x.relu().clamp(max=2), x.clamp(min=0.7)), x, opset=opset)
