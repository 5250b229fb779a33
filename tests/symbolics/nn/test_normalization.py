import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.harness import assert_matches_eager

aten = torch.ops.aten
LAYERS = {
    "layer": lambda: nn.LayerNorm(5),
    "layer_without_affine": lambda: nn.LayerNorm(5, elementwise_affine=False),
    "layer_without_bias": lambda: nn.LayerNorm(5, bias=False),
    "rms": lambda: nn.RMSNorm(5),
    "batch": lambda: nn.BatchNorm2d(4),
    "batch_without_statistics": lambda: nn.BatchNorm2d(4, track_running_stats=False),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "instance_with_statistics": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "weight": lambda: parametrizations.weight_norm(nn.Linear(5, 3)),
    "weight_as_a_whole": lambda: parametrizations.weight_norm(nn.Linear(5, 3), dim=None),
    "spectral": lambda: parametrizations.spectral_norm(nn.Linear(5, 3)),
}


def randomized(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return layer


@pytest.mark.parametrize(("dtype", "opset"), [(torch.float32, 9), (torch.float32, 17), (torch.float64, 17)])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.as_script("does not compile", only="spectral-.*")
@pytest.mark.as_script("does not run", only="(weight|weight_as_a_whole)-.*")
def test_layers_with_dynamic_axes(name, dtype, opset):
    examples = (torch.randn(shape, dtype=dtype) + 3 for shape in ((2, 4, 3, 5), (3, 4, 7, 5)))
    spoiled = torch.randn(3, 4, 2, 5, dtype=dtype)
    spoiled[0, 0, 0, 0], spoiled[1, 3, 1, 2] = math.nan, math.inf
    assert_matches_eager(randomized(LAYERS[name]()).to(dtype), *examples, spoiled, opset=opset)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", ["layer", "rms", "batch", "group"])
def test_layers_take_an_empty_batch(name, opset):
    assert_matches_eager(LAYERS[name](), torch.randn(2, 4, 3, 5), torch.randn(0, 4, 3, 5), opset=opset)


@pytest.mark.parametrize("name", ["layer", "rms", "instance", "group"])
def test_half_precision_variance_does_not_overflow(name):
    assert_matches_eager(LAYERS[name]().half(), (torch.randn(2, 4, 3, 5) * 1000).half(), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.as_script("loses 1 case")
def test_functional_norms(opset):
    def model(x):
        return F.normalize(x), F.normalize(x, 1, -1), F.local_response_norm(x, 2), F.local_response_norm(x, 3, 0.5)

    assert_matches_eager(model, torch.randn(2, 4, 3, 5), torch.randn(3, 4, 7, 5), opset=opset)


@pytest.mark.parametrize("opset", [9, 17])
def test_native_forms_return_their_statistics(opset):
    def model(x, w, b):
        return (
            aten.native_layer_norm(x, [4], w, b, 1e-3),
            aten.native_group_norm(x, w, None, x.shape[0], 4, 4, 2, 1e-3),
            aten.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-3),
            aten.native_batch_norm(x, None, b, b, w, False, 0.1, 1e-3),
            aten._native_batch_norm_legit(x, w, b, True, 0.1, 1e-3),
            aten._native_batch_norm_legit(x, w, b, b, w, False, 0.1, 1e-3),
            aten._native_batch_norm_legit_no_training(x, w, b, b, w, 0.1, 1e-3),
            aten._batch_norm_no_update(x, w, b, b, w, 0.1, 1e-3),
            aten._weight_norm_interface(x, w.reshape(1, 1, 4), 2),
        )

    examples = ((torch.randn(batch, 4, 4), torch.rand(4), torch.randn(4)) for batch in (2, 3))
    assert_matches_eager(model, *examples, opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.as_script("loses 1 case")
def test_similarities_broadcast_and_survive_zero_vectors(opset):
    def model(a, b):
        return F.cosine_similarity(a, b), F.cosine_similarity(a, b, 0), F.pairwise_distance(a, b, 3, keepdim=True)

    assert_matches_eager(model, (torch.randn(3, 4), torch.randn(4)), (torch.zeros(5, 2), torch.randn(2)), opset=opset)
