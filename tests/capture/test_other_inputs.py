"""What Python takes from the example unseen is found by capturing the model again."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.harness import assert_matches_eager, export, randn
from torch_onnx_legacy import FrozenValueError, enable_fake_mode


def falls_back(x):
    try:
        return x.view(-1, 2).mean(1)
    except RuntimeError:
        return x * 1


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return x + pool.submit(torch.sin, x).result()


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize(
    ("model", "size"),
    [
        (lambda x: x * float(f"{x.size(0)}"), 4),
        (lambda x: x * {"n4": 2.0, "n700": 3.0}[f"n{x.size(0)}"], 4),
        (falls_back, 4),
    ],
)
def test_a_size_that_leaves_unseen_is_refused(model, size, capture):
    with pytest.raises(FrozenValueError, match=r"(?s)test_other_inputs.py:\d+.*axis 0 \('x0_0'\).*static"):
        export(model, *randn(size, 9), capture=capture)
    assert_matches_eager(model, torch.randn(size), capture=capture)


@pytest.mark.parametrize("example", [torch.randn(4), torch.zeros(4), torch.tensor([5, 9])])
@pytest.mark.parametrize("model", [lambda x: x * float(f"{x.max():.2f}"), in_a_thread])
def test_a_value_that_leaves_unseen_is_refused(model, example):
    with pytest.raises(FrozenValueError, match=r"test_other_inputs.py:\d+"):
        export(model, example)


def test_an_operator_that_fails_on_the_example_and_is_caught_is_refused():
    with pytest.raises(FrozenValueError, match=r"x.view\(-1, 2\)"):
        export(falls_back, *randn(3, 4))


def test_pythons_random_numbers_are_refused():
    with pytest.raises(FrozenValueError, match="random number"):
        export(lambda x: x * random.random(), torch.randn(4))


def test_the_check_needs_no_weights():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) * float(f"{x.size(0)}")

    with enable_fake_mode():
        model = Model(4, 4)
    with pytest.raises(FrozenValueError, match="another graph"):
        export(model, *randn((2, 4), (3, 4)), export_params=False)


def test_a_model_that_takes_only_some_sizes_is_not_refused():
    def model(x, y):
        return x.view(-1, 8) + y.view(-1, 8)[: x.size(0) // 8]

    assert_matches_eager(model, randn(8, 16), randn(24, 32))


def test_what_the_model_prints_is_shown_once(capsys):
    export(lambda x: print("called") or x + 1, *randn(4, 5))
    assert capsys.readouterr().out == "called\n"
