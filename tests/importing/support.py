"""Small files in ONNX's text form, and the comparison of a converted one with what it was made from."""

import io

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import torch_onnx_legacy
from tests.harness import LEVELS, session


def model(opset, graph, *, functions="", ir_version=10, **weights):
    """`graph` is the text after the graph's name. Each keyword is an initializer."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1, "ai.onnx.ml": 1'
    proto = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> g {graph} {functions}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def converted(original, opset=11, **options):
    file = io.BytesIO()
    torch_onnx_legacy.convert(original, file, opset_version=opset, **options)
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.opset_import[0].domain, proto.opset_import[0].version) == ("", opset)
    return proto


def results(proto, feeds, level=LEVELS[0]):
    onnxruntime.set_default_logger_severity(4)
    return session(proto.SerializeToString(), level).run(None, feeds)


def assert_same(got, want, tolerance=1e-5):
    assert len(got) == len(want)
    for a, b in zip(got, want):
        if isinstance(b, list):
            assert_same(a, b, tolerance)
        elif isinstance(b, dict) or b.dtype.kind != "f":
            np.testing.assert_array_equal(a, b, strict=True)
        else:
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def assert_converts(original, *feeds, opset=11, by_reference=False, **options):
    """The old file runs in ONNX Runtime, or with `by_reference` in ONNX's own implementation."""
    proto = converted(original, opset, **options)
    for feed in feeds:
        want = ReferenceEvaluator(original).run(None, feed) if by_reference else results(original, feed)
        for level in LEVELS:
            assert_same(results(proto, feed, level), want)
    return proto


def op_types(proto):
    return [node.op_type for node in proto.graph.node if node.op_type != "Constant"]
