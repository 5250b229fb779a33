"""A trace leaves out heavy arithmetic, and nothing that the model does can tell."""

import pytest
import torch
from torch import nn

from tests.harness import assert_matches_eager
from torch_onnx_legacy import CaptureError, export


class Heavy(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.weight, self.then = nn.Parameter(torch.rand(512, 512) / 256), then

    def forward(self, x):
        return self.then(x, self.weight @ self.weight)


def written_through_a_view(x, product):
    total = torch.zeros(2)
    total[:1] += product.mean()
    return x * total.tolist()[0]


@pytest.mark.parametrize(
    "then",
    [
        lambda x, product: x @ product,
        lambda x, product: x * product.mean().item(),
        lambda x, product: x + 1 if product.sum() > 0 else x,
        lambda x, product: x * product[0].tolist()[1],
        lambda x, product: x * float(product.numpy()[0, 0]),
        lambda x, product: x @ nn.Parameter(product, requires_grad=False),
        lambda x, product: x * (torch.ones(3, dtype=torch.int64) // (product[0, :3] > 0)).sum(),
        written_through_a_view,
    ],
)
def test_what_is_computed_from_a_large_product(then):
    assert_matches_eager(Heavy(then), torch.rand(2, 512), torch.rand(3, 512))


def test_a_size_that_follows_the_values():
    model = Heavy(lambda x, product: x * len((x @ product)[0, :3].nonzero()))
    assert_matches_eager(model, torch.rand(2, 512), torch.zeros(2, 512))


def test_the_model_s_own_checks_and_pytorch_s_still_fail():
    def check(x, product):
        assert product.sum() == 0, "not zero"
        return x

    for then, words in [(check, "not zero"), (lambda x, product: product @ x, "cannot be multiplied")]:
        with pytest.raises(CaptureError, match=words):
            export(Heavy(then), torch.rand(2, 512))


def test_a_hook_is_left_with_the_true_activation():
    kept, model, x = {}, nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU()), torch.randn(1, 32, 80, 80)
    model[0].register_forward_hook(lambda module, args, result: kept.update(result=result))
    export(model, x)
    torch.testing.assert_close(kept.pop("result"), model[0](x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_convolution_keeps_its_strides(layout):
    class Net(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x.contiguous(memory_format=layout))
            y.reshape(-1)[:5] = 7  # It reaches y only if that is row-major.
            return y[..., :2, :6]

    assert_matches_eager(Net(32, 64, 3, padding="same"), torch.randn(1, 32, 80, 80), atol=1e-4)
