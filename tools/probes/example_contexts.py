"""Nodes that some tool chain gets wrong only beside others, as `tools.sweeps.tool_chains` finds them.

Where an example fails, the profile loses the forms that it speaks for, and the exporter writes those otherwise.
"""

from typing import NamedTuple

import numpy
import onnx

from tools.probes.example_forms import Draw


class Context(NamedTuple):
    forms: str
    """A regular expression on the operator and its form."""
    graph: str
    """In ONNX's text syntax, with semicolons for line ends. Inputs that start with w are weights."""
    opset: int = 11

    def build(self, opset: int) -> tuple[onnx.ModelProto, dict[str, numpy.ndarray]]:
        text = self.graph.replace(";", "\n")
        model, draw, feed = (
            onnx.parser.parse_model(f'<opset_import: ["": {opset}]> probe {text}'),
            Draw("odd", text),
            {},
        )
        for value in list(model.graph.input):
            array = draw.fixed([size.dim_value for size in value.type.tensor_type.shape.dim])
            if value.name.startswith("w"):
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
                model.graph.input.remove(value)
            else:
                feed[value.name] = array
        for node in model.graph.node:
            node.name = node.output[0]
        return model, feed


CONTEXTS = [
    Context(
        "Conv x3",
        """(float[1, 4, 30] x, float[4, 4, 3] w) => (y) <int64[4] shape = {1, 4, 6, 5}> {
        line = Conv <kernel_shape = [3], pads = [1, 1]> (x, w); y = Reshape(line, shape) }""",
    ),
    Context(
        "Gelu x approximate=tanh",
        """(float[1, 4, 6, 5] x) => (y) { a = Relu(x); b = Gelu <approximate = "tanh"> (x); c = Add(a, b)
        d = HardSwish(x); e = Sub(c, d); f = Elu(x); y = Add(e, f) }""",
        opset=20,
    ),
    Context(
        "(Greater|Less)OrEqual",
        "(float[1, 4, 6, 5] x) => (y) { a = Neg(x); b = GreaterOrEqual(x, a); y = Cast <to = 1> (b) }",
        opset=12,
    ),
    Context(
        "HardSigmoid",
        "(float[1, 4, 6, 5] x) => (y) { a = HardSigmoid <alpha = 0.16666667, beta = 0.5> (x); y = Mul(x, a) }",
    ),
    Context(
        "(Gemm|MatMul) x2b w2",
        """(float[12, 32] x, float[32, 96] w, float[96] wb) => (y) <int64[3] tokens = {1, 12, 96},
        int64[4] heads = {1, 12, 4, 8}, int64[2] rows = {12, 32}, float scale = {0.002}> {
        a = Gemm(x, w, wb); b = Reshape(a, tokens); q, k, v = Split <axis = 2> (b)
        q4 = Reshape(q, heads); k4 = Reshape(k, heads); v4 = Reshape(v, heads)
        qt = Transpose <perm = [0, 2, 1, 3]> (q4); kt = Transpose <perm = [0, 2, 3, 1]> (k4)
        vt = Transpose <perm = [0, 2, 1, 3]> (v4); c = MatMul(qt, kt); d = Mul(c, scale); e = Softmax <axis = 3> (d)
        f = MatMul(e, vt); g = Transpose <perm = [0, 2, 1, 3]> (f); y = Reshape(g, rows) }""",
    ),
    Context("Celu", "(float[1, 4, 6, 5] x) => (y) { a = Celu <alpha = 0.5> (x); y = Sin(a) }", opset=12),
]
