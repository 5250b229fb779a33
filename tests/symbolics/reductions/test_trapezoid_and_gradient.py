"""Derivatives and integrals of samples, along axes of any length."""

import pytest
import torch

from tests.tables import cases, check, normal


def places(x):
    return (x[0].abs() + 0.5).cumsum(0)


MODELS = {
    "gradient": torch.gradient,
    "gradient_second_order": lambda x: torch.gradient(x, spacing=[0.5, 2], edge_order=2),
    "gradient_uneven": lambda x: [torch.gradient(x, spacing=[places(x)], dim=1, edge_order=n) for n in (1, 2)],
    "gradient_of_integers": lambda x: torch.gradient((x * 9).long(), spacing=0.5, dim=0),
    "trapezoid": lambda x: (torch.trapezoid(x, dx=0.3, dim=0), torch.trapz(x.T, places(x), dim=0)),
    "trapezoid_of_one_sample": lambda x: torch.trapezoid(x[:1], dim=0),
    "cumulative_trapezoid": lambda x: (torch.cumulative_trapezoid(x, x.exp()), torch.cumulative_trapezoid(x.long())),
}


@cases(MODELS, 11, 13)
@pytest.mark.as_script("does not compile", only="gradient_second_order-.*")
def test_at_any_length(model, opset):
    check(model, normal, [(4, 5), (3, 3), (6, 9)], opset)
