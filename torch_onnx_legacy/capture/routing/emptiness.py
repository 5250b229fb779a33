"""Follows a condition such as `mask.any()` to the tensors that are empty, and the writes that are idle, if it fails.

A *key* stands for the statement that some part of a tensor is all zeros. `mask.any()`, `counts[2]` and
`len(x[chosen == 2])` are zero under the same key, if the mask and the counts are both made of `chosen == 2`.
"""

from collections.abc import Collection, Hashable
from typing import Any

import torch

from torch_onnx_legacy.capture.routing.history import COPIES, RESHAPES, History, is_whole, names
from torch_onnx_legacy.capture.routing.plans import name_of
from torch_onnx_legacy.source import views
from torch_onnx_legacy.source.graph import Graph, Node, Var, variables

Picks = dict[int, int]
"""A part of a tensor: the position on some of its axes."""
_TOTALS = names("sum amax max any count_nonzero")
_COUNTS = names("one_hot bincount histc count_nonzero size numel zeros new_zeros zeros_like ones new_ones ones_like")
_MOVES = (
    COPIES | RESHAPES | names("item trunc select unbind slice index permute transpose t numpy_T sum cumsum amax max")
)
_KEEP_ZEROS = COPIES | RESHAPES | names("mul sum slice select expand expand_as")
_KEEP_ELEMENTS = COPIES | RESHAPES | names("select unbind t transpose permute numpy_T")
_SELECTIONS = names("nonzero argwhere where nonzero_numpy")
# With no element in their first argument, they give none.
_ROW_WISE = names(
    "index index_select repeat linear matmul mm bmm layer_norm rms_norm group_norm batch_norm instance_norm softmax "
    "log_softmax convolution glu gelu silu prelu leaky_relu softplus hardswish type_as clone"
)
_PRODUCTS = names("linear matmul mm bmm")
_INDEXED_WRITES = names("index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce")


def _dtype(arg: Any) -> torch.dtype | None:
    if not isinstance(arg, Var):
        return None
    return arg.hint.dtype if arg.hint else torch.bool if isinstance(arg.number, bool) else None


def _sizes(var: Var) -> tuple[int, ...]:
    return var.hint.sizes if var.hint else ()


def _step(start: Any, end: Any) -> Var | None:
    """The `n` of `end = start + n`."""
    if not isinstance(end, Var):
        return None
    node = end.producer
    terms = node.args[:2] if node and name_of(node) == "add" and node.args[2:] in ([], [1]) else [0, end]
    return next((b for a, b in (terms, terms[::-1]) if a == start and isinstance(b, Var)), None)


