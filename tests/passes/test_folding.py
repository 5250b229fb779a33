"""What is computed from weights alone is folded into them, and no weight is stored twice."""

import numpy as np
import onnx
import pytest
import torch
from parameterized import parameterized
from torch import nn

from tests.harness import assert_matches_eager, export, op_types, session


def with_statistics(norm):
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        if tensor is not None:
            tensor.data.uniform_(0.5, 2)
    return norm


def stored_elements(proto):
    return sum(int(np.prod(tensor.dims)) for tensor in proto.graph.initializer)


@parameterized.expand(
    [
        ("plain", lambda: nn.Conv2d(4, 6, 3), True, "Conv"),
        ("grouped_without_bias", lambda: nn.Conv2d(4, 6, 3, groups=2, bias=False), False, "Conv"),
        ("transposed", lambda: nn.ConvTranspose2d(4, 6, 2, groups=2), True, "ConvTranspose"),
        ("weight_norm", lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3)), True, "Conv"),
    ]
)
def test_batch_norm_folds_into_the_convolution(_, convolution, affine, op_type):
    model = nn.Sequential(convolution(), with_statistics(nn.BatchNorm2d(6, affine=affine)))
    proto = assert_matches_eager(model, torch.randn(2, 4, 5, 5), torch.randn(1, 4, 6, 7))
    assert op_types(proto) == [op_type]
    assert len(proto.graph.initializer) == 2


class Branches(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.conv = how, nn.Conv1d(2, 2, 1)
        self.norms = nn.ModuleList(with_statistics(nn.BatchNorm1d(2)) for _ in range(2))

    def forward(self, x):
        y = self.conv(x)
        if self.how == "result used twice":
            return self.norms[0](y), y
        return self.norms[0](y), self.norms[self.how == "two norms"](self.conv(x * 2))


@pytest.mark.parametrize(("how", "norms"), [("result used twice", 1), ("two norms", 2), ("called twice", 0)])
def test_a_shared_convolution_folds_only_if_all_its_uses_agree(how, norms):
    proto = assert_matches_eager(Branches(how), torch.randn(1, 2, 3))
    assert op_types(proto).count("BatchNormalization") == norms
    assert sum(tensor.dims == [2, 2, 1] for tensor in proto.graph.initializer) == 1


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("dim", [0, 2, None])
def test_weight_norm_folds(norm, dim):
    model, x = norm(nn.Conv1d(2, 4, 3), dim=dim), torch.randn(1, 2, 5)
    proto = export(model, x)
    assert op_types(proto) == ["Conv"]
    np.testing.assert_allclose(
        session(proto.SerializeToString()).run(None, {"x0": x.numpy()})[0], model(x).detach(), atol=1e-6
    )


def test_linear_is_gemm_on_matrices_and_matmul_plus_add_otherwise():
    layer = nn.Linear(3, 4)
    flat, deep = (assert_matches_eager(layer, torch.randn(shape)) for shape in ((2, 3), (2, 5, 3)))
    assert (op_types(flat), op_types(deep)) == (["Gemm"], ["MatMul", "Add"])
    assert [tensor.name for tensor in flat.graph.initializer] == ["weight", "bias"]


def test_tied_weights_are_stored_once():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    model[1].weight = model[0].weight
    proto = assert_matches_eager(model, torch.randint(50, (2, 3)))
    assert [tensor.name for tensor in proto.graph.initializer] == ["0.weight"]


def test_parameters_on_the_same_memory_are_stored_once():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight = nn.Parameter(model[0].weight.data)
    assert stored_elements(assert_matches_eager(model, torch.randn(2, 8))) == 64


def test_weights_with_equal_values_stay_apart_and_need_no_identity():
    model = nn.Sequential(nn.LayerNorm(3), nn.LayerNorm(3))
    proto = assert_matches_eager(model, torch.randn(2, 3))
    assert [tensor.name for tensor in proto.graph.initializer] == list(model.state_dict())
    assert "Identity" not in op_types(proto)


def test_a_broadcast_is_not_spelled_out():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.token = nn.Parameter(torch.randn(1, 64))

        def forward(self, x):
            return torch.cat([self.token.expand(500, -1), torch.ones(2000, 64), x]), torch.zeros(3000, 3000)[:2] + 1

    assert assert_matches_eager(Model(), torch.randn(1, 64)).ByteSize() < 2000


def test_dead_code_and_repeated_code_leave_no_nodes():
    def model(x):
        torch.linalg.eigvals(x)
        return x.t().t().exp() + x.exp()

    assert op_types(assert_matches_eager(model, torch.randn(2, 2))) == ["Exp", "Add"]


def network():
    return nn.Sequential(nn.Conv1d(2, 3, 1), with_statistics(nn.BatchNorm1d(3)), nn.Linear(4, 2), nn.Flatten(0)).eval()


def test_folding_can_be_turned_off():
    proto = assert_matches_eager(network(), torch.randn(1, 2, 4), do_constant_folding=False)
    assert {"BatchNormalization", "Transpose"} <= set(op_types(proto))


@pytest.mark.parametrize("options", [{"export_params": False}, {"keep_initializers_as_inputs": True}])
def test_weights_as_inputs_are_the_state_dicts_own(options):
    x, other = torch.randn(1, 2, 4), network()
    proto = export(network(), x, **options)
    weights = {name: tensor.numpy() for name, tensor in other.state_dict().items() if "num_batches" not in name}
    assert [value.name for value in proto.graph.input] == ["x0", *weights]
    assert len(proto.graph.initializer) == (len(weights) if "export_params" not in options else 0)
    (result,) = session(proto.SerializeToString()).run(None, {"x0": x.numpy(), **weights})
    np.testing.assert_allclose(result, other(x).detach(), atol=1e-5)
    onnx.checker.check_model(proto)
