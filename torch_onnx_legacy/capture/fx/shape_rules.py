"""Result shapes for the operators whose own shape rules cannot take symbolic sizes.

Such an operator would fix an axis that its ONNX form leaves free. It is run on blank tensors of several sizes instead,
and a result's size that varies gets a symbol. The graph reads every size from its tensor, so no formula is needed.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree

from torch_onnx_legacy.capture.fx.example_sizes import SYMBOLIC
from torch_onnx_legacy.capture.fx.guards import Guards
from torch_onnx_legacy.capture.isolation.patching import set_attribute

_MOVES: tuple[Callable[[int], int], ...] = (
    lambda n: n + 1,
    lambda n: 2 * n,
    lambda n: n // 2,
    lambda n: 1,
    lambda n: 64 * n,
    lambda n: 64 * n + 7,
)
_UNKNOWN_SIZE = 8
_RECURRENT = ("aten::lstm.input", "aten::gru.input", "aten::rnn_tanh.input", "aten::rnn_relu.input")


class _NeedsNumbers(Exception):
    """A shape rule has asked for the value of a symbolic size."""


def loosen_shape_rules(undo: ExitStack, guards: Guards) -> None:
    record, call, as_int = proxy_tensor.proxy_call, torch._ops.OpOverload.__call__, SymNode.guard_int
    state = threading.local()  # Other threads never set it.
    state.recorded, state.is_trying = None, False

    def proxy_call(mode: Any, operator: Any, *args: Any) -> Any:
        if hasattr(state, "recorded") and not state.is_trying:
            state.recorded = operator
        return record(mode, operator, *args)

    def run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(getattr(state, "recorded", None)) != id(operator):
            return call(operator, *args, **kwargs)
        state.recorded = None
        if operator.name() in _RECURRENT and not kwargs:
            return _recurrent(*args)
        if operator._schema.name == "aten::squeeze" and any(isinstance(size, SYMBOLIC) for size in args[0].shape):
            return _squeezed(guards, *args, **kwargs)
        state.is_trying = True
        try:
            results = call(operator, *args, **kwargs)
        except Exception:
            results = _Probe(functools.partial(call, operator), (args, kwargs), guards).results()
        finally:
            state.is_trying = False
        return _apart(operator, args, call(operator, *args, **kwargs) if results is None else results)

    def guard_int(node: SymNode, *args: Any) -> int:
        if getattr(state, "is_trying", False) and node.expr.free_symbols:
            raise _NeedsNumbers
        return as_int(node, *args)

    set_attribute(undo, proxy_tensor, "proxy_call", proxy_call)
    set_attribute(undo, torch._ops.OpOverload, "__call__", run)
    set_attribute(undo, SymNode, "guard_int", guard_int)


def _apart(operator: Any, args: Any, result: Any) -> Any:
    """The result as a tensor of its own, with sizes of its own.

    Export would take a result that is one of the arguments for that tensor at all sizes. And it would read the size of
    `x + y` from `x`, which at other sizes is the one that is broadcast.
    """
    if operator._schema.is_mutable or not isinstance(result, (FakeTensor, list, tuple)):
        return result
    given = [x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else [arg])]
    may_broadcast = sum(isinstance(x, FakeTensor) and _is_unknown(x) for x in given) > 1

    def own(x: Any) -> Any:
        if may_broadcast and isinstance(x, FakeTensor) and _is_unknown(x) and x.layout == torch.strided:
            return x.new_empty_strided([*map(_renewed, x.shape)], x.stride())
        return x.detach() if isinstance(x, FakeTensor) and any(x is other for other in given) else x

    return own(result) if isinstance(result, FakeTensor) else type(result)([own(item) for item in result])


def _renewed(size: Any) -> Any:
    """An equal size. Export reads each such object from the first tensor that had it."""
    if not isinstance(size, torch.SymInt):
        return size
    node: Any = size.node
    return torch.SymInt(SymNode(node.expr, node.shape_env, int, node.hint, fx_node=node.fx_node))


def _squeezed(guards: Guards, x: torch.Tensor, dim: Any = None) -> torch.Tensor:
    """Export would keep a symbolic axis that is 1 on the example."""
    kept = list(range(x.dim()))
    for axis in kept.copy() if dim is None else dim if isinstance(dim, (list, tuple)) else [dim]:
        if isinstance(size := x.shape[axis], torch.SymInt) and size.node.hint == 1:
            guards.pin(size)
        if (size.node.hint if isinstance(size, torch.SymInt) else size) == 1:
            kept.remove(axis % x.dim())
    return x.as_strided([x.shape[axis] for axis in kept], [x.stride()[axis] for axis in kept])


def _recurrent(x: torch.Tensor, initial: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """Fake results of an LSTM, a GRU or an RNN. PyTorch's own rule runs each step, which fixes the length."""
    states, bidirectional = initial if isinstance(initial, (list, tuple)) else [initial], options[-2]
    output = x.new_empty((*x.shape[:2], states[0].shape[2] * (1 + bidirectional)))
    if options[-1]:  # With the batch first, it is a transposed view.
        output = x.new_empty((x.shape[1], x.shape[0], output.shape[2])).transpose(0, 1)
    return output, *(state.new_empty(state.shape) for state in states)


