"""Scripted transformers with masks, and the optional values that their code is full of."""

import pytest
import torch
from torch import Tensor, nn

from tests.capture.script.support import all_op_types, assert_script_matches, freeze, script
from tests.harness import assert_matches_eager

torch.manual_seed(0)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Transformer(8, 2, 1, 1, 8, batch_first=True)

    def forward(self, source, target, mask):
        return self.layers(source, target, tgt_mask=mask)


def example(length, is_causal):
    mask = nn.Transformer.generate_square_subsequent_mask(length) if is_causal else torch.randn(length, length)
    return torch.randn(2, length + 1, 8), torch.randn(2, length, 8), mask


EXAMPLES = [example(3, True), example(5, False), example(4, True)]


def test_a_transformer_takes_any_mask_without_a_branch():
    assert "If" not in all_op_types(assert_script_matches(Masked(), *EXAMPLES))


@pytest.mark.parametrize("first", [0, 1])
def test_a_frozen_transformer_takes_any_mask(first):
    assert_matches_eager(freeze(script(Masked().eval())), *EXAMPLES[first:])


def test_a_value_that_is_sometimes_none_is_reshaped_and_passed_to_an_operator():
    def function(x):
        low: Tensor | None = None
        if x.sum() > 0:
            low = x[0]
        if low is not None:
            low = low.unsqueeze(0)
        return torch.clamp(x, low, x.mean(0))

    positive, negative = torch.rand(3, 4), -torch.rand(5, 4)
    assert_script_matches(function, positive, negative)
    assert_script_matches(function, negative, positive)
