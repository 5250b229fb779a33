"""Decides which Python numbers among the arguments become inputs of the file, and which stay constants.

A number is traced as a 0-d tensor, for which `flag is True` gives another answer. So the model is first captured
with the plain numbers, and a capture that has them as inputs counts only if it agrees with that one.
"""

from collections.abc import Callable

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.errors import CaptureError, ScriptLimitError
from torch_onnx_legacy.source.dead_code import needed_for
from torch_onnx_legacy.source.graph import Frozen, Var, all_nodes, reads, variables

# ONNX fixes these in a node's attributes, so a number that reaches one shapes the graph itself.
_STRUCTURAL = frozenset(
    ("dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim", "axis", "chunks", "groups", "num_groups")
) | {"kernel_size", "stride", "padding", "dilation", "upscale_factor", "downscale_factor"}


def choose(
    run: Callable[[frozenset[int]], Captured], numbers: list[int], agree: Callable[[Captured, Captured], bool]
) -> Captured:
    """Call `run` with sets of the positions `numbers`, and return the result that has the most of them as inputs."""

    def attempt(numbers: frozenset[int]) -> Captured | None:
        """A faithful trace in which those of `numbers` that reach the outputs, and no others, are inputs."""
        while numbers:
            try:
                result = run(numbers)
            except CaptureError as error:
                limits.update(dict.fromkeys(numbers, str(error)) if isinstance(error, ScriptLimitError) else {})
                return None
            for position in numbers:
                limits.pop(position, None)
            if not agree(result, plain):
                return None
            if (used := numbers & _computed_with(result)) == numbers:
                return result
            numbers = used
        return plain

    plain = run(frozenset())
    limits: dict[int, str] = {}
    if (best := attempt(frozenset(numbers))) is not None:
        return best
    best = plain
    for position in numbers if len(numbers) > 1 else ():
        best = attempt(frozenset(numbers).intersection([*best.positions, position])) or best
    best.fixed_numbers = {position: error for position, error in limits.items() if position not in best.positions}
    return best


def _computed_with(result: Captured) -> set[int]:
    """The positions of the inputs that the outputs are computed from."""
    graph = result.graph
    live = needed_for(graph, graph.outputs)
    used = {*variables(graph.outputs), *(var for node in live for var in reads(node))}
    structural: set[Var] = set()
    for node in reversed(list(all_nodes(graph.nodes))):
        if node.operator.name.startswith("number::") and not structural.isdisjoint(node.outputs):
            structural.update(variables(node.args))
        elif node.operator is Frozen.NUMBER.operator:  # As in range(n).
            structural.update(variables(node.args[:1]))
        elif node in live:
            bound = zip(node.operator.parameters, node.args)
            structural.update(variables(arg for parameter, arg in bound if parameter.name in _STRUCTURAL))
    return {position for position, var in zip(result.positions, graph.inputs) if var in used and var not in structural}
