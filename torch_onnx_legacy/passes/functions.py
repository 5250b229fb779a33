"""The nodes of a module's call -> one node, which calls a model-local function.

It runs last, on named nodes, and copies them: values are tied together by their names alone. Calls of one class share
a function if their nodes differ in attributes only, and those then become the function's attributes.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch_onnx_legacy import ir
from torch_onnx_legacy.options.settings import ModuleFunction, Options
from torch_onnx_legacy.source.graph import Scope
from torch_onnx_legacy.support.naming import Namer
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.weights import Weight

_LARGEST_COPY = 4096  # Bytes. Each use in a function gets its own copy of a constant up to this size.
_ROOT = Scope()


@dataclasses.dataclass(eq=False)
class _Step:
    """A node, or a module's call with the steps inside it. An absent input has the name ""."""

    domain: str
    op_type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, ir.Attr]
    doc_string: str | None = None
    body: Sequence["_Step"] = ()
    blocks: dict[str, tuple[ir.Graph, list["_Step"]]] = dataclasses.field(default_factory=dict)
    captured: Sequence[str] = ()
    """What its subgraphs read from outside."""


def with_functions(graph: ir.Graph, options: Options) -> tuple[ir.Graph, list[ir.Function]]:
    """The graph with calls in place of the modules in `options.functions`, and the functions that it calls."""
    outliner = _Outliner(options.functions)
    steps = outliner.steps(graph, 0)
    imports = dict(graph.opset_imports)
    for first, *_ in outliner.calls.values():
        imports.setdefault(first.domain, options.custom_opsets.get(first.domain, 1))
    functions = [_function(calls, imports) for calls in outliner.calls.values()]
    result = _graph(graph, steps)
    result.opset_imports.update(imports)
    return result, functions


class _Outliner:
    def __init__(self, modules: Mapping[str, ModuleFunction]) -> None:
        self.calls: dict[Hashable, list[_Step]] = {}
        """By their structure, inner ones first."""
        self._modules = modules
        self._chains: dict[Scope | None, tuple[Scope, ...]] = {None: (_ROOT,) if "" in modules else ()}
        self._versions: dict[tuple[str, str], int] = {}
        self._names = Namer()

    def steps(self, graph: ir.Graph, depth: int) -> list[_Step]:
        """`depth` counts the calls that the whole graph is inside of."""
        constants = {_name(node.outputs[0]): self._step(node) for node in graph if _is_small_constant(node)}
        nodes = [node for node in graph if _name(node.outputs[0]) not in constants]
        plain = [(self._chain(node.meta["scope"]), self._step(node)) for node in nodes]
        last_use: dict[str, float] = {name: i for i, (_, step) in enumerate(plain) for name in _reads([step])}
        last_use.update((_name(value), math.inf) for value in graph.outputs)

        def grouped(positions: Iterable[int], level: int) -> list[_Step]:
            steps = []
            for scope, members in itertools.groupby(positions, lambda i: plain[i][0][level : level + 1]):
                run = list(members)
                if scope:
                    body = self._with_own_constants(grouped(run, level + 1), constants)
                    used_later = [name for step in body for name in step.outputs if last_use.get(name, 0) > run[-1]]
                    steps.append(self._call(scope[0], body, used_later))
                else:
                    steps += [plain[position][1] for position in run]
            return steps

        steps = grouped(range(len(plain)), depth)
        needed = {*_reads(steps), *map(_name, graph.outputs)}
        return [step for name, step in constants.items() if name in needed] + steps

    def _chain(self, scope: Scope | None) -> tuple[Scope, ...]:
        """The calls that become functions, from the outermost to `scope`."""
        if scope is not None and scope not in self._chains:
            self._chains[scope] = self._chain(scope.parent) + (scope,) * bool(
                scope.path and scope.path in self._modules
            )
        return self._chains[scope]

    def _step(self, node: ir.Node) -> _Step:
        inputs, outputs = [*map(_name, node.inputs)], [*map(_name, node.outputs)]
        step = _Step(node.domain, node.op_type, node.name or "", inputs, outputs, {**node.attributes}, node.doc_string)
        for name, attribute in node.attributes.items() if node.subgraphs() else ():
            if isinstance(block := attribute.value, ir.Graph):
                step.blocks[name] = block, self.steps(block, len(self._chain(node.meta["scope"])))
                own = {*map(_name, block.inputs), *(out for inner in step.blocks[name][1] for out in inner.outputs)}
                step.captured = [*step.captured, *(read for read in _reads(step.blocks[name][1]) if read not in own)]
        return step

    def _with_own_constants(self, steps: list[_Step], constants: Mapping[str, _Step]) -> list[_Step]:
        """One for each use, so that calls are alike even if two constants happen to be equal in one of them."""
        result = []
        for step in steps:
            for index, name in enumerate(step.inputs):
                if name in constants:
                    copy = self._names.unique(f"{step.name}_constant_{index}")
                    own = dict(constants[name].attributes)
                    result.append(dataclasses.replace(constants[name], name=copy, outputs=[copy], attributes=own))
                    step.inputs[index] = copy
            result.append(step)
        return result

    def _call(self, scope: Scope, body: list[_Step], outputs: list[str]) -> _Step:
        module = self._modules[scope.path]
        made = [name for step in body for name in step.outputs]
        known = set(made)
        inputs = [name for name in dict.fromkeys(_reads(body)) if name not in known]
        numbers = {name: number for number, name in enumerate(["", *inputs, *made])}
        structure = tuple(_structure(step, numbers) for step in body), tuple(numbers[name] for name in outputs)
        domain, op_type = module.kind.__module__, module.name
        if calls := self.calls.setdefault((module.kind, op_type, structure), []):
            op_type = calls[0].op_type
        else:
            version = self._versions[domain, op_type] = self._versions.get((domain, op_type), -1) + 1
            op_type += f".{version}" * bool(version)
        name = self._names.unique("/".join(filter(None, ("/" + scope.path, module.name))).replace("//", "/"))
        attributes = {attribute.name: attribute for attribute in attrs.to_ir(dict(module.attributes))}
        calls.append(_Step(domain, op_type, name, inputs, outputs, attributes, body=body))
        return calls[-1]


