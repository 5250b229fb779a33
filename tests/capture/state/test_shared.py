"""State outside the instance: in a global, or on the class."""

import pytest
import torch
from torch import nn

from torch_onnx_legacy import StateError, export

TOTAL = torch.zeros(3)


class InAGlobal(nn.Module):
    def forward(self, x):
        return TOTAL.add_(x) * 2


class OnTheClass(nn.Module):
    total = torch.zeros(3)

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.mark.parametrize("kind", [InAGlobal, OnTheClass])
def test_shared_state_is_refused_or_carried(kind):
    x = torch.randn(3)
    with pytest.raises(StateError, match=r"(?i)total"):
        export(kind(), x)
    program = export(kind(), x, state=True)
    torch.testing.assert_close([program(x) for _ in range(3)], [x * 2, x * 4, x * 6])
    assert not TOTAL.any() and not OnTheClass.total.any()
