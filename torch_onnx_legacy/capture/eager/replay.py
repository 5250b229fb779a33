"""Runs a source graph without writes in PyTorch, operator by operator.

A value is `UNKNOWN` if PyTorch has no fixed one for it, as for a random draw or for an autograd Function that is kept
whole, and so is all that is computed from it. Uninitialized memory is left to the caller's dispatch mode.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import FROZEN_KINDS, IF, Block, Graph, Node, Stored, Var, reads, variables
from torch_onnx_legacy.source.packed import Packed

UNKNOWN: Any = object()
Observer = Callable[[Node, list[Any]], None]


def replay(graph: Graph, inputs: Sequence[Any], observe: Observer | None = None) -> list[Any]:
    """The graph's outputs. `observe` sees each node's results, which are dropped after their last use."""
    values: dict[Var, Any] = {var: _as_in_the_model(stored) for var, stored in graph.stored.items()}
    values.update(zip(graph.inputs, inputs))
    kept = set(variables(graph.outputs))
    last_users = {var: node for node in graph.nodes for var in (*node.outputs, *reads(node)) if var not in kept}
    dying: dict[Node, list[Var]] = {}
    for var, node in last_users.items():
        dying.setdefault(node, []).append(var)
    for node in graph.nodes:
        _run(node, values, observe)
        for var in dying.get(node, ()):
            values.pop(var, None)
    return [argument(output, values) for output in graph.outputs]


def _as_in_the_model(stored: Stored) -> torch.Tensor:
    x = stored.tensor
    return x.detach().requires_grad_() if stored.requires_grad and not x.is_inference() else x


def argument(arg: Any, values: dict[Var, Any]) -> Any:
    """What PyTorch takes for an argument of a node."""
    if isinstance(arg, Var):
        return values.get(arg, UNKNOWN)
    if not isinstance(arg, list):
        return arg.original if isinstance(arg, Packed) else arg
    items = [argument(item, values) for item in arg]
    if len(arg) == 2 and isinstance(arg[0], Packed) and items[0] is items[1]:  # The layers of one recurrent cell.
        return items[0]
    return UNKNOWN if any(item is UNKNOWN for item in items) else items


def draws(node: Node) -> bool:
    """Whether it draws random numbers, unlike a dropout that is switched off."""
    switches = ("train", "training", "p", "dropout", "dropout_p")
    return node.operator.is_random and all(node.argument(name, True) != 0 for name in switches)


def call(node: Node, args: list[Any]) -> list[Any] | None:
    """The results of a node without blocks, one for each output. None if PyTorch has no fixed ones."""
    if draws(node) or any(arg is UNKNOWN for arg in args):
        return None
    is_custom = not node.operator.name.startswith(("aten::", "number::", "alias::"))
    state = torch.get_rng_state() if is_custom else None
    try:
        result = _call(node, args)
    except Exception:  # Lowering has more to say about an operator that cannot run by itself.
        return None
    if state is not None and not torch.equal(state, torch.get_rng_state()):
        return None
    is_several = isinstance(result, (list, tuple)) and not node.operator.name.startswith("sequence::")
    results = list(result) if is_several and node.operator not in FROZEN_KINDS else [result]
    return results if len(results) == len(node.outputs) else None


def _call(node: Node, args: list[Any]) -> Any:
    operator = node.operator
    if operator in FROZEN_KINDS:
        return args[1]
    if operator.name in _OWN:
        return _OWN[operator.name](*args)
    if operator.name.startswith("number::") and operator.function is not None:
        return operator.function(*args)
    if operator.function is None:  # One that stands for a write in place, and has only a name.
        namespace, _, name = operator.name.partition("::")
        return getattr(getattr(torch.ops, namespace), name)(*args)
    try:
        return operator.run(args)
    except (RuntimeError, TypeError):  # A number where this overload insists on a tensor.
        return operator.run(_tensors(arg) if "Tensor" in p.type else arg for p, arg in zip(operator.parameters, args))


def _tensors(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_tensors(item) for item in arg]
    if isinstance(arg, (int, float)):
        return torch.tensor(arg, dtype=torch.float64 if isinstance(arg, float) else None)
    return arg


def _run(node: Node, values: dict[Var, Any], observe: Observer | None) -> None:
    if not node.outputs:
        return
    args = [argument(arg, values) for arg in node.args]

    def run_block(block: Block, *inputs: Any) -> list[Any]:
        values.update(zip(block.inputs, inputs))
        for inner in block.nodes:
            _run(inner, values, observe)
        return [argument(output, values) for output in block.outputs]

    if not node.blocks:
        results = call(node, args)
    elif node.operator is IF:
        results = None if args[0] is UNKNOWN else run_block(node.blocks[0 if args[0] else 1])
    else:
        results = _loop(lambda *inputs: run_block(node.blocks[0], *inputs), *args)
    values.update(zip(node.outputs, results or [UNKNOWN] * len(node.outputs)))
    if observe is not None and results is not None:
        observe(node, results)


def _loop(body: Callable[..., list[Any]], most: Any, condition: Any, *carried: Any) -> list[Any] | None:
    """After no trip at all, the scanned results have no value."""
    trips: list[list[Any]] = []
    while most is not UNKNOWN and condition is not UNKNOWN:
        if not condition or len(trips) >= (math.inf if most is None else most):
            columns = (_tensors(list(column)) for column in zip(*trips))
            return [*carried, *(UNKNOWN if any(x is UNKNOWN for x in xs) else torch.stack(xs) for xs in columns)]
        condition, *results = body(len(trips), *carried)
        carried = tuple(results[: len(carried)])
        trips.append(results[len(carried) :])
    return None


def _assign(target: Any, result: torch.Tensor, may_resize: bool) -> torch.Tensor:
    return result.to(_tensors(target).dtype)


def _positions(x: torch.Tensor) -> torch.Tensor:
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def _places(owner: torch.Tensor, layout: list[int]) -> torch.Tensor:
    return _positions(owner.permute(layout)).permute([layout.index(axis) for axis in range(owner.dim())])


def _narrow_scatter(x: torch.Tensor, new: torch.Tensor, dim: int, start: Any) -> torch.Tensor:
    (result := x.clone()).narrow(dim, start, new.shape[dim]).copy_(new)
    return result


def _pieces(x: torch.Tensor, dim: int, size: int | None, fewest: int) -> list[torch.Tensor]:
    pieces = list(x.unbind(dim) if size is None else x.split(size, dim))
    return pieces if x.shape[dim] or size is None else [x] * fewest


def _inserted(items: list[Any], item: Any, index: int | None = None) -> list[Any]:
    index = len(items) if index is None else index
    return [*items[:index], _tensors(item), *items[index:]]


_OWN: dict[str, Callable[..., Any]] = {
    numbers.SIZE.name: torch.Tensor.size,
    numbers.NUMEL.name: torch.Tensor.numel,
    numbers.ITEM.name: lambda x: _tensors(x).item(),
    "aten::fill_diagonal": lambda x, *args: x.clone().fill_diagonal_(*args),
    "alias::assign": _assign,
    "alias::resized": lambda new, old: new,
    "alias::positions": _positions,
    "alias::places": _places,
    "alias::first": lambda x: int(x.flatten()[:1].sum()),
    "alias::put": lambda x, where, new: x.put(where, new.to(x.dtype)),
    "alias::strided": lambda owner, layout, *view: owner.permute(layout).flatten().clone().as_strided(*view),
    "alias::narrow_scatter": _narrow_scatter,
    "sequence::of": lambda items, dtype, rank: [item.to(dtype) for item in _tensors(items)],
    "sequence::pieces": _pieces,
    "sequence::split": lambda x, dim, sizes: list(x.split([*map(int, sizes)], dim)),
    "sequence::length": len,
    "sequence::at": lambda items, index: _tensors(items[index]),
    "sequence::insert": _inserted,
    "sequence::put_back": _inserted,
    "sequence::erase": lambda items, index: items[:index] + items[index:][1:],
    "sequence::extend": lambda items, more, first, count, step: items + [more[first + i * step] for i in range(count)],
    "sequence::cat": torch.cat,
    "sequence::stack": torch.stack,
}
