"""Random chains of views, in-place writes, indexing, reductions, size arithmetic and mixed dtypes.

A chain must be refused, or give eager PyTorch's results at other sizes, 0 and 1 among them, unless a guard stops it
there. Its numbers are small multiples of 1/2 and no step rounds, so comparisons and casts are safe anywhere in it.

Set PROPERTY_EXAMPLES to try more chains than the default.
"""

import itertools
import operator
import os
import re

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, note, reject, settings
from hypothesis import strategies as st

from tests.harness import LEVELS, export, run, session
from torch_onnx_legacy import FrozenValueError, UnsupportedOperatorError
from torch_onnx_legacy.builder import dims

DTYPES = (torch.float32, torch.int64, torch.float64, torch.int32, torch.bool, torch.uint8)


def along(x, axis, index):
    return x[(slice(None),) * axis + (index,)]


def half(first, second, which):
    return second if which else first


def size_from(x, y, d, m):
    """A number that follows the sizes, and can be 0 or negative."""
    own, other = x.shape[d], y.shape[-1]
    return (own - other, (own + 1) // 2, min(own, other) - 1, y.numel() % 3, abs(3 - own))[m]


# A step takes two earlier tensors, an axis of the first, and two small numbers.
VIEWS = {
    "slice": lambda x, y, d, m, n: along(x, d, slice(m, n or None)),
    "step": lambda x, y, d, m, n: along(x, d, slice(m, None, abs(n) + 1)),
    "slice_by_size": lambda x, y, d, m, n: along(x, d, slice(x.shape[d] // 2 + m, y.shape[-1] + n)),
    "select": lambda x, y, d, m, n: x.select(d, m),
    "narrow": lambda x, y, d, m, n: x.narrow(d, m, abs(n)),
    "transpose": lambda x, y, d, m, n: x.transpose(d, m),
    "movedim": lambda x, y, d, m, n: x.movedim(d, m),
    "permute": lambda x, y, d, m, n: x.permute([*range(d, x.dim()), *range(d)]),
    "unsqueeze": lambda x, y, d, m, n: x.unsqueeze(m),
    "view": lambda x, y, d, m, n: x.view(x.shape[d], -1),
    "reshape": lambda x, y, d, m, n: x.reshape(-1, abs(m) + 1),
    "flatten": lambda x, y, d, m, n: x.flatten(d),
    "unflatten": lambda x, y, d, m, n: x.unflatten(d, (-1, abs(m))),
    "expand": lambda x, y, d, m, n: x.unsqueeze(d).expand(*x.shape[:d], y.shape[0], *x.shape[d:]),
    "broadcast": lambda x, y, d, m, n: torch.broadcast_tensors(x, y)[m % 2],
    "diagonal": lambda x, y, d, m, n: x.diagonal(n, d, m),
    "unfold": lambda x, y, d, m, n: x.unfold(d, 2, abs(m)),
    "chunk": lambda x, y, d, m, n: half(*x.chunk(2, d), which=m % 2),
    "split": lambda x, y, d, m, n: x.split([1, x.shape[d] - 1], d)[m % 2],
    "tensor_split": lambda x, y, d, m, n: x.tensor_split(3, d)[m],
    "reshape_as": lambda x, y, d, m, n: x.reshape_as(y),
    "merge": lambda x, y, d, m, n: x.flatten(0, d),
    "squeeze": lambda x, y, d, m, n: x.squeeze(d),
    "contiguous": lambda x, y, d, m, n: x.contiguous(),
    "detach": lambda x, y, d, m, n: x.detach(),
    "to": lambda x, y, d, m, n: x.to(DTYPES[m % 4]),
    "type_as": lambda x, y, d, m, n: x.type_as(y),
}
WRITES = {
    "add_": lambda x, y, d, m, n: x.add_(y.clone()),
    "add_number_": lambda x, y, d, m, n: x.add_(m * 2 + 1),
    "mul_": lambda x, y, d, m, n: x.mul_(m),
    "fill_": lambda x, y, d, m, n: x.fill_(abs(m) + 7),
    "copy_": lambda x, y, d, m, n: x.copy_(y.abs()),
    "masked_fill_": lambda x, y, d, m, n: x.masked_fill_(y > m, abs(n)),
    "assign": lambda x, y, d, m, n: x.__setitem__((slice(None),) * d + (m,), abs(n) + 4) or x,
    "assign_by_mask": lambda x, y, d, m, n: x.__setitem__(x > m, x[x > m] + x[x > m]) or x,
    "assign_by_index": lambda x, y, d, m, n: x.__setitem__((..., [-(m % 2), -(n % 2)]), 5) or x,
    "assign_by_size": lambda x, y, d, m, n: along(x, d, slice(size_from(x, y, d, m), None)).fill_(abs(n)),
    "index_add_": lambda x, y, d, m, n: x.index_add_(d, torch.tensor([0, 0]), along(x, d, [-1, 0])),
    "clamp_": lambda x, y, d, m, n: x.clamp_(max=abs(m)),
    "triu_": lambda x, y, d, m, n: x.triu_(m),
    "out": lambda x, y, d, m, n: torch.add(x.clone(), m, out=x),
}
COMPUTES = {
    "add": lambda x, y, d, m, n: x + y,
    "scale": lambda x, y, d, m, n: x * (m / 2 if n % 2 else m),
    "compare": lambda x, y, d, m, n: x > y,
    "where": lambda x, y, d, m, n: torch.where(x > m, x, y),
    "clone": lambda x, y, d, m, n: x.clone(),
    "cat": lambda x, y, d, m, n: torch.cat([x, y if m > 0 else x], d),
    "flip": lambda x, y, d, m, n: x.flip(d),
    "roll": lambda x, y, d, m, n: x.roll(m * 2 + n, d),
    "pad": lambda x, y, d, m, n: F.pad(x, (m, n)),
    "pad_by_edge": lambda x, y, d, m, n: F.pad(x, (abs(m), n), "replicate" if d % 2 else "reflect"),
    "repeat_interleave": lambda x, y, d, m, n: x.repeat_interleave(abs(m) + 1, d),
    "remainder": lambda x, y, d, m, n: x % (m or 3) + x // (abs(n) + 1),
    "max_pool": lambda x, y, d, m, n: F.max_pool1d(x, abs(m) + 1, abs(n) + 1, ceil_mode=d > 0),
    "patches": lambda x, y, d, m, n: F.unfold(x, abs(m) + 1, padding=abs(n)),
}
INDEXING = {
    "mask": lambda x, y, d, m, n: x[x > m],
    "nonzero": lambda x, y, d, m, n: (x > m).nonzero(),
    "list": lambda x, y, d, m, n: along(x, d, [-(m % 2), 0]),
    "two_lists": lambda x, y, d, m, n: x[[-(m % 2), 0], ..., [0, -1]],
    "index_select": lambda x, y, d, m, n: x.index_select(d, torch.arange(0, x.shape[d], abs(m) + 1)),
    "gather": lambda x, y, d, m, n: x.gather(d, x.argmin(d, keepdim=True)),
    "sort": lambda x, y, d, m, n: x.sort(dim=d, descending=m > 0, stable=True)[n % 2],
    "topk": lambda x, y, d, m, n: x.topk(min(x.shape[d], abs(m)), d)[0],
}
REDUCTIONS = {
    "sum": lambda x, y, d, m, n: x.sum(d, keepdim=m > 0),
    "amax": lambda x, y, d, m, n: x.amax(d, keepdim=m > 0),
    "argmax": lambda x, y, d, m, n: x.argmax(d if m else None),
    "any": lambda x, y, d, m, n: (x > m).any(d),
    "cumsum": lambda x, y, d, m, n: x.cumsum(d),
    "diff": lambda x, y, d, m, n: x.diff(dim=d),
    "matmul": lambda x, y, d, m, n: (x > m).float() @ y.float().mT,
    "einsum": lambda x, y, d, m, n: torch.einsum("...i,...i", (x > m).float(), y.float()),
}
SIZED = {
    "sizes": lambda x, y, d, m, n: x + (x.shape[d] * m + y.numel()) // (abs(n) + 1) % 5,
    "arange": lambda x, y, d, m, n: torch.arange(n, size_from(x, y, d, m)),
    "full": lambda x, y, d, m, n: x.new_full((size_from(x, y, d, m), 1), abs(n)),
    "tile": lambda x, y, d, m, n: x.tile(size_from(x, y, d, m)),
    "roll_by_size": lambda x, y, d, m, n: x.roll(size_from(x, y, d, m), d),
    "pad_by_size": lambda x, y, d, m, n: F.pad(x, (size_from(x, y, d, m), n)),
    "adaptive_pool": lambda x, y, d, m, n: F.adaptive_max_pool1d(x, size_from(x, y, d, m)),
}
KINDS = (VIEWS, VIEWS, WRITES, COMPUTES, INDEXING, REDUCTIONS, SIZED)
STEPS = {name: step for kind in KINDS for name, step in kind.items()}
NAMES = st.sampled_from(KINDS).flatmap(lambda kind: st.sampled_from(sorted(kind)))
BACK, SMALL = st.integers(0, 3), st.integers(-2, 2)
CHAINS = st.lists(st.tuples(NAMES, BACK, BACK, BACK, SMALL, SMALL), min_size=6, max_size=16)
SIZES = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=3, max_size=3)
EDGES = [(1, 1), (0, 3), (2, 0), (0, 0)]
INVALID = (RuntimeError, IndexError, TypeError, ValueError)


def overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()


def run_chain(chain, inputs, is_trial=False):
    pool = [x.clone() for x in inputs]
    for name, first, second, axis, m, n in chain:
        x, y = pool[-1 - first % len(pool)], pool[-1 - second % len(pool)]
        if is_trial and name in WRITES and overlaps_itself(x):
            raise RuntimeError("PyTorch leaves the result of this write open")
        if is_trial and name in ("type_as", "copy_") and torch.uint8 in (x.dtype, y.dtype) and x.dtype != y.dtype:
            raise RuntimeError("a float beyond an integer's range has no defined conversion")
        result = STEPS[name](x, y, axis % max(x.dim(), 1), m, n)
        pool += [] if name in WRITES and m % 2 else [result]
    return pool


def valid_steps(chain, examples):
    """The chain without the steps that eager PyTorch rejects at any of the sizes."""
    kept = []
    for step in chain:
        try:
            for inputs in examples:
                run_chain([*kept, step], inputs, is_trial=True)
        except INVALID:
            continue
        kept.append(step)
    return kept


seeded = settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 100)),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # Shrinking a chain takes minutes.
    suppress_health_check=[HealthCheck.too_slow],
)


