"""Small models that keep something between calls. Each takes a tensor of the shape [batch, time, 4]."""

import collections
import types
import warnings

import torch
import torch.nn.functional as F
from torch import nn


class Keeping(nn.Module):
    def __init__(self, forward, buffers=(), **attributes):
        super().__init__()
        self.function = forward
        for name, value in attributes.items():
            (self.register_buffer if name in buffers else self.__setattr__)(name, value)

    def forward(self, x):
        return self.function(self, x)


STATEFUL, STATELESS, FORMLESS = {}, {}, {}


def case(into, names, buffers=(), **makers):
    """`names` are the state's inputs, or what an error must say. An attribute is given as what makes it."""

    def register(forward):
        def build():
            return Keeping(forward, buffers, **{name: make() for name, make in makers.items()}).eval()

        into[forward.__name__] = build, names
        return forward

    return register


def zeros(*shape, **options):
    return lambda: torch.zeros(shape, **options)


def none():
    return None


@case(STATEFUL, ["total"], ["total"], total=zeros(4))
def buffer_written_in_place(self, x):
    self.total += x.sum((0, 1))
    return x + self.total


@case(STATEFUL, ["mean"], ["mean"], mean=lambda: torch.ones(4))
def buffer_rebound(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean((0, 1))
    return x - self.mean


@case(STATEFUL, ["last"], ["last"], last=zeros(4))
def written_through_data(self, x):
    y = x - self.last
    self.last.data.copy_(x[0, -1])
    return y


@case(STATEFUL, ["last"], last=lambda: nn.Parameter(torch.zeros(4)))
def parameter_whose_data_is_assigned(self, x):
    self.last.data = self.last.data + x[0, -1]
    return x * self.last


@case(STATEFUL, ["peak"], peak=zeros())
def plain_tensor(self, x):
    self.peak = torch.maximum(self.peak, x.abs().max())
    return x / self.peak


@case(STATEFUL, ["hidden.0", "hidden.1"], lstm=lambda: nn.LSTM(4, 3, batch_first=True), hidden=none)
def lstm_from_none(self, x):
    y, self.hidden = self.lstm(x, self.hidden)
    return y


@case(STATEFUL, ["h"], cell=lambda: nn.GRUCell(4, 3))
def attribute_made_by_the_first_call(self, x):
    if not hasattr(self, "h"):
        self.h = x.new_zeros(x.size(0), 3)
    self.h = self.cell(x[:, 0], self.h).detach()
    return self.h


@case(STATEFUL, ["total"], total=int)
def number_that_becomes_a_tensor(self, x):
    self.total = self.total + x.sum(1)
    return self.total


@case(STATEFUL, ["keys"], keys=none)
def cache_from_none(self, x):
    self.keys = x if self.keys is None else torch.cat([self.keys, x], 1)
    return (x @ self.keys.mT).softmax(-1) @ self.keys


@case(STATEFUL, ["keys"], keys=zeros(0, 4))
def cache_from_no_rows(self, x):
    self.keys = torch.cat([self.keys, x[0]])
    return x + self.keys.mean(0) + self.keys.size(0)


@case(STATEFUL, ["keys"], keys=zeros(0))
def cache_from_an_empty_tensor(self, x):
    self.keys = torch.cat([self.keys, x], 1)
    return self.keys.sum(1)


@case(STATEFUL, ["tail"], tail=none)
def window_from_none(self, x):
    both = x if self.tail is None else torch.cat([self.tail, x], 1)
    self.tail = x[:, -1:]
    return both.mean(1)


@case(STATEFUL, ["taps.0", "taps.1"], taps=lambda: [torch.zeros(4), torch.zeros(4)])
def delay_that_shows_in_the_third_call(self, x):
    self.taps.append(x[0, 0])
    return x + self.taps.pop(0)


@case(STATEFUL, ["frames.0", "frames.1"], frames=lambda: collections.deque([torch.zeros(4)] * 2, maxlen=2))
def full_deque(self, x):
    y = x + torch.stack(list(self.frames)).sum(0)
    self.frames.append(x[0, 0])
    return y


@case(STATEFUL, ["memory.a", "memory.b"], memory=lambda: {"a": torch.zeros(4), "rate": 0.5})
def dict_that_gains_a_key(self, x):
    y = x + self.memory["a"] - self.memory.get("b", 0) * self.memory["rate"]
    self.memory.update(a=x[0, 0], b=x[0, -1])
    return y


@case(STATEFUL, ["context.h", "context.steps"], context=lambda: types.SimpleNamespace(h=torch.zeros(4), steps=0))
def plain_object(self, x):
    self.context.h = self.context.h + x[0, 0]
    self.context.steps += 1
    return self.context.h / self.context.steps


@case(STATEFUL, ["step"], step=int)
def counter(self, x):
    self.step += 1
    return x * self.step


@case(STATEFUL, ["phase"], phase=lambda: 0.1)
def float_counter(self, x):
    self.phase += 0.7
    return x + self.phase


@case(STATEFUL, ["offset"], offset=int, table=lambda: nn.Embedding(300, 4))
def position(self, x):
    places = torch.arange(x.size(1)) + self.offset
    self.offset += x.size(1)
    return x + self.table(places)


@case(STATEFUL, ["calls"], ["calls"], calls=zeros(dtype=torch.int64))
def tensor_counter_with_a_far_threshold(self, x):
    self.calls += 1
    return torch.where(self.calls > 1000, x, -x)


@case(STATEFUL, ["ring", "head"], ["ring"], ring=zeros(3, 4), head=int)
def ring_buffer(self, x):
    self.ring[self.head] = x[0, 0]
    self.head = (self.head + 1) % 3
    return x + self.ring.sum(0)


@case(
    STATEFUL,
    ["layers.0.total", "layers.1.step"],
    layers=lambda: nn.Sequential(STATEFUL["buffer_written_in_place"][0](), STATEFUL["counter"][0]()),
)
def submodules(self, x):
    return self.layers(x)


def sharing():
    shared = torch.zeros(4)
    return nn.Sequential(*(Keeping(buffer_written_in_place, ["total"], total=shared) for _ in range(2)))


@case(STATEFUL, ["layers.0.total"], layers=sharing)
def buffer_that_two_modules_share(self, x):
    return self.layers(x)


@case(STATEFUL, ["h"], ["scratch"], h=zeros(4), scratch=zeros(4), table=none, shown=none, calls=int)
def state_among_what_is_none(self, x):
    if self.table is None:
        self.table = torch.arange(4.0).cos()
    self.calls += 1
    self.shown = self.scratch.copy_(x[0, 0]) * self.table
    self.h = self.h + self.shown
    return x + self.h


@case(STATELESS, [], ["scratch"], scratch=zeros(4))
def scratch_buffer(self, x):
    self.scratch.zero_()
    self.scratch += x[0, 0]
    return x * self.scratch


@case(STATELESS, [], ["scratch"], scratch=zeros(2, 4))
def scratch_buffer_filled_in_pieces(self, x):
    self.scratch[0], self.scratch[1] = x[0, 0], x[0, -1]
    return x * self.scratch.sum(0)


@case(STATELESS, [], table=none, key=none)
def table_for_each_shape(self, x):
    if self.key != x.shape:
        self.table, self.key = torch.arange(x.size(1)).cos()[:, None], x.shape
    return x * self.table


@case(STATELESS, [], tables=dict, weight=lambda: nn.Parameter(torch.randn(4)))
def table_computed_once(self, x):
    x = x.relu()
    if "scale" not in self.tables:
        self.tables["scale"] = self.weight.exp()
    return x * self.tables["scale"]


@case(STATELESS, [], mask=none)
def mask_that_later_calls_slice(self, x):
    if self.mask is None:
        self.mask = torch.ones(4, 4).tril()
        return x @ self.mask
    return x @ self.mask[:4, :4]


@case(STATELESS, [], ["mask"], mask=lambda: torch.ones(4, 4).tril(), weight=lambda: nn.Parameter(torch.randn(4, 4)))
def weight_masked_in_each_call(self, x):
    self.weight.data *= self.mask
    return F.linear(x, self.weight)


@case(STATELESS, [], layers=lambda: nn.Sequential(*(f(nn.Linear(4, 4)) for f in (weight_norm, nn.utils.spectral_norm))))
def recomputed_weights(self, x):
    return self.layers(x)


def weight_norm(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # It is deprecated, and still what most vocoders use.
        return nn.utils.weight_norm(layer)


@case(STATELESS, [], last=none, history=list)
def stashed_outputs(self, x):
    self.last = x.softmax(-1)
    self.history.append(self.last)
    return self.last + 1


@case(STATELESS, [], ["count"], calls=int, count=zeros())
def counters_that_nothing_reads(self, x):
    self.calls += 1
    self.count += 1
    return x * 2


@case(STATELESS, [], h=none, cell=lambda: nn.GRUCell(4, 3))
def reset_by_each_call(self, x):
    self.h = None
    for step in (0, -1):
        self.h = self.cell(x[:, step], self.h)
    return self.h


@case(FORMLESS, "'mean'.*Start from zeros instead of None", mean=none)
def first_input_for_none(self, x):
    self.mean = x if self.mean is None else 0.9 * self.mean + 0.1 * x
    return self.mean


@case(FORMLESS, "'reference'.*from zeros", reference=none)
def first_input_kept(self, x):
    if self.reference is None:
        self.reference = x
    return x - self.reference


@case(FORMLESS, "'is_first'", is_first=lambda: True, shown=none)
def flag_for_the_first_call(self, x):
    self.shown = y = x * 2 if self.is_first else x
    self.is_first = False
    return y


@case(FORMLESS, "'step'.*self.step > 1000.*torch.where", step=int)
def counter_with_a_far_threshold(self, x):
    self.step += 1
    return -x if self.step > 1000 else x


@case(FORMLESS, "'older'.*zeros", old=none, older=none)
def delay_from_none(self, x):
    y = x if self.older is None else x * self.older
    self.older, self.old = self.old, x
    return y


@case(FORMLESS, "'keys'.*Leave the branch out", keys=zeros(2, 0, 4))
def branch_on_an_empty_cache(self, x):
    self.keys = x if self.keys.size(1) == 0 else torch.cat([self.keys, x], 1)
    return self.keys.sum(1)


@case(FORMLESS, "'frames'.*torch.cat", frames=list)
def list_that_grows(self, x):
    self.frames.append(x)
    return torch.stack(self.frames).mean(0)


@case(FORMLESS, "'frames'.*full list of zeros", frames=lambda: collections.deque(maxlen=8))
def deque_that_counts_only_when_full(self, x):
    self.frames.append(x)
    return sum(self.frames) if len(self.frames) == 8 else x
