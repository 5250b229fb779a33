"""`op_level_debug=True`."""

import linecache

import pytest
import torch
from torch import nn

from tests.verification.support import faulty
from torch_onnx_legacy import ExportWarning, FrozenValueWarning, VerificationError, export


class Block(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def forward(self, x):
        x = x.clone()
        x[:, :2] += x.shape[1]
        return self.operator(x)


def test_the_first_wrong_operator_comes_with_its_module_line_and_error():
    (first, name), (second, _) = faulty(lambda g, x: x * 2.0 + 0.25), faulty(lambda g, x: x)
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Tanh(), Block(first)), Block(second))
    with pytest.raises(VerificationError, match=rf"(?s){name}, in 1\.1\n.*self.operator\(x\).*up to 0.25") as caught:
        export(model, torch.randn(2, 3), op_level_debug=True)
    found = caught.value.report.first_mismatch
    assert (found.operator, found.module, found.max_error) == (name, "1.1", pytest.approx(0.25, abs=1e-5))
    assert linecache.getline(found.file, found.line).strip() == "return self.operator(x)"


def test_an_operator_that_is_wrong_only_at_another_size_is_found():
    operator, name = faulty(lambda g, x: x * 2.0, lambda x: x * len(x))
    with pytest.raises(VerificationError, match=f"differs is {name}"):
        export(lambda x: operator(x).sin(), torch.randn(2), dynamic_axes={"x": [0]}, op_level_debug=True)


def test_a_difference_that_reaches_no_output_is_a_warning():
    operator, name = faulty(lambda g, x: x * 3.0)
    with pytest.warns(ExportWarning, match=f"(?s)No output differs.*{name}"):
        export(lambda x: operator(x).sign(), torch.randn(4), op_level_debug=True)


def test_kernels_that_reshape_their_own_result_raise_no_alarm():
    assert export(lambda v, m: v @ m, (torch.randn(4), torch.randn(4, 3)), op_level_debug=True).verification.passed


def test_a_frozen_branch_is_blamed_on_no_operator():
    def model(x):
        return x.sin() if x.shape[0] == 2 else x

    with pytest.warns(FrozenValueWarning), pytest.raises(VerificationError, match="None of the 1 operators") as caught:
        export(model, torch.randn(2), dynamic_axes={"x": [0]}, op_level_debug=True, allow_frozen_values=True)
    assert caught.value.report.first_mismatch is None
