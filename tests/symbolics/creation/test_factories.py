import pytest
import torch
from torch.nn import functional as F

from tests.harness import assert_matches_eager

FACTORIES = {
    "filled": lambda x, n: (torch.ones(n, 2), torch.full((n,), 2**40 + 1), x.new_zeros(n), torch.full_like(x, n)),
    "empty": lambda x, n: (torch.empty_strided((n, 2), (2, 1)).fill_(3), x.new_empty_strided((n,), (1,)).zero_()),
    "arange": lambda x, n: (torch.arange(n), torch.arange(n, -1, -2), torch.arange(0, n, 0.3)),
    "arange_truncated": lambda x, n: torch.arange(0, n, 1.5, dtype=torch.int32),
    "eye": lambda x, n: (torch.eye(n), torch.eye(n, 3, dtype=torch.int64), torch.eye(2, n, dtype=torch.bool)),
    "linspace": lambda x, n: (torch.linspace(-1, 2, n), torch.linspace(0.5, n, 4, dtype=torch.int64)),
    "linspace_of_tensors": lambda x, n: torch.linspace(x.sum(), x.sum() + 3, n),
    "logspace": lambda x, n: (torch.logspace(-1, 2, n), torch.logspace(0, n, 3, base=2)),
    "triangles": lambda x, n: (torch.tril_indices(n, 3), torch.triu_indices(n, n, 1, dtype=torch.int32)),
    "windows": lambda x, n: [
        getattr(torch, f"{name}_window")(n, periodic)
        for name in ("hann", "hamming", "blackman", "bartlett", "kaiser")
        for periodic in (True, False)
    ],
}


@pytest.mark.parametrize("opset", [9, 11, 17])
@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.as_script("does not compile")
def test_factories_follow_a_dynamic_size(name, opset):
    examples = (torch.randn(n) for n in (5, 8, 1, 0))
    assert_matches_eager(lambda x: FACTORIES[name](x, x.shape[0]), *examples, opset=opset)


@pytest.mark.parametrize("opset", [9, 11])
def test_one_hot_with_given_and_found_class_counts(opset):
    examples = torch.tensor([[0, 3], [1, 1]]), torch.tensor([[5, 0, 2]])
    assert_matches_eager(lambda x: (F.one_hot(x, 6), F.one_hot(x)), *examples, opset=opset)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float16, torch.float64])
def test_casts_truncate_as_pytorch_does(dtype):
    assert_matches_eager(lambda x: (x.to(dtype), x.to(dtype).type_as(x)), torch.tensor([0, 0.4, 1.5, 2.5, 200.9]))


@pytest.mark.parametrize("opset", [9, 11])
def test_arithmetic_on_sizes_is_pythons(opset):
    def model(x):
        n = x.shape[0]
        return [x * number for number in (n / 4, -n // 4, -n % 4, n**2, n**-0.5, abs(3 - n), n * 0.7)]

    assert_matches_eager(model, torch.randn(5), torch.randn(90), opset=opset)
