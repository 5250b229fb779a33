"""Products of 8-bit tensors, which ONNX Runtime's optimizer turns into integer kernels."""

import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn

from tests.harness import assert_matches_eager, export
from tests.symbolics.quantized.support import PER_CHANNEL, forms, statically, weight_dtypes

decomposed = torch.ops.quantized_decomposed
Types = onnx.TensorProto
PRODUCTS = {
    "conv": lambda x, w: nn.functional.conv2d(x[..., None, None], w.reshape(32, 32, 1, 1)),
    "gemm": nn.functional.linear,
    "matmul": lambda x, w: nn.functional.linear(x[None], w),
}


def rounded(x, scale, dtype):
    grid = scale, torch.iinfo(dtype).min, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid)


class Layer(nn.Module):
    def __init__(self, product, activations, weights):
        super().__init__()
        self.product, self.activations, self.weights = PRODUCTS[product], activations, weights
        self.register_buffer("weight", torch.randint(60, 127, (32, 32), dtype=torch.int8))
        self.floats = nn.Parameter(torch.rand(32, 32) / 2 + 0.5)

    def forward(self, x):
        weight, limits = self.floats, (-128, 127, torch.int8)
        if self.weights == "tensor":
            weight = decomposed.dequantize_per_tensor(self.weight, 1 / 127, 0, *limits)
        elif self.weights == "channel":
            weight = decomposed.dequantize_per_channel(self.weight, torch.full((32,), 1 / 127), None, 0, *limits)
        if self.activations is None:
            return self.product(x, weight)
        return rounded(self.product(rounded(x, 1 / 255, self.activations), weight), 0.1, self.activations)


@pytest.mark.parametrize("weights", ["tensor", "channel", "float"])
@pytest.mark.parametrize("activations", [torch.uint8, torch.int8, None])
@pytest.mark.parametrize("product", PRODUCTS)
def test_the_optimizer_does_not_change_a_product(product, activations, weights):
    model, x = Layer(product, activations, weights), torch.rand(16, 32)
    proto = assert_matches_eager(model, x, opset=13, rtol=0, atol=0.101 if activations else 1e-4)
    if weights != "float":
        assert weight_dtypes(proto) == {Types.UINT8 if activations else Types.INT8}


@forms
@pytest.mark.parametrize("build", [lambda: nn.Conv1d(32, 4, 1), lambda: nn.Linear(32, 4, bias=False)])
def test_inputs_beyond_the_calibrated_seven_bits(build, form, opset, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack", raising=False)  # The x86 engine saturates.
    layer, x = build(), torch.zeros(2, 32, 32)
    nn.init.uniform_(layer.weight, 0.8, 1)
    x[0] = 1
    model = statically(layer, [x], PER_CHANNEL).append(torch.ao.nn.quantized.DeQuantize())
    x[1, :8, :8] = 2
    assert_matches_eager(model, x, opset=opset, quantization=form, rtol=0, atol=model[1].scale * 1.01)


def test_a_target_without_the_fault_keeps_int8(tmp_path):
    (profile := tmp_path / "npu.toml").write_text("format_version = 1\nmax_opset = 13")
    proto = export(Layer("conv", torch.int8, "channel"), torch.rand(2, 32), opset=13, target=profile)
    assert weight_dtypes(proto) == {Types.INT8}