def _name(value: ir.Value | None) -> str:
    return "" if value is None else value.name or ""


def _reads(steps: Iterable[_Step]) -> list[str]:
    return [name for step in steps for name in (*step.inputs, *step.captured) if name]


def _is_small_constant(node: ir.Node) -> bool:
    tensor = node.attributes["value"].value if (node.domain, node.op_type) == ("", "Constant") else None
    return isinstance(tensor, Weight) and tensor.byte_count <= _LARGEST_COPY


def _structure(step: _Step, numbers: Mapping[str, int]) -> Hashable:
    """Equal for steps that differ in their attributes' values only. One with subgraphs equals no other."""
    kinds = tuple((name, a.type, getattr(a.value, "dtype", None)) for name, a in step.attributes.items())
    wiring = tuple(numbers[name] for name in step.inputs), len(step.outputs)
    return step if step.blocks else (step.domain, step.op_type, wiring, kinds)


def _contents(value: Any) -> Hashable:
    if isinstance(value, (list, tuple)):
        return tuple(map(_contents, value))
    return (value.sizes, value.tobytes()) if hasattr(value, "tobytes") else repr(value)


def _function(calls: list[_Step], versions: Mapping[str, int]) -> ir.Function:
    """The first call's steps, in which each attribute that differs between the calls is one that they pass."""
    first, names = calls[0], Namer()
    for alike in zip(*(call.body for call in calls)) if len(calls) > 1 else ():
        for key, attribute in list(alike[0].attributes.items()):
            if len({_contents(step.attributes[key].value) for step in alike}) > 1:
                passed = names.unique(f"inferred::{alike[0].op_type}_{key.removeprefix('inferred::')}")
                for call, step in zip(calls, alike):
                    call.attributes[passed] = ir.Attr(passed, attribute.type, step.attributes[key].value)
                alike[0].attributes[key] = ir.Attr(key, attribute.type, None, passed)
    values = {name: ir.Value(name=name) for name in first.inputs}
    nodes = _nodes(first.body, values)
    imports = {domain: versions[domain] for domain in ("", *(node.domain for node in ir.walk(nodes)))}
    inputs, outputs = ([values[name] for name in side] for side in (first.inputs, first.outputs))
    declared = dict.fromkeys(name for call in calls for name in call.attributes)
    return ir.Function(first.domain, first.op_type, ir.Graph(inputs, outputs, nodes, None, imports), [*declared])


def _nodes(steps: Sequence[_Step], values: dict[str, ir.Value]) -> list[ir.Node]:
    nodes = []
    for step in steps:
        inputs = [values.setdefault(name, ir.Value(name=name)) if name else None for name in step.inputs]
        blocks = {name: ir.Attr(name, ir.AttributeType.GRAPH, _graph(*block)) for name, block in step.blocks.items()}
        outputs = [values.setdefault(name, ir.Value(name=name)) for name in step.outputs]
        attributes = [*{**step.attributes, **blocks}.values()]
        nodes.append(node := ir.Node(step.domain, step.op_type, inputs, attributes, outputs))
        node.name, node.doc_string = step.name, step.doc_string
    return nodes


def _graph(original: ir.Graph, steps: Sequence[_Step]) -> ir.Graph:
    """`steps` between the inputs, the weights and the outputs of `original`."""
    typed = (value for node in original for value in node.outputs if value.dtype is not None)
    values = {_name(value): _copy(value) for value in (*original.inputs, *original.initializers.values(), *typed)}
    nodes = _nodes(steps, values)
    inputs, outputs = ([values[_name(value)] for value in side] for side in (original.inputs, original.outputs))
    graph = ir.Graph(inputs, outputs, nodes, original.name)
    graph.initializers = {name: values[name] for name in original.initializers}
    return graph


def _copy(value: ir.Value) -> ir.Value:
    return dataclasses.replace(value, producer=None, uses={})
