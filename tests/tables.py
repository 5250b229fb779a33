"""Tables of small models that share their inputs, and inputs with the values that trip operators up."""

import math

import pytest
import torch

from tests.harness import assert_matches_eager


def cases(table, *opsets):
    """Parametrizes a test with `model` and `opset`."""
    rows = [pytest.param(model, opset, id=f"{name}-{opset}") for name, model in table.items() for opset in opsets]
    return pytest.mark.parametrize(("model", "opset"), rows)


def check(model, make, shapes, opset, **options):
    """Export on `make(*shapes[0])`, and compare on every shape."""
    return assert_matches_eager(model, *(make(*shape) for shape in shapes), opset=opset, **options)


def normal(*shape):
    return torch.randn(shape)


def tied(*shape):
    return torch.randint(-2, 3, shape).float()


def awkward(*shape):
    """Ties, NaN and infinities, with lines that have none of the latter too."""
    x = tied(*shape)
    for special in (math.nan, math.inf, -math.inf):
        x[torch.rand(shape) < 0.08] = special
    return x


def huge(*shape):
    """Integers, with ties, that float64 cannot tell apart."""
    return torch.randint(-1, 2, shape) * 2**59 + torch.randint(-2, 3, shape)


def truths(*shape):
    return torch.rand(shape) < 0.5
