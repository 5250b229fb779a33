"""Runs the model down the other side of each branch that can vary, and forgets the branches that make no difference.

`if n > 512: print("slow")` gives the same graph on both sides, and `if x.isnan().any(): fail()` has no result on the
other. Every branch that is left becomes a guard, or an error if it follows an input's values.
"""

import collections
import dis
import traceback
from collections.abc import Iterable

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.comparing import first_difference
from torch_onnx_legacy.capture.turning import TURNS, Site, Turns
from torch_onnx_legacy.capture.variation import varying_reads
from torch_onnx_legacy.errors import ExportError
from torch_onnx_legacy.source.dead_code import remove_dead_code
from torch_onnx_legacy.source.foresight import Foresee
from torch_onnx_legacy.source.graph import Frozen, Graph, Node

_MOST_RUNS = 24


def drop_harmless_branches(captured: Captured, leaves: list[object], foresee: Foresee) -> set[Site]:
    """Returns their sites."""
    graph = captured.graph
    if not (sites := _sites(varying_reads(captured, foresee, Frozen.BRANCH))):
        return set()
    search, counts = _Search(captured, leaves, foresee), _sites(graph.nodes)
    harmless = collections.Counter({site: counts[site] for site in sites if search.is_harmless({site: counts[site]})})
    # Flags that are combined later, as in `if is_long and is_wide`, differ only together.
    returning = {site: count for site, count in harmless.items() if site not in search.raising}
    if len(returning) > 1 and not search.is_harmless(returning):
        harmless.subtract(returning)
    graph.nodes = [node for node in graph.nodes if not any(harmless[site] > 0 for site in _sites([node]))]
    remove_dead_code(graph)
    return set(+harmless)


def _sites(nodes: Iterable[Node]) -> collections.Counter[Site]:
    branches = (node for node in nodes if node.operator is Frozen.BRANCH.operator)
    return collections.Counter(node.args[-1] for node in branches if isinstance(node.args[-1], Site))


def _reads(graph: Graph) -> set[object]:
    """Where Python has read a value, other than for a branch."""
    return {node.stack.partition("\n")[0] for node in graph.nodes if node.operator is Frozen.NUMBER.operator}


class _Search:
    def __init__(self, captured: Captured, leaves: list[object], foresee: Foresee) -> None:
        self._captured, self._leaves, self._foresee = captured, leaves, foresee
        self._runs = 0
        self.raising: set[Site] = set()

    def is_harmless(self, turned: dict[Site, int]) -> bool:
        base, self._runs = self._captured, self._runs + 1
        if self._runs > _MOST_RUNS:
            return False
        token = TURNS.set(turns := Turns(collections.Counter(turned)))
        try:
            other = base.on(self._leaves)
        except (ExportError, SystemExit) as error:
            # An operator or a later check may fail only because the example's sizes do not belong on this side.
            self.raising.update(turned if len(turned) == 1 else ())
            return turns.was_last and _is_raised_by_python(error.__cause__ or error)
        finally:
            TURNS.reset(token)
        if first_difference(base.graph, other.graph) or base.result_structure.paths() != other.result_structure.paths():
            return False
        known = _reads(base.graph)
        if any(
            node.stack.partition("\n")[0] not in known for node in varying_reads(other, self._foresee, Frozen.NUMBER)
        ):
            return False
        counts, seen = _sites(other.graph.nodes), _sites(base.graph.nodes)
        new = [site for site in _sites(varying_reads(other, self._foresee, Frozen.BRANCH)) if site not in seen]
        return all(self.is_harmless({**turned, site: counts[site]}) for site in new if site not in turned)


def _is_raised_by_python(error: BaseException) -> bool:
    """By a `raise` statement or `sys.exit`, and not by an operator, a conversion or this package."""
    if isinstance(error, (SystemExit, ExportError)):
        return isinstance(error, SystemExit)
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    frames = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_raise = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and "__torch_dispatch__" not in frames
