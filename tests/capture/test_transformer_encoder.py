"""`nn.TransformerEncoder` gives zeros at padded positions where PyTorch does, and only there."""

import pytest
import torch
from torch import nn

import torch_onnx_legacy
from tests.capture.script.support import freeze, script, trace
from tests.harness import assert_matches_eager, eager, export, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


class Padded(nn.Module):
    def __init__(self, norm_first=False, has_norm=False, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=norm_first)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8) if has_norm else None, **options)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.4)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


def example(*rows):
    padding = torch.tensor([[mark == "." for mark in row] for row in rows])
    return torch.randn(*padding.shape, 8), padding


AT_THE_END, EMPTY_ROW, WITH_A_GAP = example("xxx.", "x..."), example("xx.", "...", "xxx"), example("x.xx.", "xxx..")


def assert_matches(model, front_end, *examples):
    if front_end in ("script", "frozen"):
        return assert_matches_eager(freeze(script(model)) if front_end == "frozen" else script(model), *examples)
    return assert_matches_eager(model, *examples, capture=front_end)


@pytest.mark.parametrize("front_end", ["trace", "export", "script", "frozen"])
@pytest.mark.parametrize(
    "options", [{}, {"has_norm": True}, {"mask_check": False}, {"enable_nested_tensor": False}, {"norm_first": True}]
)
def test_padded_positions(options, front_end):
    packs = options.keys() <= {"has_norm", "mask_check"}
    assert_matches(Padded(**options).eval(), front_end, AT_THE_END, WITH_A_GAP, *[EMPTY_ROW] * packs)


@pytest.mark.parametrize("front_end", ["trace", "export", "script"])
def test_an_example_that_is_not_packed(front_end):
    model = Padded().eval()
    assert not eager(model, AT_THE_END)[0][1, 1:].any()
    assert_matches(model, front_end, WITH_A_GAP, AT_THE_END)


def test_a_module_that_was_traced_on_the_fast_path():
    with torch.no_grad():
        traced = trace(Padded(mask_check=False).eval(), AT_THE_END)
    assert_matches_eager(traced, AT_THE_END, EMPTY_ROW)


def test_without_the_fast_path(monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    assert_matches_eager(Padded(), AT_THE_END, WITH_A_GAP)


def test_verification_compares_with_the_fast_path():
    assert torch_onnx_legacy.export(Padded().eval(), AT_THE_END, verify=True).verification.status == "passed"


def test_an_additive_mask_that_the_fused_layer_misreads_is_refused(monkeypatch):
    layer, args = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), randn((2, 4, 8), (4, 4))
    with pytest.raises(torch_onnx_legacy.FrozenValueError, match="set_fastpath_enabled"):
        export(layer, args)
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    assert_matches_eager(layer, args)
