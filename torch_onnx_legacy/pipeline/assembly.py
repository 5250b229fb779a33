"""Runs the passes on the lowered nodes, and names the inputs, outputs and weights: the result is an `ir.Model`."""

from collections.abc import Mapping, Sequence

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering import tensor_lists
from torch_onnx_legacy.lowering.edges import InputSpec
from torch_onnx_legacy.lowering.walk import Lowered
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.options.targets.profile import ir_version_for
from torch_onnx_legacy.passes.dead_nodes import live_nodes, remove_dead_nodes
from torch_onnx_legacy.passes.fixed_values import place_constants, place_weights, record_grid
from torch_onnx_legacy.passes.fold_batch_norm import fold_batch_norm
from torch_onnx_legacy.passes.fold_images import fold_images
from torch_onnx_legacy.passes.fold_weights import fold_weights
from torch_onnx_legacy.passes.names import name_nodes, note_passed_over
from torch_onnx_legacy.signature.interface import Axes
from torch_onnx_legacy.support.naming import Namer
from torch_onnx_legacy.tensors.dtypes import TO_ONNX
from torch_onnx_legacy.tensors.weights import Weight, weight_of
from torch_onnx_legacy.version import __version__

_FUNCTIONS_IR_VERSION = 8


def assemble(lowered: Lowered, outputs: Mapping[str, Axes]) -> tuple[ir.Model, dict[str, Weight]]:
    """The model, and its weights by name. `outputs` has each output's name and dynamic axes."""
    g, options, inputs = lowered.g, lowered.g.options, lowered.specs
    output_names, output_axes = list(outputs), list(outputs.values())
    edges = [*lowered.inputs, *lowered.outputs]
    sources, results = ([g.handle(e.value) for e in side] for side in (lowered.inputs, lowered.outputs))
    nodes = live_nodes(g.nodes, results)
    graph = ir.Graph(sources, results, nodes, "main_graph", {"": options.opset})
    run_passes(graph, options)

    labels = _Labels(inputs, [edge.value for edge in lowered.outputs], output_axes)
    for handle, edge, spec in zip(graph.inputs, lowered.inputs, inputs):
        labels.describe(handle, edge.value, spec.name, spec.dynamic_axes)
    for handle, edge, name, axes in zip(graph.outputs, lowered.outputs, output_names, output_axes):
        labels.describe(handle, edge.value, name, axes)
    names = Namer([*(spec.name for spec in inputs), *output_names])
    for handle, edge in zip([*graph.inputs, *graph.outputs], edges):
        if edge.grid is not None:
            record_grid(graph, handle, edge.grid, edge.value.dtype, names)
    weights = place_weights(graph, options, names)
    note_passed_over(g.nodes)
    name_nodes(graph, names, g.taken_names)

    functions = _declare_domains(graph, g, labels)
    for handle in () if options.keep_unused_inputs else sources:
        if not handle.uses:
            graph.inputs.remove(handle)
    if options.functions:
        from torch_onnx_legacy.passes.functions import with_functions

        graph, for_modules = with_functions(graph, options)
        functions += for_modules
    model = ir.Model(
        graph,
        ir_version=max(ir_version_for(options.opset), _FUNCTIONS_IR_VERSION if functions else 0),
        functions=functions,
        producer_name="torch_onnx_legacy",
        producer_version=__version__,
        metadata_props=dict(options.metadata),
    )
    return model, {name: weight for name, v in {**weights, **graph.initializers}.items() if (weight := weight_of(v))}


def run_passes(graph: ir.Graph, options: Options) -> None:
    if options.do_constant_folding and not options.weights_are_inputs:
        for rewrite in (fold_weights, remove_dead_nodes, fold_batch_norm, fold_images):
            rewrite(graph)
    place_constants(graph, options)


def _declare_domains(graph: ir.Graph, g: Builder, labels: "_Labels") -> list[ir.Function]:
    """Import the other domains, type their nodes' results, and return the functions that they call."""
    if not g.store.unchecked:
        return []
    nodes = [node for node in ir.walk(graph) if node.domain]
    results = {handle for node in nodes for handle in node.outputs}
    for value in g.store.unchecked:
        if (handle := g.handle(value)) in results and value.dtype is not None and not handle.is_graph_output:
            labels.describe(handle, value, handle.name or "", {})
    functions = {}
    for node in nodes:  # It grows by the functions' own nodes.
        graph.opset_imports.setdefault(node.domain, g.domain_versions.get(node.domain, 1))
        if (key := (node.domain, node.op_type)) in g.functions and key not in functions:
            functions[key] = g.functions[key]
            nodes += [inner for inner in ir.walk(functions[key].graph) if inner.domain]
    return list(functions.values())


class _Labels:
    """The text for dynamic sizes: the user's name, else a formula in the inputs' names, else a new name."""

    def __init__(self, inputs: Sequence[InputSpec], outputs: Sequence[Value], output_axes: Sequence[Axes]) -> None:
        given = [*(spec.dynamic_axes for spec in inputs), *output_axes]
        self._namer = Namer(label for axes in given for label in axes.values())
        self._unnamed: dict[dims.Size, str] = {
            value.shape[axis]: label for value, axes in zip(outputs, output_axes) for axis, label in axes.items()
        }

    def describe(self, handle: ir.Value, value: Value, name: str, axes: Mapping[int, str]) -> None:
        handle.name, handle.dtype = name, TO_ONNX[value.dtype]
        if isinstance(value, tensor_lists.SequenceValue):
            tensor_lists.describe(handle, value.dtype, value.shape, is_sequence=True)
        elif value.has_rank:
            handle.shape = [
                axes.get(axis) or self._text(size, f"{name}_dim_{axis}") for axis, size in enumerate(value.shape)
            ]

    def _text(self, size: dims.Size, new_name: str) -> int | str:
        if isinstance(size, int):
            return size
        if (label := dims.label(size)) is not None:
            return label
        if size not in self._unnamed:
            self._unnamed[size] = self._namer.unique(new_name)
        return self._unnamed[size]
