"""Reads FX operators that hold subgraphs: `cond` becomes an If, loops a Loop, and an autocast region is inlined."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.fx.reader import FxReader
from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import IF, LOOP, Block, Node, Operator, Var


def _grad_mode(reader: FxReader, example: Any, is_enabled: bool, body: Any, *args: Any) -> Any:
    return _shaped_like(example, reader.read(body, args))


def _autocast(
    reader: FxReader, example: Any, device: str, dtype: Any, is_enabled: bool, caches: Any, body: Any, *args: Any
) -> Any:
    outer, reader.autocasts = reader.autocasts, is_enabled
    results = reader.read(body, args)
    reader.autocasts = outer
    return _shaped_like(example, results)


def _subgraph(reader: FxReader, example: Any, body: Any, identifier: Any, *args: Any) -> Any:
    return _shaped_like(example, reader.read(body, args))


def _shaped_like(example: Any, results: list[Any]) -> Any:
    return results if isinstance(example, (list, tuple)) or len(results) != 1 else results[0]


def _block(reader: FxReader, inputs: list[Var], build: Callable[..., list[Any]]) -> Block:
    block, graph = Block(inputs), reader.graph
    outer = graph.nodes, reader.scope, reader.stack
    graph.nodes = block.nodes
    block.outputs = build(*inputs)
    graph.nodes, reader.scope, reader.stack = outer
    return block


def _control(reader: FxReader, example: Any, called: Operator, args: list[Any], *blocks: Block) -> Any:
    outputs = [reader.examples.var(item) for item in (example if isinstance(example, (list, tuple)) else [example])]
    reader.graph.nodes.append(Node(called, args, outputs, reader.scope, reader.stack, blocks))
    return _shaped_like(example, outputs)


def _cond(reader: FxReader, example: Any, condition: Any, then: Any, otherwise: Any, operands: list[Any]) -> Any:
    reader.examples.start_guessing()
    first = _block(reader, [], lambda: reader.read(then, operands))
    second = _block(reader, [], lambda: reader.read(otherwise, operands))
    return _control(reader, example, IF, [condition], first, second)


def _inputs(reader: FxReader, body: torch.fx.GraphModule, count: int) -> list[Var]:
    """The iteration, and the body's first `count` arguments."""
    placeholders = body.graph.find_nodes(op="placeholder")[:count]
    return [Var(number=0), *(reader.examples.var(node.meta.get("val", 0)) for node in placeholders)]


def _while_loop(reader: FxReader, example: Any, test: Any, body: Any, carried: list[Any], others: list[Any]) -> Any:
    def trip(iteration: Var, *values: Var) -> list[Any]:
        results = reader.read(body, [*values, *others])
        return [*reader.read(test, [*results, *others]), *results]

    reader.examples.start_guessing()
    block = _block(reader, _inputs(reader, body, len(carried)), trip)
    origin = reader.scope, reader.stack
    starts = reader.read(test, [*carried, *others])
    reader.scope, reader.stack = origin
    return _control(reader, example, LOOP, [None, *starts, *carried], block)


def _scan(reader: FxReader, example: Any, body: Any, initial: list[Any], xs: list[Any], others: list[Any]) -> Any:
    def trip(iteration: Var, *values: Var) -> list[Any]:
        return [True, *reader.read(body, [*values, *_rows(reader, xs, iteration), *others])]

    assert xs[0].hint is not None
    length = reader.append(numbers.SIZE, [xs[0], 0], [Var(number=xs[0].hint.sizes[0])])
    block = _block(reader, _inputs(reader, body, len(initial)), trip)
    return _control(reader, example, LOOP, [*length, True, *initial], block)


def _map(reader: FxReader, example: Any, body: Any, xs: list[Any], others: list[Any]) -> Any:
    return _scan(reader, example, body, [], xs, others)


def _rows(reader: FxReader, xs: Sequence[Var], index: Var) -> list[Var]:
    rows = [Var(x.hint and x.hint._replace(sizes=x.hint.sizes[1:], strides=x.hint.strides[1:])) for x in xs]
    for x, row in zip(xs, rows):
        reader.append(operator_of(torch.ops.aten.select.int), [x, 0, index], [row])
    return rows


READERS: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": _grad_mode,
    "wrap_with_autocast": _autocast,
    "invoke_subgraph": _subgraph,
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
