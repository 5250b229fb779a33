import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, randn


def masked(batch, queries, keys):
    allowed = torch.rand(batch, 1, queries, keys) > 0.4
    allowed[0, 0, 1] = False
    return *randn((batch, 4, queries, 3), (batch, 2, keys, 3), (batch, 2, keys, 5)), allowed


@pytest.mark.parametrize("opset", [9, 11, 14])
@pytest.mark.as_script("does not compile")
def test_every_kind_of_mask_with_grouped_heads(opset):
    def attend(q, k, v, allowed):
        bias = torch.where(allowed, q[:, :1, :, :1], -torch.inf)
        kinds = {}, {"is_causal": True}, {"attn_mask": allowed}, {"attn_mask": bias, "scale": 0.3}
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **kind) for kind in kinds]

    assert_matches_eager(attend, masked(2, 3, 5), masked(3, 6, 2), opset=opset)


def test_a_dynamic_width_sets_the_scale():
    assert_matches_eager(lambda x: F.scaled_dot_product_attention(x, x, x), *randn((3, 4), (5, 9)))


def padding(batch, length):
    return torch.arange(length) > torch.randint(length, (batch, 1))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("options", [{}, {"kdim": 6, "vdim": 6, "add_bias_kv": True, "add_zero_attn": True}])
@pytest.mark.as_script("does not compile")
def test_multihead_attention(options, need_weights):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.MultiheadAttention(8, 2, batch_first=True, **options)

        def forward(self, x, memory, hidden, bias):
            hidden = torch.where(hidden, -torch.inf, 0.0)
            return self.layer(x, memory, memory, hidden, need_weights, bias)[: 1 + need_weights]

    def example(batch, queries, keys):
        x, memory, bias = randn((batch, queries, 8), (batch, keys, options.get("kdim", 8)), (batch * 2, queries, keys))
        return x, memory, padding(batch, keys), bias

    assert_matches_eager(Attend(), example(2, 3, 5), example(3, 6, 4))


@pytest.mark.as_script("does not run")
def test_an_example_of_one_sequence_and_one_head_serves_for_batches():
    examples = [(*randn((n, batch, 4)) * 3, padding(batch, n)) for batch, n in ((1, 3), (3, 5))]
    layer = nn.MultiheadAttention(4, 1).requires_grad_(False)
    assert_matches_eager(lambda *args: layer(*args, False)[0], *examples)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mismatched")
@pytest.mark.parametrize(("norm_first", "hint"), [(False, None), (True, True)])
@pytest.mark.as_script("does not compile")
def test_transformer(norm_first, hint):
    class Translate(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Transformer(8, 2, 1, 1, 16, norm_first=norm_first)

        def forward(self, source, target, hidden):
            future = nn.Transformer.generate_square_subsequent_mask(target.shape[0])
            masks = {"src_key_padding_mask": hidden, "memory_key_padding_mask": hidden}
            return self.layers(source, target, tgt_mask=future, tgt_is_causal=hint, **masks)

    examples = [(*randn((n, batch, 8), (m, batch, 8)), padding(batch, n)) for batch, n, m in ((2, 5, 3), (3, 4, 7))]
    assert_matches_eager(Translate(), *examples)


def test_the_cpu_kernel_with_its_logsumexp():
    def attend(x, mask):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, attn_mask=mask)

    assert_matches_eager(
        attend, (torch.randn(1, 2, 3, 4), torch.randn(3, 3).index_fill(0, torch.tensor(0), -torch.inf))
    )
