import io

import onnx
import torch

import torch_onnx_legacy
from tests import harness


def export(model, args, **options):
    """The checked `ModelProto`, which may have other domains. Its inputs are x0, x1, ..."""
    file, names = io.BytesIO(), [f"x{index}" for index in range(len(harness.as_args(args)))]
    torch_onnx_legacy.export(model, args, file, input_names=names, **options)
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    return proto


def assert_runs_like(proto, model, *examples):
    for example in examples:
        for level in harness.LEVELS:
            torch.testing.assert_close(harness.run(proto, example, level), harness.eager(model, example))


def imports(proto):
    return {entry.domain: entry.version for entry in proto.opset_import}


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def sizes(value):
    """None for a dynamic one."""
    return [size.dim_value if size.HasField("dim_value") else None for size in value.type.tensor_type.shape.dim]


def function_of(forward, symbolic):
    """A model that calls an autograd Function made of these two."""
    members = {"forward": staticmethod(lambda ctx, *args: forward(*args)), "symbolic": staticmethod(symbolic)}
    function = type("Custom", (torch.autograd.Function,), members)
    return lambda *args: function.apply(*args)
