import pytest
import torch

from tests.harness import assert_matches_eager


def weighted(x):
    return torch.cov(x, correction=2, fweights=torch.arange(x.shape[1]) + 1, aweights=x[0].abs().double())


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize("model", [torch.cov, torch.corrcoef, weighted, lambda x: torch.corrcoef(x[0].long())])
def test_any_number_of_observations(model, opset):
    assert_matches_eager(model, torch.randn(3, 5) * 4, torch.randn(3, 8) * 4, opset=opset)