class _Probe:
    def __init__(self, kernel: Any, arguments: Any, guards: Guards) -> None:
        self._kernel, self._guards = kernel, guards
        self._leaves, self._nest = pytree.tree_flatten(arguments)
        found = (size for x in self._leaves for size in (x.shape if isinstance(x, FakeTensor) else [x]))
        self._sizes: list[Any] = [x for x in found if isinstance(x, SYMBOLIC) and x.node.expr.free_symbols]
        self._symbols = sorted({symbol for size in self._sizes for symbol in size.node.expr.free_symbols}, key=str)

    def results(self) -> Any:
        """None if the operator fails on the example, or needs one of its sizes to be just what it is there."""
        if not self._sizes:
            return None
        hints = self._sizes[0].node.shape_env.backed_var_to_val
        example = {symbol: int(hints.get(symbol, _UNKNOWN_SIZE)) for symbol in self._symbols}
        if (first := self._run(example)) is None:
            return None
        results, nest = pytree.tree_flatten(first)
        trials, moved = [(example, results)], set[Any]()
        for changed in self._changes(example):
            others = pytree.tree_leaves(self._run(sizes := {**example, **changed}))
            if list(map(_rank, others)) == list(map(_rank, results)):
                trials.append((sizes, others))
                moved.update(changed)
        if len(moved) < len(example) or any(isinstance(x, (int, float)) or _is_unknown(x) for x in results):
            return None
        return pytree.tree_unflatten([self._result(index, trials) for index in range(len(results))], nest)

    def _changes(self, example: dict[Any, int]) -> Iterator[dict[Any, int]]:
        """Each symbol alone, then those of one size together, since the operator may need them to be equal."""
        equals = (tuple(other for other in example if example[other] == size) for size in example.values())
        for group in dict.fromkeys([*((symbol,) for symbol in example), *equals, tuple(example)]):
            for move in _MOVES:
                if all(move(example[symbol]) not in (0, example[symbol]) for symbol in group):
                    yield {symbol: move(example[symbol]) for symbol in group}
        for one, other in itertools.permutations(example, 2):
            if example[one] == 1 < example[other]:  # They may broadcast, and then do so the other way round too.
                yield {one: example[other], other: 1}

    def _run(self, sizes: dict[Any, int]) -> Any:
        def blank(x: Any) -> Any:
            if not isinstance(x, FakeTensor):
                return _value(x, sizes)
            shape, strides = ([_value(size, sizes) for size in part] for part in (x.shape, x.stride()))
            return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

        try:
            args, kwargs = pytree.tree_unflatten(map(blank, self._leaves), self._nest)
            return self._kernel(*args, **kwargs)
        except Exception:
            return None

    def _result(self, index: int, trials: list[tuple[dict[Any, int], list[Any]]]) -> Any:
        if not isinstance(like := trials[0][1][index], torch.Tensor):
            return like

        def follow(read: Callable[[torch.Tensor], Sequence[int]]) -> Iterator[Any]:
            for seen in map(list, zip(*(read(results[index]) for _, results in trials))):
                same = (x for x in (seen[0], *self._sizes) if seen == [_value(x, sizes) for sizes, _ in trials])
                size = next((x for x in same if isinstance(x, (int, torch.SymInt))), None)
                yield self._new_size(seen[0]) if size is None else size

        shape = list(follow(torch.Tensor.size))
        order = sorted(range(like.dim()), key=lambda axis: -like.stride()[axis])
        if not like.permute(order).is_contiguous():  # A view with gaps, which `flatten` must be known to copy.
            return like.new_empty_strided(shape, list(follow(torch.Tensor.stride)))
        return like.new_empty([shape[axis] for axis in order]).permute([order.index(i) for i in range(like.dim())])

    def _new_size(self, example: int) -> Any:
        return self._guards.new_size(self._sizes[0].node.shape_env, self._symbols, example)


def _rank(result: Any) -> int | None:
    return result.dim() if isinstance(result, torch.Tensor) else None


def _is_unknown(result: Any) -> bool:
    return any(isinstance(size, SYMBOLIC) for size in getattr(result, "shape", [result]))


def _value(number: Any, sizes: dict[Any, int]) -> Any:
    return number.node.pytype(number.node.expr.subs(sizes)) if isinstance(number, SYMBOLIC) else number
