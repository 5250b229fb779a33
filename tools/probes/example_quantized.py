"""Examples of `QuantizeLinear` and `DequantizeLinear`, round layers, since tool chains read them only so.

Every result is a whole number of steps, so that no runtime has anything to round.
"""

import itertools
from collections.abc import Iterator

import numpy
import onnx
from onnx import helper, numpy_helper

from tools.probes.example_forms import STYLES, Draw
from torch_onnx_legacy.options.targets.forms import Tensor, Use


class _Graph:
    def __init__(self, opset: int) -> None:
        self.opset, self.nodes, self.weights = opset, [], []
        self.uses: dict[str, list[Use]] = {"activations": [], "weights": [], "bias": []}

    def node(self, op_type: str, *inputs: str | numpy.ndarray, **attributes: object) -> str:
        names = [x if isinstance(x, str) else f"w{len(self.nodes)}_{index}" for index, x in enumerate(inputs)]
        self.weights += [numpy_helper.from_array(x, name) for x, name in zip(inputs, names) if x is not name]
        self.nodes.append(helper.make_node(op_type, names, [name := f"y{len(self.nodes)}"], name, **attributes))
        return name

    def rounded(self, x: str, dtype: str) -> str:
        scale, zero = numpy.array(0.5, "float32"), numpy.array(120 if dtype == "uint8" else -3, dtype)
        real, steps, number = Tensor("float32", ()), Tensor(dtype, ()), Tensor("float32", (), True)
        self.uses["activations"] += [
            Use("QuantizeLinear", self.opset, [real, number], {}, [steps]),
            Use("DequantizeLinear", self.opset, [steps, number], {}, [real]),
        ]
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, scale, zero), scale, zero)

    def weight(self, steps: numpy.ndarray, scale: numpy.ndarray, dtype: str, axis: int = 0) -> str:
        zero, attributes = (
            numpy.full(scale.shape, 128 * (dtype == "uint8"), dtype),
            {"axis": axis} if scale.ndim else {},
        )
        inputs = [Tensor(dtype, steps.shape, True), Tensor("float32", scale.shape, True)]
        use = Use("DequantizeLinear", self.opset, inputs, attributes, [Tensor("float32", ())])
        self.uses["bias" if dtype == "int32" else "weights"].append(use)
        return self.node("DequantizeLinear", (steps + zero.flat[0]).astype(dtype), scale, zero, **attributes)


def examples(opset: int) -> Iterator[tuple[list[Use], onnx.GraphProto, dict[str, numpy.ndarray]]]:
    """The nodes that each example is about, its graph and its input."""
    grains = ["tensor", "channel"][: 1 + (opset >= 13)]
    cases = [("activations", dtype, "int8", "tensor", "Conv") for dtype in ("uint8", "int8")]
    cases += [("weights", "uint8", *rest) for rest in itertools.product(("int8", "uint8"), grains, ("Conv", "MatMul"))]
    cases += [("bias", "uint8", "int8", grain, "Conv") for grain in grains]
    for (subject, activations, weights, grain, layer), style in itertools.product(cases, STYLES):
        draw, graph = Draw(style, "quantized"), _Graph(opset)
        inputs, outputs = draw.by_style((3, 5), (8, 8), (2, 3))
        x = draw.fixed([1, inputs, 5, 6] if layer == "Conv" else [1, 5, inputs], "int64", -1.5, 1.5) / numpy.float32(2)
        scale = numpy.array(1 + numpy.arange(outputs) % 2 if grain == "channel" else 1, "float32")
        y = graph.rounded("x0", activations)
        if layer == "Conv":
            kernel = graph.weight(draw.fixed([outputs, inputs, 3, 3], "int64", -0.9, 0.9), scale, weights)
            steps = draw.fixed([outputs], "int64")
            bias = [graph.weight(steps, numpy.array(scale / 2), "int32")] if subject == "bias" else []
            y = graph.node("Conv", y, kernel, *bias, kernel_shape=[3, 3], pads=[1] * 4)
        else:
            y = graph.node("MatMul", y, graph.weight(draw.fixed([inputs, outputs], "int64"), scale, weights, 1))
        result = helper.make_empty_tensor_value_info(graph.rounded(y, activations))
        image = helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, x.shape)
        proto = helper.make_graph(graph.nodes, "probe", [image], [result], graph.weights)
        yield graph.uses[subject], proto, {"x0": x.astype("float32")}
