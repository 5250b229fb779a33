"""`precision="int8-weights"` and `"int4-weights"`: the file holds integers, and nodes make floats of them again.

Where the opset's `DequantizeLinear` can do that, runtimes have integer kernels for it. Elsewhere it is arithmetic,
which a runtime does once, when it loads the file.
"""

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.precision import rounding
from torch_onnx_legacy.precision.copying import Copier
from torch_onnx_legacy.precision.layers import is_lookup, is_table, layers_of
from torch_onnx_legacy.rewrites import narrow_types
from torch_onnx_legacy.rewrites.rules.linear_quantization import dequantized
from torch_onnx_legacy.tensors.dtypes import UINT4
from torch_onnx_legacy.tensors.weights import Weight

_FEWEST = 1024  # Elements. A smaller weight saves less than its nodes take.
_SMALL_TABLE = 0.05  # Of all weights. It holds positions or kinds of token, and every input reads the same rows.
_PER_AXIS_SINCE = 13


def takes_integer_weights(options: Options) -> bool:
    """In a float layer. An NPU's compiler would make float16 of them, and RKNN's fails on them."""
    return options.target is None or options.target.precision != "float16"


class WeightsOnly(Copier):
    def __init__(self, graph: ir.Graph, options: Options, bits: int) -> None:
        super().__init__(options)
        self.layers, self._rounding = layers_of(graph), rounding.InBlocks()
        self._bits: dict[ir.Value | None, int] = {}
        total = sum(layer.weight.numel for layer in self.layers.values())
        for x, layer in self.layers.items():
            is_small_table = is_table(x) and layer.weight.numel < _SMALL_TABLE * total
            is_odd = layer.sizes[1] % 2 and layer.sizes[0] % 2
            is_short = layer.sizes[layer.depth] < rounding.BLOCK
            if layer.weight.numel >= _FEWEST and takes_integer_weights(options):
                self._bits[x] = 8 if is_small_table or is_odd or is_short else bits

    def restore(self, x: ir.Value) -> Value | None:
        if x not in self._bits:
            return None
        floats = self._floats_of(x, *self._stored(x))
        return self.g.cast(self.g.reshape(floats, self.layers[x].weight.sizes), self.layers[x].weight.torch_dtype)

    def rewrite(self, node: ir.Node) -> bool:
        """An embedding takes its rows from the integers, so that the whole table is never in floats."""
        if not is_lookup(node) or (table := node.inputs[0]) not in self._bits or table is None:
            return False
        g, indices, sizes = self.g, self.value(node.inputs[1]), self.layers[table].sizes  # type: ignore[arg-type]
        if not indices.has_rank or not self._is_read_by_row(table):
            return False
        rows = self._floats_of(table, *(g.op("Gather", part, g.flatten(indices)) for part in self._stored(table)))
        result = g.cast(g.reshape(rows, [*indices.shape, sizes[1]]), self.layers[table].weight.torch_dtype)
        g.handle(result).meta["name"] = node.outputs[0].name
        self.values[node.outputs[0]] = result
        return True

    def _is_read_by_row(self, x: ir.Value) -> bool:
        return is_table(x) and (self._bits[x] == 8 or self.layers[x].sizes[1] % 2 == 0)

    def _stored(self, x: ir.Value) -> list[Value]:
        """The codes, the scales and any zero points."""

        def build() -> list[Value]:
            layer = self.layers[x]
            if self._bits[x] == 8:
                scale = rounding.scale_for(layer.reach)
                codes = rounding.in_8_bits(layer, scale, torch.int8)
                is_by_first_axis = layer.depth == 1 and layer.sizes[0] == codes.sizes[0]
                sizes = codes.sizes if is_by_first_axis else layer.sizes
                recipes = [Weight(lambda w: w.reshape(sizes), [codes], torch.int8, sizes), Weight.of(scale)]
            else:
                recipes = self._rounding.recipes(layer)
                if is_table(x) or not self._has_operator_for(x):
                    recipes[0] = narrow_types.in_pairs(recipes[0])
                    recipes[2] = Weight(lambda z: z.view(torch.uint8), recipes[2:], torch.uint8, recipes[2].sizes)
            return [self.store(x, *part) for part in zip(("quantized", "scale", "zero_point"), recipes)]

        return self.g.store.once(x, build)

    def _has_operator_for(self, x: ir.Value) -> bool:
        is_held = self.g.opset >= _PER_AXIS_SINCE if self._bits[x] == 8 else narrow_types.is_held(self.g, UINT4)
        return is_held and self.g.has("DequantizeLinear")

    def _floats_of(self, x: ir.Value, codes: Value, scale: Value, zero: Value | None = None) -> Value:
        g, layer = self.g, self.layers[x]
        if zero is None:
            steps = codes if self._has_operator_for(x) and not is_table(x) else g.cast(codes, torch.float32)
            return dequantized(g, steps, scale, None, 1 - layer.depth)
        steps = codes if codes.dtype == UINT4 else narrow_types.from_pairs(g, codes, layer.sizes)
        return dequantized(g, steps, scale, zero, layer.depth, rounding.BLOCK)
