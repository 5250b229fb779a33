"""`precision="int8"`: layers take uint8 activations, on grids that span what the examples gave, and 8-bit weights.

Simple operators are quantized only on the way from one layer to another. So a head that joins boxes and scores stays
in float, and so does a transformer's residual stream.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.precision import rounding
from torch_onnx_legacy.precision.copying import Ranges, fixed
from torch_onnx_legacy.precision.layers import Layer, is_table
from torch_onnx_legacy.precision.weights_only import WeightsOnly
from torch_onnx_legacy.rewrites.rules.linear_quantization import dequantized
from torch_onnx_legacy.tensors.weights import Weight

_SAME_GRID = frozenset("DepthToSpace Flatten MaxPool Reshape Resize Slice Split Squeeze Transpose Unsqueeze".split())
_OWN_GRID = frozenset("Add AveragePool Clip Concat GlobalAveragePool LeakyRelu Mul Relu Sigmoid".split())
_PER_AXIS_SINCE = 13  # Runtimes that stop earlier cannot dequantize an int32 bias either.
_MOST_SPREAD = 4  # With one scale for all channels, the median one may lose two bits.


class _Grid(NamedTuple):
    scale: float
    zero: int


class _Integers(NamedTuple):
    steps: Value
    grid: _Grid


class Calibrated(WeightsOnly):
    def __init__(self, graph: ir.Graph, options: Options, ranges: Ranges) -> None:
        super().__init__(graph, options, bits=8)
        self._ranges = {x: ends for x, ends in ranges.items() if all(map(math.isfinite, ends))}
        self._integers: dict[ir.Value, _Integers] = {}
        self._absorbed: set[ir.Node] = set()
        self._lead_to_layers: set[ir.Value | None] = set()
        for node in reversed(list(graph)):
            if self._is_layer(node) or (self._is_simple(node) and not self._lead_to_layers.isdisjoint(node.outputs)):
                self._lead_to_layers.update(_operands(node))

    def restore(self, x: ir.Value) -> Value | None:
        return self._dequantized(x) if x in self._integers else super().restore(x)

    def rewrite(self, node: ir.Node) -> bool:
        if node in self._absorbed:
            return True
        if self._is_layer(node):
            self._layer(node)
            return True
        is_between = self._is_simple(node) and not self._lead_to_layers.isdisjoint(node.outputs)
        if not is_between or not all(x in self._integers for x in _operands(node)):
            return super().rewrite(node)
        results = self.copy(node, dict(enumerate(map(self._dequantized, _operands(node)))))
        if node.op_type not in _SAME_GRID:
            self._leave(last := self._with_activation(node), results[0], self._grid(last))
            return True
        for x, result in zip(node.outputs, results):
            self._leave(x, result, self._integers[_operands(node)[0]].grid)
        return True

    def _is_simple(self, node: ir.Node) -> bool:
        is_listed = not node.domain and (node.op_type in _SAME_GRID or node.op_type in _OWN_GRID)
        return is_listed and all(x in self._ranges for x in node.outputs)

    def _is_layer(self, node: ir.Node) -> bool:
        if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
            return False
        x, weight, bias = (*node.inputs, None)[:3]
        layer = self.layers.get(weight)  # type: ignore[arg-type]
        if layer is None or x not in self._ranges or node.outputs[0] not in self._ranges:
            return False
        if weight is None or is_table(weight):  # The file would hold a tied head twice.
            return False
        channels = layer.sizes[1 - layer.depth]
        if bias is not None and ((known := fixed(bias)) is None or known.sizes != (channels,)):
            return False
        if node.op_type == "Conv":
            return layer.depth == 1 and channels == layer.weight.sizes[0]
        is_plain = (node.attribute("alpha", 1), node.attribute("beta", 1), node.attribute("transA", 0)) == (1, 1, 0)
        return is_plain and len(layer.weight.sizes) == 2 and layer.depth == node.attribute("transB", 0)

    def _layer(self, node: ir.Node) -> None:
        """A product's result stays in float, which its integer kernels can give. A convolution's cannot."""
        g, (x, weight, bias) = self.g, (*node.inputs, None)[:3]
        assert x is not None and weight is not None
        if x not in self._integers:
            self._leave(x, self.value(x), self._grid(x))
        layer, source = self.layers[weight], self._integers[x]
        scale = self._scales(node, layer, source.grid)
        if g.options.quantization == "qoperator" and node.op_type != "Conv":
            codes, zero = self._codes(weight, scale, is_turned=layer.depth == 1)
            sums = g.op("MatMulInteger", source.steps, codes, self._parts(source.grid)[1], zero)
            y = g.cast(sums, torch.float32) * g.constant(scale * source.grid.scale)
            self.values[node.outputs[0]] = y if bias is None else y + self.value(bias)
            return
        codes, zero = self._codes(weight, scale, is_turned=False)
        units = scale * source.grid.scale
        if g.options.quantization == "qoperator" and (not scale.dim() or self._has_scales_by_channel(node)):
            grid = self._grid(last := self._with_activation(node))
            operands = (source.steps, *self._parts(source.grid), codes, g.constant(scale), zero, *self._parts(grid))
            attributes = {name: x.value for name, x in node.attributes.items()}
            [steps] = g.node("QLinearConv", [*operands, bias and self._bias(bias, units)], attributes, 1)
            if (made := g.handle(steps).producer) is not None:
                made.meta["name"] = node.name
            self._integers[last] = _Integers(steps, grid)
            return
        changed = {0: self._dequantized(x), 1: self._floats(codes, scale, zero, 1 - layer.depth)}
        # Today's ONNX Runtime quantizes a float bias with Round, which opset 10 lacks, and then rejects its own graph.
        would_round = g.opset == 10 and not scale.dim() and "quantized-float-operands" in g.options.faults
        if bias is not None and (g.opset >= _PER_AXIS_SINCE or would_round):
            changed[2] = self._floats(self._bias(bias, units), units, g.constant(0, torch.int32), 0)
        [y] = self.copy(node, changed)
        if node.op_type == "Conv":
            self._leave(last := self._with_activation(node), y, self._grid(last))
        else:
            self.values[node.outputs[0]] = y

    def _has_scales_by_channel(self, node: ir.Node) -> bool:
        """Whether an integer kernel can take them."""
        if self.g.options.quantization == "qdq":
            return self.g.opset >= _PER_AXIS_SINCE
        return node.op_type != "Conv" or "narrow-integer-layers" not in self.g.options.faults

    def _scales(self, node: ir.Node, layer: Layer, source: _Grid) -> torch.Tensor:
        """For each channel, or for all where only that gives an integer kernel and costs little."""
        scale = rounding.scale_for(layer.reach)
        if (bias := fixed((*node.inputs, None)[2])) is not None:  # In units of the products, it must fit into int32.
            scale = torch.maximum(scale, bias.evaluate().abs() / source.scale / 2**30)
        is_even = scale.max() <= _MOST_SPREAD * scale.median()
        return scale.max() if len(scale) == 1 or (is_even and not self._has_scales_by_channel(node)) else scale

    def _codes(self, x: ir.Value, scale: torch.Tensor, is_turned: bool) -> tuple[Value, Value]:
        """The weight's integers, and their zero point."""
        g, layer = self.g, self.layers[x]
        dtype = torch.uint8 if {"saturating-products", "narrow-integer-layers"} & g.options.faults else torch.int8
        recipe = rounding.in_8_bits(layer, scale, dtype)
        if is_turned:
            recipe = Weight(torch.t, [recipe], dtype, recipe.sizes[::-1])
        key = x, is_turned, scale.numpy().tobytes()
        codes = g.store.once(key, functools.partial(self.store, x, "quantized", recipe))
        return codes, g.constant(rounding.ZERO[dtype], dtype)

    def _bias(self, x: ir.Value, units: torch.Tensor) -> Value:
        bias = fixed(x)
        assert bias is not None
        recipe = Weight(lambda b: (b.double() / units).round().int(), [bias], torch.int32, bias.sizes)
        return self.store(x, "quantized", recipe)

    def _floats(self, codes: Value, scale: torch.Tensor, zero: Value, axis: int) -> Value:
        return dequantized(self.g, codes, self.g.constant(scale), self.g.expand(zero, scale.shape), axis)

    def _with_activation(self, node: ir.Node) -> ir.Value:
        """Its result, or that of a `Relu` or a `Clip` after it, whose work the saturation of the grid then does."""
        [y] = node.outputs
        users = [user for user, index in y.uses if index == 0 and user.graph is node.graph and not user.domain]
        if len(y.uses) != 1 or y.is_graph_output or not users or users[0].op_type not in ("Relu", "Clip"):
            return y
        least, most = self._ranges.get(users[0].outputs[0], (1, 1))
        if not least <= 0 < most or not all(x is None or fixed(x) for x in users[0].inputs[1:]):
            return y
        self._absorbed.add(users[0])
        return users[0].outputs[0]

    def _grid(self, x: ir.Value) -> _Grid:
        least, most = min(self._ranges[x][0], 0), max(self._ranges[x][1], 0)
        scale = (most - least) / 255
        return _Grid(scale, round(-least / scale)) if scale >= rounding.LEAST_SCALE else _Grid(1.0, 128)

    def _parts(self, grid: _Grid) -> tuple[Value, Value]:
        return self.g.constant(grid.scale, torch.float32), self.g.constant(grid.zero, torch.uint8)

    def _leave(self, x: ir.Value, y: Value, grid: _Grid) -> None:
        self._integers[x] = _Integers(self.g.op("QuantizeLinear", y, *self._parts(grid)), grid)

    def _dequantized(self, x: ir.Value) -> Value:
        """A node of its own for each reader, as compilers that match patterns expect."""
        steps, grid = self._integers[x]
        return self.g.op("DequantizeLinear", steps, *self._parts(grid))


def _operands(node: ir.Node) -> list[Any]:
    return node.inputs if node.op_type in ("Add", "Concat", "Mul") else node.inputs[:1]
