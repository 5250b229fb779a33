"""Work in other threads is refused with its line, unless the file is right without it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.harness import assert_matches_eager
from torch_onnx_legacy import FrozenValueError, export


def in_a_thread(work):
    results = []
    (thread := threading.Thread(target=lambda: results.append(work()))).start()
    thread.join()
    return results[0]


@pytest.fixture(params=["thread", "pool"])
def elsewhere(request):
    with ThreadPoolExecutor(1) as pool:
        yield in_a_thread if request.param == "thread" else lambda work: pool.submit(work).result()


@pytest.mark.parametrize("capture", ["trace", "export"])
def test_a_write_that_leaves_the_example_alone_is_refused(elsewhere, capture):
    def model(x):
        y = x * 2
        elsewhere(lambda: y.clamp_(max=100))
        return y

    with pytest.raises(FrozenValueError, match=r"(?s)another thread.*y\.clamp_"):
        export(model, torch.rand(4), capture=capture)


def test_a_result_that_is_the_same_for_similar_inputs_is_refused(elsewhere):
    with pytest.raises(FrozenValueError, match=r"(?s)another thread.*x > 100"):
        export(lambda x: x + elsewhere(lambda: (x > 100).float()), torch.rand(4))


def test_constants_and_logs_may_come_from_other_threads(elsewhere):
    class Model(nn.Linear):
        def forward(self, x):
            elsewhere(lambda: x.mean().item())
            return x + elsewhere(lambda: (self.bias.detach() * torch.tensor(2.0)).add_(torch.arange(4)))

    assert_matches_eager(Model(4, 4), torch.rand(4), torch.rand(4) * 100)
