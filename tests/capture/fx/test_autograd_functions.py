"""Under `capture="export"` an autograd Function's `symbolic` is used, and nothing is taken from its forward."""

import functools

import pytest
import torch
from torch import nn

from tests import harness
from tests.foreign import support
from tests.foreign.support import assert_runs_like, function_of, sizes
from tests.foreign.test_autograd_functions import INPUTS, PlugIn, UsesPlain
from torch_onnx_legacy import (
    CaptureError,
    FrozenValueError,
    UnsupportedOperatorError,
)

export = functools.partial(support.export, capture="export")


def test_the_symbolic_gets_tensors_weights_sizes_and_python_arguments():
    seen = []

    def symbolic(g, parts, rows, options):
        seen.append(options)
        return g.op("Mul", g.op("Add", *parts), rows)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias, self.linear = nn.Parameter(torch.randn(3)), nn.Linear(3, 2)

        def forward(self, x):
            return self.linear(function([x, self.bias], x.size(0), ("a", 1)))

    function = function_of(lambda xs, rows, _: torch.from_numpy((xs[0] + xs[1]).detach().numpy()) * rows, symbolic)
    harness.assert_matches_eager(Model(), *INPUTS, capture="export")
    assert seen == [("a", 1)]


def test_a_plug_in_has_no_sizes_of_its_dummy():
    proto = export(PlugIn.apply, (torch.randn(1, 9, 4), torch.randn(1, 9, 2)))
    assert harness.op_types(proto) == ["EfficientNMS_TRT"]
    assert [sizes(value) for value in proto.graph.output] == [[None, None], [None, None, None]]


def test_what_follows_a_dummy_uses_the_real_sizes():
    def after(y):
        return y.reshape(y.shape[0] * 3) + torch.arange(y.shape[0]).sum()

    doubled = function_of(lambda x: x[:1], lambda g, x: g.op("Concat", x, x, axis_i=0))
    proto = export(lambda x: after(doubled(x)), INPUTS[0], dynamic_axes={"x0": [0]})
    assert_runs_like(proto, lambda x: after(torch.cat([x, x])), *INPUTS)


@pytest.mark.parametrize("use", [lambda y: y * len([0] * y.shape[0]), lambda y: y if y.shape[0] > 1 else -y])
def test_python_may_use_a_size_only_if_the_symbolic_fixes_it(use):
    same = function_of(torch.sin, lambda g, x: g.op("Sin", x))
    harness.assert_matches_eager(lambda x: use(same(x)), INPUTS[0], capture="export")
    unknown = function_of(torch.sin, lambda g, x: g.op("vendor::Sin", x))
    with pytest.raises(FrozenValueError, match="known only at run time"):
        export(lambda x: use(unknown(x)), INPUTS[0])


def test_without_inlining_a_function_needs_a_symbolic():
    with pytest.raises(UnsupportedOperatorError, match=r"(?s)Plain.*autograd_inlining=True"):
        export(UsesPlain(), INPUTS[0], autograd_inlining=False)


class Writes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.mul_(2) + 0

    @staticmethod
    def symbolic(g, x):
        return g.op("Add", x, x)


@pytest.mark.parametrize(
    "model",
    [lambda x: Writes.apply(x + 1), lambda x: torch.cond(x.sum() > 0, lambda x: Writes.apply(x + 1), torch.sin, (x,))],
)
def test_what_cannot_be_kept_whole_is_refused(model):
    with pytest.raises(CaptureError, match=r'Writes whole.*capture="trace"'):
        export(model, INPUTS[0])


def test_an_inherited_forward_without_a_context_and_an_apply_that_was_bound_earlier():
    class Base(torch.autograd.Function):
        @staticmethod
        def forward(x, slope=0.5):
            return x.max(x * slope), "kept"

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output[0])

    class Leaky(Base):
        @staticmethod
        def symbolic(g, x, slope):
            return g.op("LeakyRelu", x, alpha_f=slope)

    apply = Leaky.apply
    proto = harness.assert_matches_eager(lambda x: Base.apply(apply(x)[0])[0], *INPUTS, capture="export")
    assert harness.op_types(proto) == ["LeakyRelu", "Mul", "Max"]
