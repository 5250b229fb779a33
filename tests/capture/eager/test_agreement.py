"""A graph that does not give eager PyTorch's result is refused, with its line, and no other graph is."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import assert_matches_eager
from torch_onnx_legacy import FrozenValueError, FrozenValueWarning, UnsupportedOperatorError, export

captures = pytest.mark.parametrize("capture", ["trace", "export"])


def array_changed_later(x):
    steps = np.zeros(x.shape[-1], np.float32)
    for k in range(3):
        steps[k] = 1
        x = x * (1 + torch.from_numpy(steps))
    return x.relu()


def mask_written_through_numpy(x):
    mask = torch.full((4,), 2.0)
    mask.numpy()[:2] = 1
    masked = x * mask
    return masked.exp()


def transposed_under_another_name(x):
    y = x.view(1, 4) * 2
    torch.broadcast_tensors(y, x)[0].t_()
    return y


@pytest.mark.parametrize(
    "model, capture, message",
    [
        (array_changed_later, "trace", r"x = x \* \(1"),
        (array_changed_later, "export", r"x = x \* \(1"),
        (mask_written_through_numpy, "trace", r"masked = x \* mask"),
        (transposed_under_another_name, "trace", r"shape \[1, 4\] and PyTorch \[4, 1\].*y = x.view"),
        (transposed_under_another_name, "export", r"shape \[1, 4\] and PyTorch \[4, 1\].*y = x.view"),
        (lambda x: x + (type(x.size(0)) is int), "trace", r"4 of 4 elements"),
        (lambda x: x.double() if torch.jit.is_tracing() else x * 1, "trace", "dtype float64"),
        (lambda x: [x * 2] * (1 + torch.compiler.is_exporting()), "export", "2 outputs and PyTorch 1"),
    ],
)
@pytest.mark.parametrize("make", [torch.rand, torch.zeros])
def test_what_capture_misses_is_refused(model, capture, message, make):
    with pytest.raises(FrozenValueError, match=f"(?s)does not give PyTorch's result.*{message}.*allow_frozen_values"):
        export(model, make(4), capture=capture)


def test_allow_frozen_values_makes_it_a_warning():
    with pytest.warns(FrozenValueWarning, match="does not give PyTorch's result"):
        program = export(mask_written_through_numpy, torch.ones(4), allow_frozen_values=True)
    assert program(torch.ones(4)).log().tolist() == pytest.approx([2, 2, 2, 2])


@captures
def test_a_coin_from_python_is_refused_however_it_falls(capture):
    for seed in range(4):
        random.seed(seed)
        with pytest.raises(FrozenValueError):
            export(lambda x: x * random.choice([1, 2]), torch.rand(4), capture=capture)


@pytest.mark.parametrize("write", [lambda y: y.apply_(abs), lambda y: y.map_(y * 0, max)])
def test_a_python_function_for_each_element_is_refused_even_if_it_leaves_the_example_alone(write):
    with pytest.raises(FrozenValueError, match=r"y\.(apply|map)_"):
        export(lambda x: write(x + 1), torch.rand(4))


def test_a_dlpack_capsule_is_refused_even_if_it_holds_the_same_for_similar_inputs():
    with pytest.raises(FrozenValueError, match=r"from_dlpack\(to_dlpack"):
        export(lambda x: x + from_dlpack(to_dlpack((x > 100).float())), torch.rand(4))


def test_a_write_through_numpy_to_a_buffer_is_undone():
    class Counting(nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean.numpy()[0] += 1
            return x + self.running_mean

    with pytest.raises(FrozenValueError):
        export(model := Counting(4), torch.rand(4))
    assert not model.running_mean.any()


class Large(nn.Sequential):
    """Its products are large enough to be skipped."""

    def __init__(self, first):
        super().__init__(*(layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.ReLU())))
        self.first = first

    def forward(self, x):
        return super().forward(self.first(x))


@captures
def test_a_fault_before_large_products_is_found(capture):
    with pytest.raises(FrozenValueError, match=r"x = x \* \(1"):
        export(Large(array_changed_later), torch.randn(256, 512), capture=capture)


def test_the_check_of_a_right_graph_computes_no_large_product():
    """The counter sees this thread, in which the check runs, and not the trace's."""
    with FlopCounterMode(display=False) as counter:
        export(Large(torch.relu), torch.randn(256, 512))
    assert counter.get_total_flops() == 0
    with FlopCounterMode(display=False) as counter:
        export(Large(torch.relu), torch.randn(2, 512))
    assert counter.get_total_flops() > 0


