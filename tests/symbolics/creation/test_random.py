"""The runtime seeds itself, so each bound is one that a right file misses less than once in a billion runs."""

import pytest
import torch
from torch.nn import functional as F

from tests.harness import LEVELS, assert_matches_eager, assert_refused, export, op_types, run, session

COUNT = 20_000
WEIGHTS = torch.tensor([1.0, 0, 5, 2, 0.5])
SAMPLERS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_static": lambda x: torch.rand(COUNT),
    "rand_half": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_to_a_size": lambda x: torch.randint(x.shape[0], x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "random_": lambda x: x.long().random_(),
    "random_low_bits": lambda x: x.long().random_() % 8,
    "random_between": lambda x: x.clone().random_(2, 6),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "bernoulli_of_tensor": lambda x: x.bool().bernoulli_(x * 0.2),
    "normal": lambda x: torch.normal(x, x * 3),
    "normal_of_numbers": lambda x: torch.normal(2.0, 0.5, x.shape),
    "normal_": lambda x: torch.empty_like(x).normal_(-1, 2),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 0.3),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, COUNT, True),
    "multinomial_once": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 1),
    "multinomial_without_replacement": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 3)[:, 2],
    "gumbel_softmax": lambda x: F.gumbel_softmax(x[:, None] * WEIGHTS, 2.0)[:, 0],
    "gumbel_softmax_hard": lambda x: F.gumbel_softmax(x[:, None] * WEIGHTS, hard=True)[:, 2].round(),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "two_draws": lambda x: torch.rand_like(x) - torch.rand_like(x),
    "two_static_draws": lambda x: torch.randn(COUNT) - torch.randn(COUNT),
}
DROPOUTS = {
    "plain": lambda x: F.dropout(x.relu(), 0.25).relu(),
    "twice": lambda x: F.dropout(x, 0.5) - F.dropout(x, 0.5),
    "of_a_constant": lambda x: F.dropout(torch.ones(COUNT), 0.5) + x.sum() * 0,
    "native": lambda x: torch.native_dropout(x, 0.25, True)[1],
    "channels": lambda x: F.dropout1d(x[:, None, None].expand(-1, 2, 3), 0.25).sum((1, 2)),
    "alpha": lambda x: F.alpha_dropout(x, 0.25, True).round(decimals=3),
    "alpha_channels": lambda x: F.feature_alpha_dropout(x[:, None, None].expand(-1, 1, 3), 0.25, True).sum(2).round(),
}


def assert_same_distribution(model, opset):
    """By the largest gap between the two empirical distribution functions."""
    x = torch.ones(COUNT)
    proto, expected = export(model, torch.ones(7), x, opset=opset), model(x)
    for level in LEVELS:
        (result,) = run(proto, x, level)
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        a, b = (samples.double().flatten().sort().values for samples in (result, expected))
        ranks = [torch.searchsorted(samples, torch.cat([a, b]), right=True) for samples in (a, b)]
        assert (ranks[0] - ranks[1]).abs().max() / COUNT < 0.035


@pytest.mark.parametrize("opset", [9, 11, 17])
@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_have_pytorchs_distribution(name, opset):
    assert_same_distribution(SAMPLERS[name], opset)


@pytest.mark.filterwarnings("ignore:dropout runs in training mode")
@pytest.mark.parametrize("name", DROPOUTS)
def test_active_dropout_needs_opset_12(name):
    assert_same_distribution(DROPOUTS[name], 12)
    assert_refused(DROPOUTS[name], torch.ones(7), match="Dropout is active.*opset_version=12")


def test_inactive_dropout_leaves_no_node():
    model = lambda x: F.alpha_dropout(F.dropout2d(F.dropout(x, 0.0), training=False)).neg()  # noqa: E731
    assert op_types(assert_matches_eager(model, torch.randn(2, 3, 4, 5))) == ["Neg"]


@pytest.mark.parametrize("opset", [10, 11])
def test_randperm_is_a_shuffled_permutation(opset):
    x = torch.ones(COUNT)
    (order,) = run(export(lambda x: torch.randperm(x.shape[0]), torch.ones(3), x, opset=opset), x)
    assert order.sort().values.equal(torch.arange(COUNT))
    assert abs((order[1:] > order[:-1]).float().mean() - 0.5) < 0.02


def test_a_random_scalar():
    (result,) = run(export(lambda x: x + torch.rand(()), torch.zeros(())), torch.zeros(()))
    assert result.shape == () and 0 <= result < 1


def test_a_generator_that_is_seeded_once_is_refused():
    generator = torch.Generator().manual_seed(1)
    assert_refused(lambda x: x + torch.rand(3, generator=generator), torch.ones(3), match="cannot follow a torch.Gen")


@pytest.mark.filterwarnings("ignore:dropout runs in training mode")
@pytest.mark.parametrize("draw", [torch.rand_like, torch.bernoulli, F.dropout])
def test_a_draw_on_a_constant_differs_between_runs(draw):
    x = torch.zeros(200)
    proto = export(lambda x: x + draw(torch.full((200,), 0.5)), x, opset=13)
    runner = session(proto.SerializeToString(), LEVELS[1])
    assert not run(runner, x)[0].equal(run(runner, x)[0])
