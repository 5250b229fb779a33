"""Gives each weight and constant its place in the graph: an initializer, an input, or a Constant node."""

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.support.naming import Namer
from torch_onnx_legacy.tensors.quantization import Grid
from torch_onnx_legacy.tensors.weights import Weight, weight_of

_LARGEST_CONSTANT_NODE = 4096  # Bytes. A larger constant is an initializer, so that it is streamed like a weight.
_ANY_CONSTANT_SINCE = 9  # Before it, a Constant node holds only floats and every initializer is also an input.


def place_constants(graph: ir.Graph, options: Options) -> None:
    """Constant nodes, before their first use. Only weights may become inputs, so beside those all constants do."""
    if not options.permits("Constant"):
        return
    made: dict[ir.Value, ir.Value] = {}
    nodes = []
    for node in graph:
        for inner in node.subgraphs():
            place_constants(inner, options)
        for index, value in enumerate(node.inputs):
            if value is None or value.const_value is None or "is_initializer" in value.meta:
                continue
            if (weight := weight_of(value)) is None or not weight.is_constant:
                continue
            if options.opset < _ANY_CONSTANT_SINCE and not weight.torch_dtype.is_floating_point:
                continue
            if weight.byte_count <= _LARGEST_CONSTANT_NODE or options.weights_are_inputs:
                if value not in made:
                    constant = ir.Node("", "Constant", [], [ir.Attr("value", ir.AttributeType.TENSOR, weight)])
                    constant.meta["scope"], constant.doc_string = node.meta["scope"], node.doc_string
                    nodes.append(constant)
                    made[value] = constant.outputs[0]
                node.set_input(index, made[value])
        nodes.append(node)
    graph.set_nodes(nodes)


def place_weights(graph: ir.Graph, options: Options, names: Namer) -> dict[str, ir.Value]:
    """Name the weights that are in use, and return them: the model's own in its order, then the folded ones."""
    used = {x: None for node in ir.walk(graph) for x in node.inputs if x and x.const_value and weight_of(x)}
    placed = {}
    for value in sorted(used, key=lambda value: value.meta.get("order", float("inf"))):
        weight = weight_of(value)
        assert weight is not None
        name = value.meta.get("name", "constant")
        value.name = name = names.unique("_".join(name.split()) if "spaces-in-names" in options.faults else name)
        placed[name] = value
        if (options.weights_are_inputs and not weight.is_constant) or options.opset < _ANY_CONSTANT_SINCE:
            value.dtype, value.shape = weight.dtype, weight.sizes
            graph.inputs.append(value)
        if options.export_params or weight.is_constant:
            graph.add_initializer(value)
    return placed


def record_grid(graph: ir.Graph, edge: ir.Value, grid: Grid, dtype: torch.dtype, names: Namer) -> None:
    """Store a quantized input's or output's scale and zero point, and point to them by ONNX's annotation."""
    annotation = {}
    for role, tensor in (("scale", grid.scale), ("zero_point", grid.zero_point.to(dtype))):
        name = annotation[f"{role.upper()}_TENSOR"] = names.unique(f"{edge.name}.{role}")
        graph.add_initializer(ir.Value(name=name, const_value=Weight.of(tensor, is_constant=True)))
    edge.meta["quantization"] = annotation