@captures
def test_a_difference_in_rounding_is_no_fault_even_where_it_decides_a_sort(capture):
    def model(x):
        is_captured = torch.jit.is_tracing() or torch.compiler.is_exporting()
        y = (x + 0.1) + 0.2 if is_captured else x + (0.1 + 0.2)
        return y, (y - x).argsort(stable=True)

    export(model, torch.rand(50), capture=capture)


@captures
def test_uninitialized_memory_and_random_numbers_are_no_fault(capture):
    def model(x):
        torch.randn(3)
        scratch = torch.empty(2, 4)
        scratch[0] = x
        return scratch, x + torch.randn_like(x)

    scratch, _ = export(model, x := torch.rand(4), capture=capture)(x)
    assert torch.equal(scratch[0], x)


def test_a_model_that_runs_only_under_the_tracer_is_exported():
    assert export(lambda x: x * x.size(0).float(), torch.ones(3))(torch.ones(3)).tolist() == [3, 3, 3]


def seeded(x):
    torch.manual_seed(0)
    return x + torch.randn(4)


def seeded_in_passing(x):
    with torch.random.fork_rng():
        torch.default_generator.manual_seed(3)
        fixed = torch.rand(4)
    return x * fixed + torch.rand(4)


def drawn_twice(x):
    state, first = torch.get_rng_state(), torch.randn(4)
    torch.set_rng_state(state)
    return x + first - torch.randn(4)


@pytest.mark.parametrize(
    "model, capture, line",
    [
        (seeded, "export", "return x"),
        (drawn_twice, "trace", "return x"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_seeded_noise_that_is_no_constant_is_refused(model, capture, line, device):
    state = torch.get_rng_state()
    with pytest.raises(FrozenValueError, match=rf"(?s)sets the seed.*:\d+  {line}"):
        export(model, torch.ones(4, device=device), capture=capture)
    assert torch.equal(torch.get_rng_state(), state)


def test_seeded_noise_is_a_constant_and_other_noise_is_not():
    def shuffled(x):
        generator = torch.Generator().manual_seed(1)
        return x[:, torch.randperm(4, generator=generator)] * torch.empty(4).uniform_(generator=generator)

    assert_matches_eager(
        lambda x: shuffled(seeded(x)) * nn.functional.dropout(x[0]), torch.rand(2, 4), torch.rand(3, 4)
    )
    program = export(seeded_in_passing, x := torch.full([4], 1e4))
    torch.testing.assert_close(program(x), seeded_in_passing(x), rtol=0, atol=1)
    assert not torch.equal(program(x * 0), program(x * 0))


def test_seeded_noise_of_a_dynamic_size_is_refused():
    with pytest.raises(FrozenValueError, match="draws seeded random numbers"):
        export(lambda x: torch.manual_seed(0) and torch.rand_like(x), torch.ones(4), dynamic_axes={"x": [0]})


@captures
def test_a_seed_without_a_draw_is_no_fault(capture):
    def model(x):
        torch.manual_seed(0)
        return nn.functional.dropout(x, training=False) * 2

    assert_matches_eager(model, torch.rand(4), capture=capture)


@captures
def test_a_generator_is_refused_and_left_as_it_was(capture):
    state = (generator := torch.Generator()).get_state()
    with pytest.raises(UnsupportedOperatorError, match=r"cannot follow a torch\.Generator"):
        export(lambda x: x + torch.rand(4, generator=generator), torch.ones(4), capture=capture)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize("model", [lambda x: x.as_strided([2], [1], 0), lambda x: x if x.is_contiguous() else -x])
def test_code_that_sees_the_memory_round_an_example_is_refused(model, capture):
    whole = torch.randn(3, 4)
    with pytest.raises(FrozenValueError, match="slice of a larger tensor"):
        export(model, whole[:, 1:], capture=capture)
    assert_matches_eager(model, whole, capture=capture)


def test_a_write_to_an_example_that_is_a_slice_is_undone():
    whole = torch.arange(12.0)
    assert_matches_eager(lambda x: x.mul_(2) + 1, whole[3::2])
    assert torch.equal(whole, torch.arange(12.0))
