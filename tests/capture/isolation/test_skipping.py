"""A trace leaves out heavy arithmetic, and nothing that the model does can tell."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager
from torch_onnx_legacy import CaptureError, FrozenValueError, FrozenValueWarning, export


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


def scaled_in_part(y):
    y[:, :2] *= 3
    return y.relu_()


def added_to_zeros(y):
    total = torch.zeros(y.shape)
    total += y
    return total


WEIGHT = nn.Parameter(torch.rand(64, 64) / 64)
LAYERS = {
    "norms": lambda y: F.layer_norm(F.gelu(y), [64]).softmax(1) + F.group_norm(y, 4),
    "pools": lambda y: F.interpolate(F.max_pool2d(y[None], 2), scale_factor=2),
    "attention": lambda y: F.scaled_dot_product_attention(*[y[None]] * 3),
    "masked": lambda y: F.scaled_dot_product_attention(*[y[None]] * 3, attn_mask=torch.ones(64, 64).tril() > 0),
    "permuted": lambda y: (y.transpose(0, 2) * 2).contiguous().sigmoid(),
    "masks": lambda y: torch.where(y > 0.5, y, -y).sum(0),
    "strided product": lambda y: F.linear(y.transpose(1, 2), WEIGHT, WEIGHT[0]),
    "slice": scaled_in_part,
    "zeros": added_to_zeros,
}


@pytest.mark.parametrize("layers", LAYERS)
def test_layers_after_a_large_product_are_checked_without_a_further_run(layers):
    calls = []

    def then(x, product):
        calls.append(None)
        return LAYERS[layers](product.view(64, 64, 64) * x)

    (model := Heavy(then)).further = WEIGHT
    export(model, torch.rand(64))
    assert len(calls) == 3  # Two captures, and eager PyTorch.
    assert_matches_eager(model, torch.rand(64), atol=1e-3)


def through_numpy(y):
    y.numpy()[0] = 0
    return y


def in_a_thread(y):
    (thread := threading.Thread(target=y.clamp_, args=(-1e9, 1e9))).start()
    thread.join()
    return y


@pytest.mark.parametrize(
    ("traced", "untraced"),
    [
        (torch.tanh, torch.sigmoid),
        (lambda y: y.softmax(-1), lambda y: y.softmax(-2)),
        (lambda y: y * -1, lambda y: y * -2),
        (lambda y: y + y.t(), lambda y: y + y),
        (lambda y: y[:256] * 2, lambda y: y[256:] * 2),
        (lambda y: y, lambda y: y.mul_(2)),
        (lambda y: y, scaled_in_part),
        (lambda y: y, through_numpy),
        (in_a_thread, in_a_thread),
        (lambda y: F.max_pool2d(y[None], 2, return_indices=True)[1], lambda y: torch.zeros(1, 256, 256).long()),
    ],
)
def test_a_difference_in_skipped_layers_is_found(traced, untraced):
    model = Heavy(lambda x, product: (traced if torch.jit.is_tracing() else untraced)(product * x) * 2)
    with pytest.raises(FrozenValueError):
        export(model, torch.rand(512))


def test_a_buffer_that_skipped_arithmetic_writes_keeps_its_values():
    model = Heavy(lambda x, product: x + model.total.add_(product).relu_())
    model.register_buffer("total", torch.ones(512, 512))
    export(model, torch.rand(512), state=False)
    assert torch.equal(model.total, torch.ones(512, 512))


def test_a_value_that_is_frozen_in_another_thread_is_the_example_s():
    def then(x, product):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(torch.mean, product * x).result()

    model, x = Heavy(then), torch.rand(512)
    with pytest.warns(FrozenValueWarning):
        program = export(model, x, allow_frozen_values=True)
    torch.testing.assert_close(program(x), model(x))
