"""`outputs=[...]`: finds what each name means, and makes of the model a function that returns just that.

The model is cut in Python, at the first tap from which a value can be reached, so that the code after it never runs.
A value that Python does not see, as in TorchScript, is then found in the source graph behind its tap.
"""

import copy
import dataclasses
import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.isolation.model_state import reachable_modules
from torch_onnx_legacy.capture.isolation.quiet import unheard
from torch_onnx_legacy.capture.models import program_of
from torch_onnx_legacy.capture.state.capturing import capture_with_state
from torch_onnx_legacy.capture.taps import Tap, Tapped
from torch_onnx_legacy.errors import CaptureError, InvalidArgumentError
from torch_onnx_legacy.lowering.inner_values import INNER, Step
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.surveying import Capture, Place, Survey
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Interface, checked_names, default_output_names
from torch_onnx_legacy.signature.structure import Structure
from torch_onnx_legacy.source.dead_code import needed_for, remove_dead_code
from torch_onnx_legacy.source.graph import Graph, Node, Scope, Var, reads
from torch_onnx_legacy.source.location import failing_line
from torch_onnx_legacy.support.naming import Namer

_LEAF = Structure(is_leaf=True)


class Behind(NamedTuple):
    """A variable that a tap is computed from, in terms that hold in another capture of the model too."""

    operator: str
    module: str
    position: int
    """Among the results of that operator in that module that the tap needs, of which there are `total`."""
    total: int


class Output(NamedTuple):
    name: str
    shape: tuple[int, ...]
    tap: Tap
    behind: Behind | None = None
    steps: tuple[Step, ...] = ()

    @property
    def is_tap(self) -> bool:
        return self.behind is None


@dataclasses.dataclass(frozen=True)
class Cut:
    outputs: Sequence[Output]
    structure: Structure
    stops: bool
    """False for a model with state, which may store its next state after the cut."""
    names: Sequence[str]
    """The outputs' names in the file."""
    dropped: Collection[str]
    """The names of the whole model's results that are cut off."""

    def tapped(self, model: Any) -> Tapped:
        return Tapped(model, [output.tap for output in self.outputs], self.stops)

    def capture(
        self, model: Any, example: Arguments, interface: Interface, options: Options, capture: Capture
    ) -> Captured:
        interface.cut_shapes = [output.shape for output in self.outputs]
        is_program = program_of(model) is not None
        captured = capture_with_state(model if is_program else self.tapped(model), example, interface, options, capture)
        graph = captured.graph
        taps = [graph.outputs[output.tap.leaf] for output in self.outputs] if is_program else graph.outputs
        state = graph.outputs[len(graph.outputs) - len(interface.state) :]
        graph.outputs = [*(_found(graph, output, tap) for output, tap in zip(self.outputs, taps)), *state]
        if self.stops and options.capture == "trace" and not any(x.is_tap and not x.tap.site for x in self.outputs):
            needed = needed_for(
                graph, graph.outputs
            )  # What Python reads later can change only the model's own results.
            del graph.nodes[max((index + 1 for index, node in enumerate(graph.nodes) if node in needed), default=0) :]
        remove_dead_code(graph)
        return dataclasses.replace(captured, result_structure=self.structure)


def _found(graph: Graph, output: Output, var: Any) -> Any:
    if output.behind is not None:
        alike = _alike(graph, var, output.behind.operator, output.behind.module)
        if len(alike) != output.behind.total:
            raise CaptureError(f"The cut model does not compute {output.name!r} as the whole one does. Name another.")
        var = alike[output.behind.position]
    if output.steps:
        node = Node(INNER, [var, output.steps], [Var()], var.producer.scope, var.producer.stack)
        graph.nodes.insert(graph.nodes.index(var.producer) + 1, node)
        return node.outputs[0]
    return var


def _alike(graph: Graph, tap: Var, operator: str, module: str) -> list[Var]:
    needed = needed_for(graph, [tap])
    nodes = (node for node in graph.nodes if node in needed)
    return [
        var for node in nodes if (node.operator.name, node.scope.path) == (operator, module) for var in node.outputs
    ]


def find_cut(
    outputs: Any,
    output_names: Any,
    model: Any,
    example: Arguments,
    inputs: Interface,
    options: Options,
    capture: Capture,
) -> Cut:
    """`inputs` has the inputs' names and dynamic axes, on which the names of values depend."""
    names, given = checked_names("outputs", outputs), checked_names("output_names", output_names)
    if not names or len(set(names)) < len(names):
        raise InvalidArgumentError(f"outputs must name at least one module or value, and each once, unlike {names}.")
    modules = dict(reachable_modules(model, remove_duplicate=False))
    modules.pop("", None)
    survey = Survey(model, example, inputs, options, capture, any(name.startswith("/") for name in names))
    try:
        # `output_names` names the cut's outputs, unless `outputs` picks from them: then it names the whole model's.
        is_of_uncut = any(name in given and name not in modules and not survey.place(name) for name in names)
        finder = _Finder(survey, modules, given if is_of_uncut else [])
        entries = [finder.find(name) for name in names]
    finally:
        survey.graph.stored.clear()  # The graph has cycles, which would keep the weights alive.
    given = [] if is_of_uncut else given
    namer = Namer([*inputs.input_names, *given])
    found = [output._replace(name=namer.unique(output.name)) for _, outputs in entries for output in outputs]
    nests = tuple(enumerate(structure for structure, _ in entries))
    structure = nests[0][1] if len(nests) == 1 else Structure(build=tuple, children=nests)
    if survey.changes_model and options.state is None:  # Code after the cut may store what a later call reads before.
        with unheard():
            whole = Tapped(model, [output.tap for output in found], stops=False)
            capture_with_state(whole, example, copy.deepcopy(inputs), survey.options, capture)
    names = [*given, *(output.name for output in found[len(given) :])]
    return Cut(found, structure, not options.state, names, set(finder.results) - set(names))


