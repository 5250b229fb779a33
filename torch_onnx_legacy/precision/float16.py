"""`precision="float16"`: layers compute in float16, and so do simple operators on their results.

Float16 spreads only from layers, so sizes, positions and masks never get into it. It stops at what is not listed here,
such as the sums, squares and roots of a norm, and at any tensor that the examples took near its limits.
"""

import functools

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.precision.copying import Copier, Ranges, fixed, floats_of
from torch_onnx_legacy.precision.layers import layers_of
from torch_onnx_legacy.tensors.weights import Weight

_HALF = torch.finfo(torch.float16)
_HEADROOM = 8  # Other inputs may give results this many times the examples'.
_PRODUCTS = frozenset("Attention Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN".split())
_SIMPLE = frozenset(
    "Abs Add AveragePool BatchNormalization Clip Concat DepthToSpace Div Elu Erf Expand Flatten Gather GatherElements "
    "GatherND Gelu GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity LeakyRelu Max MaxPool Min Mul Neg "
    "PRelu Pad Relu Reshape Resize Sigmoid Slice Softmax SpaceToDepth Split Squeeze Sub Sum Tanh Tile Transpose "
    "Unsqueeze Upsample Where".split()
)


class Float16(Copier):
    def __init__(self, graph: ir.Graph, options: Options, ranges: Ranges) -> None:
        super().__init__(options)
        self._reach = {x: max(-least, most) for x, (least, most) in ranges.items()}
        self._halves: dict[ir.Value, Value] = {}
        """The values that the new graph has only in float16."""
        for x, layer in layers_of(graph).items():
            if layer.weight.torch_dtype == torch.float32 and _fits(float(layer.reach.max())):
                self._halves[x] = self._stored(x, layer.weight)

    def restore(self, x: ir.Value) -> Value | None:
        return self.g.cast(self._halves[x], torch.float32) if x in self._halves else None

    def rewrite(self, node: ir.Node) -> bool:
        if node.op_type in ("Shape", "Size") and node.inputs[0] in self._halves:
            [self.values[node.outputs[0]]] = self.copy(node, {0: self._halves[node.inputs[0]]})
            return True
        inputs = node.inputs[:1] if node.op_type in ("Resize", "Upsample") else node.inputs
        if not self._spreads_to(node, floats := floats_of(inputs)) or not self._has_kernel(node, floats):
            return False
        if not all(map(self._is_in_range, (*floats, *floats_of(node.outputs)))):
            return False
        changed = {index: self._half(x) for index, x in enumerate(inputs) if x is not None and x in floats}
        for x, result in zip(node.outputs, self.copy(node, changed, torch.float16)):
            (self._halves if result.dtype == torch.float16 else self.values)[x] = result
        return True

    def _spreads_to(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        if not any(x in self._halves for x in floats) or not floats_of(node.outputs[:1]):
            return False
        if node.op_type in _PRODUCTS:
            return True
        is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        if node.op_type not in _SIMPLE or is_square or (node.op_type == "Div" and not fixed(node.inputs[1])):
            return False
        return all(x in self._halves or fixed(x) for x in floats)

    def _has_kernel(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        schema = schema_at(node.op_type, self.g.opset, self.g.options.target)
        places = [index for index, x in enumerate(node.inputs) if x in floats]
        return schema is not None and all(torch.float16 in schema.runnable[schema.input_variable(i)] for i in places)

    def _is_in_range(self, x: ir.Value) -> bool:
        if x in self._halves or x.meta.get("is_absent"):
            return True
        if (weight := fixed(x)) is not None:
            return not weight.numel or _fits(float(weight.evaluate().abs().max()))
        return x in self._reach and _fits(self._reach[x], _HEADROOM)

    def _half(self, x: ir.Value) -> Value:
        if x in self._halves:
            return self._halves[x]
        if (weight := fixed(x)) is None:
            return self.g.cast(self.value(x), torch.float16)
        if weight.is_constant:
            return self.g.constant(weight.evaluate(), torch.float16)
        return self.g.store.once(x, functools.partial(self._stored, x, weight))

    def _stored(self, x: ir.Value, weight: Weight) -> Value:
        return self.store(x, "Cast", Weight(torch.Tensor.half, [weight], torch.float16, weight.sizes))


def _fits(reach: float, headroom: int = 1) -> bool:
    """Whether float16 holds a tensor of this greatest magnitude with all its digits."""
    return reach == 0 or _HALF.tiny * headroom <= reach <= _HALF.max / headroom
