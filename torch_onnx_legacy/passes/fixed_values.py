"""Gives each weight and constant its place in the graph: an initializer, an input, or a Constant node."""

import onnx_ir as ir
import torch

from torch_onnx_legacy.naming import Namer
from torch_onnx_legacy.options import Options
from torch_onnx_legacy.passes.nesting import subgraphs, walk
from torch_onnx_legacy.tensors.quantization import Grid
from torch_onnx_legacy.tensors.weights import Weight, weight_of

_LARGEST_CONSTANT_NODE = 4096  # Bytes. A larger constant is an initializer, so that it is streamed like a weight.
_ANY_CONSTANT_SINCE = 9  # Before it, a Constant node holds only floats and every initializer is also an input.


def place_constants(graph: ir.Graph, options: Options) -> None:
    """Constant nodes, before their first use. Only weights may become inputs, so beside those all constants do."""
    if not options.permits("Constant"):
        return
    made: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        for inner in subgraphs(node):
            place_constants(inner, options)
        for index, value in enumerate(node.inputs):
            weight = weight_of(value)
            if value is None or weight is None or not weight.is_constant:
                continue
            if options.opset < _ANY_CONSTANT_SINCE and not weight.torch_dtype.is_floating_point:
                continue
            if weight.byte_count <= _LARGEST_CONSTANT_NODE or options.weights_are_inputs:
                if value not in made:
                    constant = ir.Node("", "Constant", [], [ir.AttrTensor("value", weight)], doc_string=node.doc_string)
                    constant.meta["scope"] = node.meta["scope"]
                    graph.insert_before(node, constant)
                    made[value] = constant.outputs[0]
                node.replace_input_with(index, made[value])


def place_weights(graph: ir.Graph, options: Options, names: Namer) -> dict[str, ir.Value]:
    """Name the weights that are in use, and return them: the model's own in its order, then the folded ones."""
    used = dict.fromkeys(
        value for node in walk(graph) for value in node.inputs if value is not None and weight_of(value)
    )
    placed = {}
    for value in sorted(used, key=lambda value: value.meta.get("order", float("inf"))):
        weight = weight_of(value)
        assert weight is not None
        value.name = name = names.unique(value.meta.get("name", "constant"))
        placed[name] = value
        if (options.weights_are_inputs and not weight.is_constant) or options.opset < _ANY_CONSTANT_SINCE:
            value.type, value.shape = ir.TensorType(weight.dtype), weight.shape
            graph.inputs.append(value)
        if options.export_params or weight.is_constant:
            graph.register_initializer(value)
    return placed


def record_grid(graph: ir.Graph, edge: ir.Value, grid: Grid, dtype: torch.dtype, names: Namer) -> None:
    """Store a quantized input's or output's scale and zero point, and point to them by ONNX's annotation."""
    annotation = {}
    for role, tensor in (("scale", grid.scale), ("zero_point", grid.zero_point.to(dtype))):
        name = annotation[f"{role.upper()}_TENSOR"] = names.unique(f"{edge.name}.{role}")
        graph.register_initializer(ir.Value(name=name, const_value=Weight.of(tensor, is_constant=True)))
    edge.meta["quantization"] = annotation
