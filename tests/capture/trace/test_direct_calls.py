"""The commonest calls are recorded without PyTorch's tracer, and unusual forms of them with it."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager
from torch_onnx_legacy import FrozenValueError, export

CALLS = {
    "sizes": lambda x: x.view(x.size(0), x.shape[-1], 1).permute(2, 0, 1).reshape([x.size()[0], -1]),
    "a size": lambda x: x.view(x.shape).reshape(x.size(dim=0) * 4),
    "by name": lambda x: F.linear(x, weight=x).transpose(dim0=0, dim1=1).reshape(shape=(-1,)),
    "numbers": lambda x: (2 + 0.5 * x - 1) * 3 + (x > 0) * 2 + (x.int() + 1.5) + x.pow(2) + torch.pow(2, x),
    "in place": lambda x: torch.relu_((y := x * 2).__iadd__(x).__iadd__(1)) + y,
    "keywords": lambda x: torch.addmm(x[0], x, x.t() @ x, beta=2, alpha=0.5) + F.gelu(x, approximate="tanh"),
    "out": lambda x: (torch.tanh(x, out=(y := x * 2)), y),
    "attention": lambda x: F.scaled_dot_product_attention(
        y := x[None], y, y, attn_mask=None, is_causal=True, scale=2.0
    ),
    "no dropout": lambda x: F.dropout(x, 0.5, training=False) + x.t().contiguous().expand(2, -1, x.size(0)).sum(),
    "a dtype": lambda x: x.view(torch.float32).view((-1,)),
    "a scalar": lambda x: x.sum().view(1).view(()).reshape(1, 1),
    "an element": lambda x: x.view(torch.tensor(2), -1),
    "unbound": lambda x: torch.Tensor.transpose(x, 0, 1) * torch.Tensor.size(x, 0),
}


@pytest.mark.parametrize("call", CALLS)
def test_each_form_of_a_call(call):
    assert_matches_eager(CALLS[call], torch.randn(3, 4), torch.randn(5, 4))


def test_a_tensor_subclass_finds_the_method_in_its_table():
    class Halving(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args) / 2 if func in halved else func(*args, **kwargs or {})

    halved = {torch.Tensor.transpose, F.linear}
    x = torch.randn(3, 4)
    assert_matches_eager(lambda x: x.as_subclass(Halving).transpose(0, 1) + F.linear(x.as_subclass(Halving), x)[0], x)


def test_a_convolution_that_fails_on_the_example_and_is_caught_is_refused():
    def model(x):
        try:
            return F.conv1d(x, torch.ones(1, 1, 50))
        except RuntimeError:
            return x * 2

    with pytest.raises(FrozenValueError, match="conv1d"):
        export(model, torch.randn(1, 1, 3), dynamic_axes={"x": [2]})
