import pytest
import torch
from torch import nn

from tests.harness import assert_matches_eager, assert_refused

FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
EXACTLY = {"rtol": 0, "atol": 0}


def numbers():
    """Every power of two and its lower neighbour, ties, and each format's edges."""
    powers, edges = 2.0 ** torch.arange(-149, 128), torch.tensor([0, 448, 464, 465, 61440, torch.inf])
    return torch.cat([powers, -powers.nextafter(powers * 0)[1:], torch.arange(1, 512) / -64, edges, -edges[1:]])


@pytest.mark.parametrize("opset", [9, 11])
def test_rounding(opset):
    x = torch.cat([numbers(), torch.tensor([torch.nan])])
    assert_matches_eager(lambda x: [x.to(t).float() for t in (*FLOAT8, torch.bfloat16)], x, opset=opset, **EXACTLY)


def test_bits_of_floats():
    def model(x):
        return x.view(torch.int32), x.view(torch.uint8), x.double().view(torch.int64), x.half().view(torch.int16)

    assert_matches_eager(model, numbers(), torch.randn(3), **EXACTLY)


def test_floats_of_bits():
    dtypes = *FLOAT8, torch.bfloat16, torch.float16, torch.float32, torch.float64
    bits = torch.randint(256, (4096,), dtype=torch.uint8)
    assert_matches_eager(lambda x: [x.view(dtype).double() for dtype in dtypes], bits, **EXACTLY)


def test_a_float8_weight_takes_one_byte():
    layer = nn.Linear(256, 256, bias=False).to(FLOAT8[0])
    proto = assert_matches_eager(lambda x: x @ layer.weight.t().float(), torch.randn(2, 256))
    assert proto.ByteSize() < 70_000
    assert_refused(lambda x: x.to(FLOAT8[0]), torch.ones(2), match=r"x\.float\(\)")


def test_autocast_to_bfloat16_below_opset_13():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            product = x @ x.T
        product[0] += 0.3
        return product.float()

    assert_matches_eager(model, torch.randint(40, (3, 2)).float(), torch.randint(40, (4, 2)).float(), **EXACTLY)
