"""Autograd Functions, checkpoints and compiled modules are traced through."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import assert_matches_eager
from torch_onnx_legacy import export

INPUTS = torch.randn(2, 3), torch.randn(5, 3)


class Reordered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        first, second = x.sin(), x.cos() * scale
        return second, first, x


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, others):
        return Reordered.apply(x, 2.0)[0].view(x.shape[0], -1) + others[0]


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


reordered = Reordered.apply


def defines_one(x):
    shift = x.mean()

    class Late(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y - shift

    return Late.apply(x)


def writes_in_place(x):
    y = x + 1
    return InPlace.apply(y[:, 1:]), y


@pytest.mark.parametrize(
    "model",
    [
        lambda x: reordered(x, 3.0),
        lambda x: Nested.apply(x, [x * 2]),
        lambda x: Empty.apply(Empty.apply(x)) + 1,
        lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
        pytest.param(
            lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
            marks=pytest.mark.filterwarnings("ignore:None of the inputs"),
        ),
        defines_one,
        writes_in_place,
    ],
)
def test_functions_are_inlined(model):
    assert_matches_eager(model, *INPUTS)


def halves(x, scale: float = 2.0):
    return x[: x.size(0) // 2] * scale


def test_scripted_functions_work_within_a_trace():
    scripted, lazy = torch.jit._script.script(halves), torch.jit._trace._script_if_tracing(halves)
    assert_matches_eager(lambda x: scripted(x, scale=3.0) + lazy(x), *INPUTS)


def test_a_compiled_module_exports_as_the_original():
    layer = nn.Linear(3, 2)
    program = export(torch.compile(layer), INPUTS[0])
    torch.testing.assert_close(program(INPUTS[0]), layer(INPUTS[0]))


def test_a_table_of_torchs_functions_still_finds_the_convolutions():
    factors = {nn.functional.conv1d: 2}
    weight = torch.randn(1, 2, 1)
    assert_matches_eager(lambda x: nn.functional.conv1d(x, weight) * factors[nn.functional.conv1d], INPUTS[0])
