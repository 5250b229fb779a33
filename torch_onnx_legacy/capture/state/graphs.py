"""What source graphs tell of state: whether two calls compute the same, and which inputs a result reads."""

from collections.abc import Collection, Iterable
from typing import Any

from torch.nn.modules import batchnorm

from torch_onnx_legacy.capture.comparing import first_difference
from torch_onnx_legacy.capture.state.statistics import elements_read
from torch_onnx_legacy.source.graph import (
    FROZEN_KINDS,
    Frozen,
    Graph,
    Node,
    Var,
    all_nodes,
    reads,
    substitute,
    variables,
)
from torch_onnx_legacy.source.numbers import SIZE_READS


def sources(results: Iterable[Any], resizing: Collection[Var] = ()) -> set[Var]:
    """The variables whose elements `results` are computed from, and those of `resizing` whose sizes they read."""
    found = _reached(results, elements_read)
    return found | _reached(results, reads).intersection(resizing) if resizing else found


def _reached(results: Iterable[Any], follow: Any) -> set[Var]:
    found, pending = set[Var](), list(variables(results))
    while pending:
        if (var := pending.pop()) not in found:
            found.add(var)
            pending += follow(var.producer) if var.producer else ()
    return found


def python_reads(graph: Graph) -> list[Node]:
    """But for a batch norm's read of its count of batches, which only weighs its running statistics."""
    nodes = (node for node in all_nodes(graph.nodes) if node.operator in FROZEN_KINDS and not node.outputs)
    return [node for node in nodes if batchnorm.__file__ not in node.stack]


def outcomes(graph: Graph) -> dict[tuple[str, ...], Node]:
    """The branches, by their line and the side that they took."""
    branches = (node for node in python_reads(graph) if node.operator is Frozen.BRANCH.operator)
    return {(node.stack.partition("\n")[0], *(str(x) for x in node.args if type(x) is bool)): node for node in branches}


def reads_inputs(graph: Graph) -> bool:
    """Whether Python code reads anything that is computed from an input's elements."""
    return not sources(node.args[:1] for node in python_reads(graph)).isdisjoint(graph.inputs)


def is_selected(graph: Graph, state: Iterable[Var], arguments: Iterable[Var]) -> bool:
    """Whether an index or a mask from the arguments meets the state, as in `cache[:position]`."""
    of_state, of_arguments = set(state), set(arguments)
    for node in graph.nodes:
        read = set(elements_read(node))
        if not read.isdisjoint(of_state):
            choosers = (var for var in read - of_state if not (var.hint and var.hint.dtype.is_floating_point))
            if node.blocks or not of_arguments.isdisjoint(choosers):
                return True
            of_state.update(node.outputs)
        if not read.isdisjoint(of_arguments):
            of_arguments.update(node.outputs)
    return False


def difference(first: Graph, second: Graph) -> Node | None:
    """Where the two compute differently at the example's sizes. `second` has an earlier call's inputs too."""
    tensors = [var for var in first.inputs if var.hint is not None]
    plain = _at_the_example(first, tensors), _at_the_example(second, second.inputs[: len(tensors)])
    return first_difference(*plain[::-1])


def _at_the_example(graph: Graph, inputs: list[Var]) -> Graph:
    """With numbers for sizes, and the nodes in the order of their use, since a cache comes earlier in a later call."""
    known: dict[Var, Any] = {var: var.number for var in graph.inputs if var.hint is None}
    for node in graph.nodes:
        is_arithmetic = node.operator.name.startswith("number::") and all(var in known for var in reads(node))
        if is_arithmetic or node.operator.name in SIZE_READS:
            known.update({var: var.number for var in node.outputs if var.number is not None})
    own, order = set(graph.nodes), dict[Node, None]()
    pending = [(var.producer, False) for var in variables(graph.outputs) if var not in known]
    while pending:
        node, is_ready = pending.pop()  # type: ignore[assignment]
        if is_ready:
            order[node] = None
        elif node in own and node not in order:
            pending += [(node, True), *((var.producer, False) for var in reads(node) if var not in known)]
    nodes = []
    for node in order:
        args = substitute(node.args, lambda var: known.get(var, var))
        nodes.append(copy := Node(node.operator, args, [], node.scope, node.stack))
        copy.outputs, copy.blocks = node.outputs, node.blocks  # The variables keep their producer.
    return Graph(inputs, graph.stored, nodes, substitute(graph.outputs, lambda var: known.get(var, var)))
