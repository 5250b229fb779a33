"""Finds the rules that give a node in forms that the target has, with as few rules within rules as there can be.

An NPU gets the whole search twice: first for forms that all stay on it, then for any.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.folding import fold_weights, folds
from torch_onnx_legacy.builder.refusal import Refusal, refuse
from torch_onnx_legacy.builder.schemas import Binding
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites import widening
from torch_onnx_legacy.rewrites.fitting import (  # noqa: F401
    along_axes,
    broadcasting,
    logic,
    products,
    ranking,
    recurrence,
    transposing,
    windows,
)
from torch_onnx_legacy.rewrites.fitting.judging import describe, is_static, judge, target_of, write_anyway
from torch_onnx_legacy.rewrites.table import When, rules_for
from torch_onnx_legacy.tensors import attributes as attrs

_DEEPEST = {True: 4, False: 7}  # A long way round costs more than one layer on the CPU.
_MOST_GROWTH = 1 << 22  # Elements of a weight that is computed from smaller ones, as a table of positions is.


def fit(g: Builder, node: NodeSpec, binding: Binding | None) -> Sequence[Value]:
    """Within a rule this refuses what does not fit. Elsewhere it writes that provisionally: see `finishing.py`."""
    state = g.fitting
    if node.inputs and folds(g.options, node.inputs) and (folded := fold_weights(g.store, node, _MOST_GROWTH)):
        return folded
    objection, is_slow = judge(g, node, binding)
    if objection is None and not (is_slow and (state.shuns_cpu or state.depth is None)):
        return write_anyway(g, node, binding, None)
    if state.depth is not None:
        return _deepen(g, node, binding, range(1, state.depth + 1)) or refuse(f"{objection}.")
    key, modes = _key(g, node), [True] * bool(target_of(g).cpu_forms) + [False] * (objection is not None)
    attempts = [(mode, depth) for mode in modes for depth in range(1, _DEEPEST[mode] + 1)]
    state.failed = {}
    for mode, depth in [state.worked[key], *attempts] if key in state.worked else attempts:
        state.shuns_cpu = mode
        if results := _deepen(g, node, binding, [depth]):
            state.worked[key] = mode, depth
            return results
    return write_anyway(g, node, binding, objection)


def _key(g: Builder, node: NodeSpec) -> Hashable:
    state = g.fitting
    inputs = tuple(x is None or (describe(x), x in state.virtual, x in state.twins) for x in node.inputs)
    return node.op_type, inputs, attrs.identity(node.attributes)


def _deepen(g: Builder, node: NodeSpec, binding: Binding | None, depths: Sequence[int]) -> Sequence[Value] | None:
    state, key = g.fitting, (g.fitting.shuns_cpu, _key(g, node))
    outer, shortcuts, failed = state.depth, g.takes_shortcuts, state.failed.get(key, 0)
    try:
        g.takes_shortcuts = False
        state.failed[key] = _DEEPEST[False]  # So that no rule leads back here.
        for depth in (depth for depth in depths if depth > failed):
            for attempt in _attempts(g, node, binding):
                state.depth = depth - 1
                try:
                    if (results := attempt()) is not None and len(results) == node.outputs:
                        return results
                except Refusal:
                    continue
            failed = depth
        return None
    finally:
        state.depth, g.takes_shortcuts, state.failed[key] = outer, shortcuts, failed


def _attempts(g: Builder, node: NodeSpec, binding: Binding | None) -> Iterator[Callable[[], Sequence[Value] | None]]:
    """Approximations are for float32, and no way to stay on an NPU."""
    is_fixed_size = binding is not None and all(x is None or (x.has_rank and is_static(x.shape)) for x in node.inputs)
    may_approximate = target_of(g).precision == "float32" and not g.fitting.shuns_cpu
    for when in (*[When.FITTING] * is_fixed_size, When.BEFORE_WIDENING, When.LACKING):
        if when is When.LACKING and binding and binding.gaps and g.options.permits(node.op_type):
            yield functools.partial(widening.in_other_dtypes, g, node, binding)
        for rule in rules_for(g, when, node.op_type):
            if may_approximate or not rule.error:
                yield functools.partial(rule.apply, g, node)
