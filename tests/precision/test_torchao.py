import pytest
import torch
from torch import nn

from tests.precision.support import error, exported, ids, share

quantization = pytest.importorskip("torchao.quantization")
GROUPS = quantization.granularity.PerGroup(32)
CONFIGS = {
    "int8": (quantization.Int8WeightOnlyConfig, 0.27),
    "int4": (lambda: quantization.IntxWeightOnlyConfig(torch.int4, GROUPS, quantization.MappingType.ASYMMETRIC), 0.175),
    "dynamic": (quantization.Int8DynamicActivationInt8WeightConfig, 0.28),
}


@pytest.mark.parametrize(
    ("name", "capture", "opset"),
    [("int8", "trace", 11), ("int4", "trace", 11), ("int4", "trace", 21), ("dynamic", "export", 11)],
)
def test_quantized_weights_keep_their_packed_size(name, capture, opset):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(1000, 256), nn.Linear(256, 512)).eval()

    model, (config, size) = make(), CONFIGS[name]
    quantization.quantize_(model[:1], CONFIGS[name.replace("dynamic", "int8")][0](), lambda x, _: hasattr(x, "weight"))
    quantization.quantize_(model, config())
    _, proto = exported(model, ids(2, 5), opset, capture=capture, dynamic_axes={"input": [0, 1]})
    assert share(proto, make()) < size and error(proto, model, ids(3, 4)) < 1e-5
