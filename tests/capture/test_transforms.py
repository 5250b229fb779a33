"""Autograd and `torch.func` in forward, under the default capture."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.nn.attention.flex_attention import flex_attention

from tests.harness import assert_matches_eager, assert_stops, export, randn, run
from torch_onnx_legacy import FrozenValueError, UnsatisfiedDependencyError


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def slope_of(function):
    @torch.enable_grad()
    def slope(x, *others):
        return torch.autograd.grad(function(x := x.detach().requires_grad_(), *others).sin().sum(), x)[0]

    return slope


def test_forces_at_any_number_of_atoms():
    energy = mlp().requires_grad_(False)
    model = slope_of(lambda x: energy(x)[:, 0] * torch.cdist(x, x[1:] + 1).mean(1))
    assert_matches_eager(model, torch.randn(4, 3), torch.randn(6, 3))


class ActivationMap(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 2, 1)
        self.head = nn.Sequential(
            nn.Conv2d(2, 2, 3, 2), nn.MaxPool2d(2, 1), nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(3, 2)
        )

    @torch.enable_grad()
    def forward(self, x):
        (maps := self.stem(x)).register_hook(lambda grad: setattr(self, "slope", grad))
        self.head(maps).square().sum().backward()
        return (self.slope * maps).detach()


def test_backward_with_a_hook_leaves_the_model_as_it_was():
    model = ActivationMap()
    assert_matches_eager(model, *randn((2, 1, 9, 10), (3, 1, 9, 10)))
    assert not hasattr(model, "slope")
    assert all(x.grad is None for x in model.parameters())


def test_a_model_that_counts_on_grad_mode():
    proto = export(lambda x: torch.autograd.grad(x.requires_grad_().sin().sum(), x), torch.randn(3), verify=True)
    torch.testing.assert_close(run(proto, x := torch.randn(3))[0], x.cos())


def test_a_model_that_keeps_a_gradient_and_counts_on_grad_mode():
    def slope(x):
        (y := x.requires_grad_().sin()).retain_grad()
        y.square().sum().backward()
        return y.grad

    torch.testing.assert_close(run(export(slope, torch.randn(3)), x := torch.randn(3))[0], 2 * x.sin())


def test_a_gradient_that_adds_up_over_calls_is_refused():
    layer = nn.Linear(3, 1)
    with pytest.raises(FrozenValueError, match="zero_grad"):
        export(lambda x: layer(x).sum().backward() or layer.weight.grad, torch.randn(3))
    assert layer.weight.grad is None


def test_the_gradients_that_a_model_has_are_kept():
    class Slope(nn.Linear):
        def forward(self, x):
            with torch.enable_grad():
                return torch.autograd.grad(super().forward(x := x.detach().requires_grad_()).sin().sum(), x)[0]

    model = Slope(3, 2).eval()
    model.weight.grad = gradient = torch.randn(2, 3)
    assert_matches_eager(model, torch.randn(3))
    assert model.weight.grad is gradient and model.bias.grad is None


def test_a_size_that_would_broadcast_is_guarded():
    proto = export(slope_of(torch.mul), randn(3, 3), randn(4, 4))
    assert_stops(proto, randn(1, 4))


def test_jacobians_of_each_row():
    net = mlp()
    model = lambda x: (torch.vmap(func.jacrev(net))(x), func.jvp(net, (x,), (x.cos(),)))  # noqa: E731
    assert_matches_eager(model, *randn((4, 3), (1, 3)))


def test_a_step_of_learning_with_functional_call():
    net = nn.Sequential(nn.Conv1d(2, 4, 3, 2, groups=2), nn.ConvTranspose1d(4, 2, 3, 2, output_padding=1))

    def adapted(x):
        weights = dict(net.named_parameters())
        slopes = func.grad(lambda weights: F.mse_loss(func.functional_call(net, weights, x), x))(weights)
        return func.functional_call(net, {name: weights[name] - slopes[name] for name in weights}, x)

    before = list(net.parameters())
    assert_matches_eager(adapted, torch.randn(2, 2, 8))
    assert all(a is b for a, b in zip(before, net.parameters()))


def test_functional_call_of_a_module_without_weights():
    templates = [nn.Linear(3, 2, bias=False, device="meta")]
    assert_matches_eager(lambda x, w: func.functional_call(templates[0], {"weight": w}, x), randn((4, 3), (2, 3)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    slopes = torch.rand(2)

    def attend(x):
        return flex_attention(x, x, x, lambda score, b, h, i, j: torch.where(i >= j, score - slopes[h] * i * j, -1e9))

    assert_matches_eager(attend, *randn((2, 2, 5, 16), (2, 2, 7, 16)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_other_models_are_still_checked_if_flex_attention_loses_a_private_name(monkeypatch):
    monkeypatch.delattr(sys.modules["torch._higher_order_ops.flex_attention"], "math_attention")
    with pytest.raises(UnsatisfiedDependencyError, match=r"lacks a name .*math_attention"):
        export(lambda x: flex_attention(x, x, x), torch.randn(1, 1, 2, 16))
    with pytest.raises(FrozenValueError):
        export(lambda x: x + torch.jit.is_tracing(), torch.randn(2))
