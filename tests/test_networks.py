"""Published architectures, small and with random weights, at other sizes than the example's."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.harness import assert_matches_eager, op_types
from torch_onnx_legacy import export

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
opsets = pytest.mark.parametrize("opset", [11, 13, 17, 20])


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return ({"input_ids": torch.randint(100, (batch, length)), "attention_mask": mask},)


def gpt2(**options):
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0, **options)
    )


@opsets
def test_resnet(opset):
    model = hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2]))
    model(torch.randn(4, 3, 32, 32))
    proto = assert_matches_eager(model, torch.randn(2, 3, 32, 32), torch.randn(1, 3, 45, 70), opset=opset)
    assert set(op_types(proto)) == {"Conv", "Relu", "MaxPool", "Add", "GlobalAveragePool", "Flatten", "Gemm"}


@opsets
def test_vit(opset):
    model = hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **SMALL))
    assert_matches_eager(model, torch.randn(1, 3, 32, 32), torch.randn(3, 3, 32, 32), opset=opset)


@opsets
def test_bert(opset):
    assert_matches_eager(
        hf.BertModel(hf.BertConfig(vocab_size=100, **SMALL)), text(2, 9), text(3, 17), text(1, 3), opset=opset
    )


@opsets
def test_gpt2(opset):
    proto = assert_matches_eager(gpt2(use_cache=False), text(2, 9), text(3, 17), text(2, 1), opset=opset)
    assert sum(sorted(tensor.dims) == [32, 100] for tensor in proto.graph.initializer) == 1


def test_a_transformer_with_static_shapes_has_no_shape_nodes():
    proto = assert_matches_eager(gpt2(use_cache=False), text(2, 9), text(2, 9))
    assert not {"Shape", "ConstantOfShape", "Range", "Identity"} & set(op_types(proto))


def test_output_shapes_have_the_inputs_labels():
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    graph = export(
        hf.BertModel(hf.BertConfig(vocab_size=100, **SMALL)), text(2, 9), dynamic_axes=axes
    ).model_proto.graph
    shapes = [[size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim] for value in graph.output]
    assert shapes == [["batch", "length", 32], ["batch", 32]]


def test_a_decoder_without_a_mask_exports_silently():
    model = gpt2()
    assert_matches_eager(lambda x: model.eval()(x).logits, *(torch.randint(100, s) for s in ((2, 5), (1, 1), (3, 8))))


def test_caches_and_output_classes_go_in_and_come_out():
    model = gpt2().eval()

    def step(batch, past):
        with torch.no_grad():
            cache = model(torch.randint(100, (batch, past))).past_key_values
        mask = torch.ones(batch, past + 2, dtype=torch.int64)
        return {"input_ids": torch.randint(100, (batch, 2)), "past_key_values": cache, "attention_mask": mask}

    example, other = step(2, 4), step(3, 7)
    axes = {
        f"past_key_values.layers.{i}.{part}": {0: "batch", 2: "past"} for i in (0, 1) for part in ("keys", "values")
    }
    axes |= {"input_ids": {0: "batch"}, "attention_mask": {0: "batch", 1: "total"}}
    result = export(model, kwargs={**example, "use_cache": True}, dynamic_axes=axes)(**other)
    assert example["past_key_values"].get_seq_length() == 4
    expected = model(**other)
    assert type(result) is type(expected) and isinstance(result.past_key_values, hf.DynamicCache)
    torch.testing.assert_close(result.logits, expected.logits)
    torch.testing.assert_close(result.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = (
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True))
            for a, b in ((3, 4), (4, 8), (16, 2))
        )
        self.grow = nn.ConvTranspose2d(8, 4, 2, stride=2)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(F.max_pool2d(skip, 2))
        grown = self.grow(low)
        rows, columns = (skip.size(axis) - grown.size(axis) for axis in (2, 3))
        grown = F.pad(grown, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        resized = F.interpolate(low, size=skip.shape[2:], mode="bilinear", align_corners=True)
        return self.up(torch.cat([skip, grown, resized], 1)).softmax(1)


@pytest.mark.parametrize("opset", [9, 11, 13, 17])
def test_unet(opset):
    assert_matches_eager(UNet(), torch.randn(2, 3, 16, 16), torch.randn(1, 3, 21, 10), opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 13, 17])
def test_lstm(opset):
    model = nn.Sequential(nn.Embedding(20, 4), nn.LSTM(4, 5, num_layers=2, bidirectional=True, batch_first=True))
    proto = assert_matches_eager(model, torch.randint(20, (2, 9)), torch.randint(20, (3, 4)), opset=opset)
    assert op_types(proto).count("LSTM") == 2
