import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, assert_refused


def noise(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def written(z, x):
    out = torch.zeros(z.shape[0], 6, dtype=z.dtype)
    out[:, :4] = z
    out[:, 5] = x[:, 0]
    out[:, 1:3] *= 2j
    out[0, 4] = 1 - 1j
    out.imag[:, 0] = 3
    out.real.mul_(2)
    torch.view_as_real(out)[:, 2] += 1
    out[:, [0, 3]] = z[:, :2]
    return out


CASES = {
    "parts": lambda z, x: (z.real, z.imag, z.conj(), z.abs(), z.angle(), z.sgn(), torch.view_as_real(z), x.conj()),
    "making": lambda z, x: (torch.complex(x, x[:1]), torch.polar(x, x * 3), torch.view_as_complex(x.view(-1, 2, 2))),
    "casts": lambda z, x: (z.to(torch.complex128), x.cfloat(), z.bool(), x.type_as(z), x.long().to(z)),
    "sums": lambda z, x: (z + x, x - z, z + 1, 2j - z, x + 1j, -z, torch.add(z, z[:1], alpha=2j), z[:1] + x),
    "products": lambda z, x: (z * z, z * x, x * 2j, z / z.flip(1), x / z, z / 2, 1 / z, z / (1 + 2j), z * x.shape[0]),
    "promotion": lambda z, x: (z * x.double(), z * x.long(), x.long() * 1j, x.double() * z[0, 0], z * x[0, 0].double()),
    "extremes": lambda z, x: ((z * 1e30) / (z.flip(1) * 1e30), (z * 1e30).abs(), (z * 0).sqrt(), (z * 0) ** 1.5),
    "functions": lambda z, x: (z.exp(), z.log(), z.sqrt(), z.sin(), z.cos(), z.sinh(), z.cosh(), torch.exp(1j * x)),
    "powers": lambda z, x: (z**2, z**-3, z**0, z**0.5, z**1.7, z**z, 2**z, z**x, z.square()),
    "choices": lambda z, x: (torch.where(x > 0, z, x), torch.where(x > 0, z, 1j), z.masked_fill(x > 0, 2), z == z[:1]),
    "reductions": lambda z, x: (z.sum(), z.sum(0, True), z.mean(1), z.cumsum(1), torch.linalg.vector_norm(z, dim=1)),
    "matrices": lambda z, x: (z @ z.mH, z.T @ z, torch.vdot(z[0], z[1]), torch.einsum("ab,cb,cd->ad", z, z, z)),
    "views": lambda z, x: (z.reshape(-1, 2), z[:, None, 1:], z.t(), *z.chunk(2, 1), z[:1].expand_as(x), z[x > 0]),
    "moves": lambda z, x: (torch.cat([z, x]), torch.stack([z, z]), z.roll(1, 0), F.pad(z, (1, 2), value=3.0)),
    "factories": lambda z, x: (torch.ones_like(z), z.new_zeros(x.shape[0]), torch.full(x.shape, 2j), z.new_ones(2)),
    "tail": lambda z, x: (z.tan(), z.tanh(), (z * 200).tanh(), z.rsqrt(), z.log2(), z.log10(), z.var(1), z.std()),
    "by index": lambda z, x: (z.gather(1, x.argsort(1)), z.scatter(1, x.argsort(1), z), z.masked_scatter(x > 0, z)),
    "writes": written,
}


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.as_script("does not compile", only="(products|writes)-.*")
@pytest.mark.as_script("loses 1 case", only="casts-.*")
def test_complex_operators(name, opset):
    examples = [(noise(rows, 4), torch.randn(rows, 4)) for rows in (3, 5)]
    assert_matches_eager(CASES[name], *examples, opset=opset)


def test_overflow_leaves_a_zero_part_alone():
    assert_matches_eager(lambda z: (z.exp(), z.sinh(), (z * 1j).sin()), torch.tensor([100 + 0j, -100 + 0j]))


@pytest.mark.as_script("does not compile")
def test_python_numbers_keep_double_precision():
    z = noise(3, dtype=torch.complex128)
    assert_matches_eager(lambda z: (z * 0.1 + (0.3 - 0.7j), z.real * 0.1j), z, rtol=1e-13, atol=0)


@pytest.mark.parametrize("layer", [nn.Linear(6, 2, dtype=torch.cfloat), nn.Conv1d(3, 2, 3, dtype=torch.cfloat)])
def test_layers_with_complex_parameters(layer):
    assert_matches_eager(layer, noise(2, 3, 6), noise(4, 3, 6))


@pytest.mark.as_script("does not compile")
def test_rotary_embedding():
    table = torch.polar(torch.ones(16, 4), torch.outer(torch.arange(16.0), torch.rand(4)))

    def rotate(q):
        pairs = torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))
        turns = table[: q.shape[1]].view(1, q.shape[1], 1, pairs.shape[-1])
        return torch.view_as_real(pairs * turns).flatten(3).type_as(q)

    assert_matches_eager(rotate, torch.randn(2, 5, 3, 8), torch.randn(3, 9, 3, 8))


def test_a_write_through_a_conjugated_view_is_refused():
    assert_refused(lambda z: (y := z * 2, y.conj().add_(1j))[0], noise(3), match="conjugated")
