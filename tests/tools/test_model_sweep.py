"""The sweep's verdicts, on a model that needs none of the libraries that it sweeps."""

import os

import pytest
import torch
from torch import nn

from tools.sweeps import models


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.setattr(models.Fallback, "__call__", models.Fallback.__call__)  # The sweep wraps it for good.
    return models


class ZeroHead(nn.Linear):
    def __init__(self, finish):
        super().__init__(4, 4)
        nn.init.zeros_(self.weight)
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x))


@pytest.mark.parametrize(
    "verdict, finish",
    [
        ("ok", lambda y: y),
        ("WRONG", lambda y: y * (1.001 if torch.onnx.is_in_onnx_export() else 1)),
        ("WRONG", lambda y: y[:2] if torch.onnx.is_in_onnx_export() else y),
        ("BLIND", lambda y: y * 1e-6 + 1),
    ],
)
def test_verdicts(sweep, verdict, finish):
    case = sweep.Case(ZeroHead(finish), lambda batch, _: (torch.randn(batch, 4),), [{0: "batch"}])
    assert sweep.check(lambda: case, {})[0] == verdict


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_crash_costs_one_model(sweep):
    assert sweep.check_in_child(lambda: os._exit(1), {})[0] == "CRASHED"