def exported(chain, examples, opset):
    """Hypothesis fails the test if most chains are refused."""
    try:
        return export(lambda *inputs: run_chain(chain, inputs), *examples, opset=opset)
    except (FrozenValueError, UnsupportedOperatorError) as error:
        # No chain hides anything from the tracer, so these would be the exporter's own faults.
        assert not re.search("Its symbolic failed|another graph|does not give", str(error))
        reject()


@seeded
@given(
    CHAINS, SIZES, st.integers(1, 7), st.tuples(*[st.sampled_from(DTYPES)] * 2), st.sampled_from([9, 10, 11, 13, 17])
)
def test_a_chain_is_exact_or_refused_or_guarded(chain, sizes, strictness, dtypes, opset):
    torch.manual_seed(0)
    examples = [
        tuple(torch.randint(-4, 5, shape).to(dtype) for shape, dtype in zip([(columns, 1), (rows, columns, 4)], dtypes))
        for rows, columns in sizes + EDGES
    ]
    chain = valid_steps(chain, examples[:strictness])  # Some chains run on empty tensors, and some have more steps.
    note(f"The steps that ran: {chain}")
    file = exported(chain, examples, opset).SerializeToString()
    runners = [session(file, level) for level in LEVELS]
    for inputs, runner in itertools.product(examples, runners):
        try:
            expected = run_chain(chain, inputs, is_trial=True)
        except INVALID:
            continue
        try:
            results = run(runner, inputs)
        except Exception as error:
            if inputs is examples[0] or "guard:" not in str(error):
                raise
            continue
        torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True, check_stride=False)


ARITHMETIC = {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
}
PICK = st.integers(0, 30)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(sorted(ARITHMETIC)), PICK, PICK), min_size=6, max_size=12),
    st.tuples(st.integers(0, 9), st.integers(0, 9)),
)
def test_what_symbolic_sizes_claim_is_true(steps, values):
    pool = [(number, number) for number in (-2, 1, 2, 3)]
    for name, value in zip("ab", values):
        symbol = dims.Symbol(name)
        symbol.example = value
        pool.append((symbol.dim(), value))
    for name, first, second in steps:
        (a, a_value), (b, b_value) = pool[-1 - first % (len(pool) - 4)], pool[second % len(pool)]
        a, a_value, b, b_value = (b, b_value, a, a_value) if first > 24 else (a, a_value, b, b_value)
        if b_value or name not in ("floordiv", "mod"):
            pool.append((ARITHMETIC[name][0](a, b), ARITHMETIC[name][1](a_value, b_value)))
    for size, value in pool:
        assert dims.example(size) == value
        assert dims.bounds(size)[0] <= value <= dims.bounds(size)[1]
        assert not [other for other, its_value in pool if value < its_value and dims.at_least(size, other)]