class _Finder:
    def __init__(self, survey: Survey, modules: dict[str, Any], given: Sequence[str]) -> None:
        self._survey, self._modules = survey, modules
        self.results = [*given, *default_output_names(len(survey.results))[len(given) :]][: len(survey.results)]

    def find(self, name: str) -> tuple[Structure, list[Output]]:
        survey = self._survey
        if name in self._modules:
            return self._module(name, name, None)
        if name in self.results:
            tap = Tap(None, 0, self.results.index(name))
            return _LEAF, [Output(name, _shape(survey.taps[tap]), tap)]
        if (numbered := re.fullmatch(r"(.+)@([0-9]{1,9})", name)) and numbered[1] in self._modules:
            return self._module(name, numbered[1], int(numbered[2]))
        if (place := survey.place(name)) is not None:
            return _LEAF, [self._output(name, place)]
        near = _nearest(name, [*self._modules, *self.results, *survey.value_names()])
        raise self._error(f"outputs names {name!r}, which is no module, value or output of the model.{near}")

    def _module(self, name: str, path: str, number: int | None) -> tuple[Structure, list[Output]]:
        survey = self._survey
        path = next(first for first, module in self._modules.items() if module is self._modules[path])
        seen = [structure for (site, _), structure in survey.structures.items() if site == path]
        scopes = list(dict.fromkeys(s for node in survey.graph.nodes for s in _around(node.scope) if s.path == path))
        is_unseen = not survey.structures or isinstance(self._modules[path], torch.jit.ScriptModule)
        if not (count := len(seen or (scopes if is_unseen else ()))):
            called = [site for site, _ in survey.structures if isinstance(site, str)]
            raise self._error(
                f"outputs names {name!r}, which the model does not call, or not to its end.{_nearest(name, called)}"
            )
        if not 1 <= (number if number is not None else count == 1) <= count:
            raise InvalidArgumentError(
                f"outputs names {name!r}, and the model calls {path!r} {f'{count} times' if count > 1 else 'once'}. "
                f"Say which call, from '{path}@1' to '{path}@{count}'."
            )
        call = (number or 1) - 1
        if not seen:
            return _LEAF, [self._output(name, self._leaving(name, scopes[call]))]
        if not (paths := seen[call].paths()):
            raise InvalidArgumentError(f"outputs names {name!r}, which returns no tensor.")
        taps = [Tap(path, call, leaf) for leaf in range(len(paths))]
        labels = ["_".join([name, *(str(key) for key in keys if isinstance(key, (str, int)))]) for keys in paths]
        return seen[call], [Output(label, _shape(survey.taps[tap]), tap) for label, tap in zip(labels, taps)]

    def _leaving(self, name: str, scope: Scope) -> Place:
        """In TorchScript or an exported program, a module's result is the tensor of its own that the rest reads."""
        graph = self._survey.graph
        inside = {node for node in graph.nodes if scope in _around(node.scope)}
        used = [*(var for node in graph.nodes if node not in inside for var in reads(node)), *graph.outputs]
        found = {var for var in used if isinstance(var, Var) and var.producer in inside and var.number is None}
        if len(found) != 1:
            raise InvalidArgumentError(
                f"outputs names {name!r}, which lies in TorchScript or an exported program, and gives {len(found)} "
                "tensors. There only a module with one result can be named. Name values of the uncut file instead."
            )
        return Place(var := found.pop(), (), _shape(var))

    def _output(self, name: str, place: Place) -> Output:
        """At the first tap that is computed from the place."""
        graph, var, later = self._survey.graph, place.var, {place.var}
        for node in graph.nodes:
            if not later.isdisjoint(reads(node)):
                later.update(node.outputs)
        taps = {tap: x for tap, x in self._survey.taps.items() if isinstance(x, Var) and x in later}
        # The model's own result comes last, and so is taken only if nothing earlier will do.
        tap = next((tap for tap, x in taps.items() if x is var and tap.site is not None), next(iter(taps), None))
        if tap is None or var.producer is None:
            raise InvalidArgumentError(f"The model cannot be stopped right after {name!r}. Name a value before it.")
        if taps[tap] is var and tap.site is not None and not place.steps:
            return Output(name, place.shape, tap)
        operator, module = var.producer.operator.name, var.producer.scope.path
        alike = _alike(graph, taps[tap], operator, module)
        return Output(name, place.shape, tap, Behind(operator, module, alike.index(var), len(alike)), place.steps)

    def _error(self, message: str) -> InvalidArgumentError:
        for error in self._survey.errors[-1:] if not self._survey.results else ():
            message += f"\nCapture ended early, at this error.{failing_line(error)}\n  {type(error).__name__}: {error}"
        return InvalidArgumentError(message)


def _around(scope: Scope | None) -> list[Scope]:
    return [] if scope is None else [scope, *_around(scope.parent)]


def _shape(var: Any) -> tuple[int, ...]:
    return var.hint.sizes if isinstance(var, Var) and var.hint else ()


def _nearest(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name, list(dict.fromkeys(known)), n=5, cutoff=0)
    return f" The nearest names are {', '.join(map(repr, matches))}." if matches else ""