class Emptiness(History):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._counts: dict[Hashable, bool] = {}
        self._empty: dict[Var, tuple[Hashable, ...]] = {}
        """The keys under each of which a tensor has no elements. If it has none, the first holds."""
        for node in graph.nodes:
            for index, output in enumerate(node.outputs):
                if keys := self._emptied_by(node, index):
                    self._empty[output] = keys

    def test(self, condition: Any, reader: Node) -> tuple[Hashable, bool] | None:
        """For a condition that asks whether something is zero: the key, and the outcome if it is not."""
        if not isinstance(condition, Var):
            return None
        node = self.producer(condition, reader)
        if node and name_of(node) in ("not", "logical_not", "bitwise_not") and _dtype(node.args[0]) == torch.bool:
            inner = self.test(node.args[0], node)
            return inner and (inner[0], not inner[1])
        if node and (outcome := self._outcome_unless_zero(node)) is not None:
            return self._key(node.args[0], node, {}, True), outcome
        if node and (name := name_of(node)) in ("eq", "ne", "lt", "le", "gt", "ge"):
            return self._test_of_bounds(name, node)
        return self._key(condition, reader, {}, True), True

    def _test_of_bounds(self, name: str, node: Node) -> tuple[Hashable, bool] | None:
        """For `start == end` and `end > start`, which ask whether a slice is empty."""
        start, end = node.args[1::-1] if name in ("gt", "le") else node.args[:2]
        outcome = name in ("ne", "gt", "lt")
        if name not in ("eq", "ne"):
            are_counts = self._is_count(start, node) and self._is_count(end, node)
            return (self._key_of_span(start, end, node), outcome) if are_counts else None
        start, end = (end, start) if _step(end, start) else (start, end)
        return (
            self._key(step, node, {}, False) if (step := _step(start, end)) else self._same([start, end], node)
        ), outcome

    def _key_of_span(self, start: Any, end: Any, reader: Node) -> Hashable:
        """That `end` is not above `start`."""
        if step := _step(start, end):
            return self._key(step, reader, {}, False)
        return "span", self.identity([start, end], reader)

    def is_zero(self, arg: Var, reader: Node, keys: Collection[Hashable]) -> bool:
        return self._key(arg, reader, {}, False) in keys

    def vanishes_under(self, arg: Any, reader: Node, depth: int = 8) -> set[Hashable]:
        """The keys under which it is all zeros, if its other factors are finite."""
        if not isinstance(arg, Var):
            return set()
        keys = {self._key(arg, reader, {}, False)}
        if depth and (node := self.producer(arg, reader)) and name_of(node) in _KEEP_ZEROS:
            for factor in node.args[: 1 + (name_of(node) == "mul")]:
                keys |= self.vanishes_under(factor, node, depth - 1)
        return keys

    def addend_keys(self, node: Node) -> set[Hashable]:
        """For `total + mask * y`, the keys under which it is `total` if `y` is finite, and only then."""
        if node.operator.name not in ("aten::add", "aten::add_") or not self._is_added_in_shape(node):
            return set()
        return self.vanishes_under(node.args[1], node) - {self._key(node.args[1], node, {}, False)}

    @staticmethod
    def _is_added_in_shape(node: Node) -> bool:
        total, addend, result = (getattr(x, "hint", None) for x in (*node.args[:2], node.outputs[0]))
        return bool(total and addend and result and total[:2] == result[:2])

    def is_empty(self, arg: Any, keys: Collection[Hashable]) -> bool:
        return any(key in keys for key in self._empty.get(arg, ()))

    def left_unchanged(self, node: Node, keys: Collection[Hashable]) -> Var | None:
        """The argument that `node` merely returns under these keys."""
        name, args = name_of(node).removesuffix("_"), node.args
        if name == "where" and len(args) == 3 and _dtype(args[2]) and args[2].hint == node.outputs[0].hint:
            return args[2] if self.is_zero(args[0], node, keys) else None
        if name == "add" and self._is_added_in_shape(node):
            return args[0] if self.is_zero(args[1], node, keys) else None
        if name in ("index_put", "masked_fill", "masked_scatter"):
            is_idle = any(key in keys for index in variables(args[1:2]) for key in self._selects_nothing(index, node))
        else:
            is_idle = name in _INDEXED_WRITES and self.is_empty(args[2], keys)
        is_idle = is_idle or (views.targets(node) == args[:1] != [] and self.is_empty(args[0], keys))
        return args[0] if is_idle else None

    def _same(self, pair: list[Any], reader: Node) -> Hashable:
        return frozenset(self.identity(arg, reader) for arg in pair)

    def _outcome_unless_zero(self, node: Node) -> bool | None:
        """For `x == 0`, `x > 0` and their like."""
        if name_of(node) not in ("eq", "ne", "lt", "le", "gt", "ge") or not isinstance(node.args[0], Var):
            return None
        outcomes = {("eq", 0): False, ("ne", 0): True}
        if self._is_count(node.args[0], node):
            outcomes |= {("gt", 0): True, ("ge", 1): True, ("le", 0): False, ("lt", 1): False}
        bound = self.integer(node.args[1])
        return None if bound is None else outcomes.get((name_of(node), bound))

    def _is_count(self, arg: Any, reader: Node) -> bool:
        """Whether it holds whole numbers that are not negative."""
        if (key := self.identity(arg, reader)) not in self._counts:
            self._counts[key] = self._is_made_of_counts(arg, reader)
        return self._counts[key]

    def _is_made_of_counts(self, arg: Any, reader: Node) -> bool:
        if _dtype(arg) == torch.bool or (node := self.producer(arg, reader)) is None:
            return _dtype(arg) == torch.bool or (not isinstance(arg, Var) and self.integer(arg) in (0, 1))
        if (name := name_of(node).removesuffix("_")) in ("scatter", "scatter_add"):
            return self._is_count(node.args[0], node) and self._is_count(node.args[3], node)
        if name == "add" and node.args[2:] in ([], [1]):
            return all(self._is_count(term, node) for term in node.args[:2])
        if name in _COUNTS:
            return node.argument("weights") is None
        may_wrap = _dtype(arg) in (torch.int8, torch.uint8) and _dtype(node.args[0]) != torch.bool
        is_moved = name in _MOVES or (name == "constant_pad_nd" and node.args[2] == 0)
        return is_moved and not may_wrap and self._is_count(node.args[0], node)

    def _key(self, var: Var, reader: Node, picks: Picks, reads_sizes: bool) -> Hashable:
        """A size of zero shows that its tensor is empty, but not the other way round."""
        while (node := self.producer(var, reader)) is not None and node.args:
            name, source = name_of(node), node.args[0]
            if reads_sizes and name in ("size", "numel") and source in self._empty:
                return self._empty[source][0]
            if name == "eq" and not picks and _sizes(var) and (label := self.integer(node.args[1])) is not None:
                return self._key_of_label(source, node, label)
            if name in ("one_hot", "bincount") and self._is_count(var, reader) and [*picks] == [len(_sizes(var)) - 1]:
                return self._key_of_label(source, node, *picks.values())
            if not isinstance(source, Var) or (inner := self._picks_before(node, var, picks, reader)) is None:
                break
            var, reader, picks = source, node, inner
        return self.identity(var, reader), frozenset(picks.items())

    def _key_of_label(self, labels: Var, reader: Node, label: int) -> Hashable:
        """That none of `labels` is `label`."""
        while (node := self.producer(labels, reader)) and name_of(node) in RESHAPES | COPIES:
            if _dtype(node.args[0]) != _dtype(labels):
                break
            labels, reader = node.args[0], node
        return self.identity(labels, reader), label

    def _picks_before(self, node: Node, var: Var, picks: Picks, reader: Node) -> Picks | None:
        """The part of the node's first argument that is zero just when this part of its result is."""
        name, source = name_of(node), node.args[0]
        before = _sizes(source)
        axes = list(range(len(before)))  # Those of the argument, in the order in which the result has them.
        picked: Picks = {}
        if name in COPIES or name in ("item", "trunc"):
            is_lossless = name != "trunc" and (name == "item" or _dtype(var) in (_dtype(source), torch.bool))
            return picks if is_lossless or self._is_count(var, reader) else None
        if self._outcome_unless_zero(node) or is_whole(node) or _step(0, var) is source:
            return picks if len(_sizes(var)) == len(before) else None
        if name in RESHAPES:
            if [*picks] == [len(_sizes(var)) - 1] and before[-1:] == _sizes(var)[-1:]:
                return dict.fromkeys(axes[-1:], *picks.values())
            return None if picks else picks
        if name in _TOTALS and var.number is None and var is node.outputs[0] and len(list(variables(node.args))) == 1:
            if name not in ("any", "count_nonzero") and not self._is_count(var, reader):
                return None
            dim = node.argument("dim")
            summed = {axis % max(len(axes), 1) for axis in ([dim] if isinstance(dim, int) else dim or axes)}
            if node.argument("keepdim"):
                return {axis: at for axis, at in picks.items() if axis not in summed}
            axes = [axis for axis in axes if axis not in summed]
        elif name in ("select", "unbind"):
            position = self.integer(node.args[2]) if name == "select" else node.outputs.index(var)
            if position is None or position < 0:
                return None
            picked[axes.pop(node.args[1])] = position
        elif name == "index" and not picks and (position := self.integer(node.args[1][-1])) is not None:
            if position < 0 or _dtype(node.args[1][-1]) != torch.int64 or any(node.args[1][:-1]):
                return None
            picked[len(node.args[1]) - 1] = position
        elif name == "permute":
            axes = [axes[axis] for axis in node.args[1]]
        elif name == "transpose" and axes:
            axes[node.args[1]], axes[node.args[2]] = axes[node.args[2]], axes[node.args[1]]
        elif name in ("t", "numpy_T"):
            axes.reverse()
        else:
            return None
        return picked | {axes[axis]: at for axis, at in picks.items()}

    def _selects_nothing(self, index: Var, reader: Node) -> tuple[Hashable, ...]:
        return (self._key(index, reader, {}, False),) if _dtype(index) == torch.bool else self._empty.get(index, ())

    def _emptied_by(self, node: Node, index: int) -> tuple[Hashable, ...]:
        name, args = name_of(node).removesuffix("_"), node.args
        if not node.operator.name.startswith("aten::") or not args:
            return ()
        own = (self.identity(node.outputs[index], node),)
        if name in _SELECTIONS and len(args) == 1:
            return (self._key(args[0], node, {}, False),)
        if name in ("index", "index_select", "masked_select", "gather"):
            indices = variables(args[1:3])
            if keys := next(filter(None, (self._selects_nothing(index, node) for index in indices)), None):
                return keys
        if name == "split_with_sizes" and isinstance(count := args[1][index], Var):
            return *own, self._key(count, node, {}, False)
        if name == "narrow" and isinstance(args[3], Var):
            return *own, self._key(args[3], node, {}, False)
        if name == "slice" and isinstance(args[3], Var):
            start, end = args[2:4]
            return *own, self._same([start, end], node), self._key_of_span(start, end, node)
        if (base := views.possible_base(node, index)) is not None:
            keys = self._empty.get(base, ())
            return keys if not keys or name in _KEEP_ELEMENTS or is_whole(node) else (*own, *keys)
        if torch.Tag.pointwise in getattr(node.operator.function, "tags", ()):
            keys = tuple(dict.fromkeys(key for var in variables(args) for key in self._empty.get(var, ())))
        else:
            is_row_wise = name in _ROW_WISE and not (name in _PRODUCTS and args[1] in self._empty)
            keys = self._empty.get(args[0], ()) if is_row_wise else ()
        return keys and (*own, *keys[-8:])
