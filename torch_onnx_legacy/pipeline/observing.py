"""Runs a model in ONNX Runtime a few layers at a time, so that its weights are never all in memory.

The optimizer is off, and so each node computes what the specification says. ONNX Runtime's own calibrator loads the
whole model and writes it again, twice.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.encoding import writer
from torch_onnx_legacy.ir import serializing
from torch_onnx_legacy.pipeline.running import Session, SessionSettings, installed_runtime
from torch_onnx_legacy.precision.copying import Ranges, fixed, floats_of
from torch_onnx_legacy.support.garbage_collection import release_freed_memory
from torch_onnx_legacy.support.naming import Namer
from torch_onnx_legacy.tensors.dtypes import TO_ONNX, is_plain
from torch_onnx_legacy.tensors.weights import weight_of

Feeds = Mapping[str, Any]
_PART = 1 << 25  # Elements of weights.
_SMALL = 1024  # Elements. Such a weight stays an initializer, and a larger one is fed.
_EXAMPLES_AT_ONCE = 8


def results_of(model: ir.Model, examples: Sequence[Feeds]) -> list[list[Any]]:
    return _Parts(model, ()).run(examples)


def ranges_of(model: ir.Model, examples: Iterable[Feeds], state: Mapping[str, str]) -> Ranges:
    """Of each float32 value of the main graph. `state` has the output that each such input is fed from."""
    graph, examples, carried = model.graph, iter(examples), dict[str, Any]()
    values = floats_of([*graph.inputs, *(x for node in graph for x in node.outputs if x.name)])
    parts = _Parts(model, {x for x in values if not fixed(x)})
    while some := list(itertools.islice(examples, 1 if state else _EXAMPLES_AT_ONCE)):
        results = dict(zip((x.name for x in graph.outputs), parts.run([{**feeds, **carried} for feeds in some])[0]))
        carried = {name: results[output] for name, output in state.items()}
    return parts.ranges


class _Parts:
    def __init__(self, model: ir.Model, watched: Collection[ir.Value]) -> None:
        self._model, self._watched, graph = model, watched, model.graph
        self._last_read: dict[ir.Value, float] = {x: i for i, node in enumerate(graph) for x in _reads(node)}
        self._last_read |= dict.fromkeys(graph.outputs, float("inf"))
        self._names = Namer(x.name or "" for x in self._last_read)
        self._sessions: dict[int, tuple[Session, list[ir.Value]]] = {}
        self.ranges: dict[ir.Value, tuple[float, float]] = {}

    def run(self, examples: Sequence[Feeds]) -> list[list[Any]]:
        graph, end = self._model.graph, 0
        alive = [{x: feeds[x.name or ""] for x in graph.inputs if x.name in feeds} for feeds in examples]
        for nodes in self._cut():
            end += len(nodes)
            made = dict.fromkeys(x for node in nodes for x in node.outputs)
            read = dict.fromkeys(x for node in nodes for x in _reads(node) if x not in made)
            results = [x for x in made if self._last_read.get(x, 0) >= end]
            weights = {x: weight.evaluate().contiguous() for x in read if (weight := weight_of(x)) and _is_fed(x)}
            for values in alive:
                feeds = {x: values[x] for x in read if x in values} | weights
                if end not in self._sessions:
                    self._sessions[end] = self._session(nodes, feeds, read, results)
                session, watched = self._sessions[end]
                found = session.run({x.name or "": tensor for x, tensor in feeds.items()}) if results or watched else []
                values.update(zip(results, found))
                for x, least, most in zip(watched, found[len(results) :: 2], found[len(results) + 1 :: 2]):
                    low, high = self.ranges.get(x, (torch.inf, -torch.inf))
                    self.ranges[x] = min(low, float(least)), max(high, float(most))
                for x in [x for x in values if self._last_read.get(x, 0) < end]:
                    del values[x]
            del weights, feeds
            release_freed_memory()
        return [[values[x] for x in graph.outputs] for values in alive]

    def _cut(self) -> Iterator[list[ir.Node]]:
        """Only where all that later nodes read is sure to be a tensor."""
        nodes, size, busy_until = list[ir.Node](), 0, -1.0
        for index, node in enumerate(self._model.graph):
            own = sum(weight.numel for x in set(_reads(node)) if (weight := weight_of(x)))
            if own and size and size + own > _PART and index > busy_until:
                yield nodes
                nodes, size = [], 0
            nodes.append(node)
            size += own
            if node.domain or node.subgraphs() or "Sequence" in node.op_type or node.op_type == "Optional":
                busy_until = max(busy_until, *(self._last_read.get(x, 0) for x in node.outputs))
        yield nodes

    def _session(
        self, nodes: list[ir.Node], feeds: Mapping[ir.Value, Any], read: Iterable[ir.Value], results: list[ir.Value]
    ) -> tuple[Session, list[ir.Value]]:
        """Its outputs are `results`, and then the least and the greatest element of each value that it returns."""
        proto, watched = onnx.ModelProto(ir_version=max(self._model.ir_version, 4)), []
        graph = proto.graph
        graph.name = "part"
        serializing.add_imports(proto.opset_import, self._model.graph)
        for function in self._model.functions:
            serializing.add_function(proto.functions, function)
        for x in read:
            if x in feeds:
                graph.input.append(onnx.helper.make_tensor_value_info(x.name or "", TO_ONNX[feeds[x].dtype], None))
            elif (weight := weight_of(x)) is not None:
                graph.initializer.append(writer.header(x.name or "", weight))
                graph.initializer[-1].raw_data = weight.tobytes()
        graph.output.extend(onnx.ValueInfoProto(name=x.name) for x in results)
        for node in (None, *nodes):
            serializing.add_nodes(graph.node, [node] if node else [])
            for x in node.outputs if node else (x for x in feeds if x.producer is None):
                for op_type in ("ReduceMin", "ReduceMax") if x in self._watched else ():
                    end = graph.output.add(name=self._names.unique(f"{x.name}/{op_type}"))
                    graph.node.append(onnx.helper.make_node(op_type, [x.name or ""], [end.name], keepdims=0))
                watched += [x] if x in self._watched else []
        return Session(proto.SerializeToString(), settings=_frugal()), watched


def _reads(node: ir.Node) -> list[ir.Value]:
    return [x for inner in ir.walk([node]) for x in inner.inputs if x is not None]


def _is_fed(x: ir.Value) -> bool:
    return (weight := weight_of(x)) is not None and weight.numel > _SMALL and is_plain(weight.torch_dtype)


def _frugal() -> SessionSettings:
    runtime = installed_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = runtime.ExecutionOrder.PRIORITY_BASED  # Otherwise each value lives until the end.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return SessionSettings(options)
