"""Mixtures of experts: the file is right for any routing, or the export is refused."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.harness import assert_matches_eager, assert_stops, export
from torch_onnx_legacy import FrozenValueError


class Mixture(nn.Module):
    """A token goes to the expert at whose place it is largest."""

    def __init__(self, route):
        super().__init__()
        self.route, self.experts = route, nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.GELU()) for _ in range(3))

    def forward(self, x):
        return self.route(self.experts, x, x.argmax(-1), torch.zeros_like(x))


def tokens(*experts):
    return torch.rand(len(experts), 3) + F.one_hot(torch.tensor(experts), 3)


def by_mask(experts, x, chosen, total):
    for number, expert in enumerate(experts):
        if (chosen == number).any():
            total[chosen == number] += expert(x[chosen == number])
    return total


def by_length(experts, x, chosen, total):
    for number, expert in enumerate(experts):
        (rows,) = torch.where(chosen == number)
        if len(rows) == 0:
            continue
        total = total.index_add(0, rows, expert(x[rows]))
    return total


def by_hits(experts, x, chosen, total):
    masks = F.one_hot(chosen[:, None], 3).permute(2, 1, 0)
    for number in (masks.sum((-1, -2)) > 0).nonzero():
        _, rows = torch.where(masks[number].squeeze(0))
        total.index_add_(0, rows, experts[number](x[None, rows].reshape(-1, 3)))
    return total


def by_unique(experts, x, chosen, total):
    for number in chosen.unique().tolist():
        total[chosen == number] = experts[number](x[chosen == number])
    return total


def by_split(experts, x, chosen, total):
    order = chosen.argsort(stable=True)
    groups = x[order].split(chosen.bincount(minlength=3).tolist())
    return torch.cat([expert(group) for expert, group in zip(experts, groups) if group.numel()])[order.argsort()]


def by_offsets(experts, x, chosen, total):
    order, start, results = chosen.argsort(stable=True), 0, []
    ordered, counts = x[order], chosen.new_zeros(x.shape).scatter_(1, chosen[:, None], 1).sum(0)
    for number, count in enumerate(counts.cpu().numpy()):
        end = start + count
        if count == 0:
            continue
        results.append(experts[number](ordered[start:end]))
        start = end
    total[order] = torch.cat(results) if len(results) else x.new_empty(0)
    return total


def by_running_totals(experts, x, chosen, total):
    order, ends = chosen.argsort(stable=True), chosen.bincount().numpy().cumsum(0)
    for number, end in enumerate(ends):
        if end > (start := ends[number - 1] if number else 0):
            total.index_add_(0, order[start:end], experts[number](x[order[start:end]]))
    return total


def by_product(experts, x, chosen, total):
    """Where the second expert is skipped, its infinity does no harm."""
    for number, expert in enumerate(experts):
        if (chosen == number).sum().item() != 0:
            total += (chosen == number)[:, None] * (expert(x) / (number - 1))
    return total


ROUTES = by_mask, by_length, by_hits, by_unique, by_split, by_offsets, by_running_totals, by_product


@pytest.mark.parametrize("route", ROUTES)
def test_any_routing(route):
    assert_matches_eager(Mixture(route), tokens(1, 1), tokens(2, 0, 1, 0), tokens(2), tokens(0, 0, 2))


def with_a_capacity(experts, x, chosen, total):
    for number, expert in enumerate(experts):
        if (mine := chosen == number).sum() > 1:
            total[mine] = expert(x[mine])
    return total


def with_a_count(experts, x, chosen, total):
    for number in (hit := chosen.unique().tolist()):
        total[chosen == number] = experts[number](x[chosen == number])
    return total / len(hit)


def with_another_mask(experts, x, chosen, total):
    if (chosen == 0).any():
        total[chosen == 1] = experts[0](x[chosen == 1])
    return total


def with_a_shorter_test(experts, x, chosen, total):
    if len((rows := torch.where(chosen == 0)[0])[1:]):
        total[rows] = experts[0](x[rows])
    return total


def with_a_summary(experts, x, chosen, total):
    rows = [expert(x[chosen == i]).sum(0, True) for i, expert in enumerate(experts) if (chosen == i).any()]
    return torch.cat(rows).mean(0)


def with_the_first_only(experts, x, chosen, total):
    for number in chosen.unique():
        total[chosen == number] = experts[number](x[chosen == number])
        break
    return total


@pytest.mark.parametrize(
    "route",
    [with_a_capacity, with_a_count, with_another_mask, with_a_summary, with_the_first_only],
)
def test_a_branch_that_does_more_than_skip_idle_work_is_refused(route):
    with pytest.raises(FrozenValueError):
        export(Mixture(route), tokens(0, 0, 1, 1, 2, 2))


def test_a_test_of_only_a_part_of_the_selection_is_guarded():
    assert_stops(export(Mixture(with_a_shorter_test), tokens(0, 0, 1)), tokens(0, 1, 1))


def test_the_loop_of_transformers():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_local_experts": 4, "experts_implementation": "eager"}
    block = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(transformers.MixtralConfig(**sizes))
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.5)
    assert_matches_eager(block, torch.randn(1, 1, 8), torch.randn(2, 9, 8))
