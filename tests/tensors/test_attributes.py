"""An `AttributeProto` is decoded into a value that is written again with the same type."""

import numpy as np
import pytest
import torch
from onnx import AttributeProto, helper, numpy_helper

from torch_onnx_legacy.tensors.attributes import from_proto, to_ir


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("INT", 2),
        ("FLOAT", 0.5),
        ("STRING", "é"),
        ("INTS", (1, 2)),
        ("STRINGS", ("a", "b")),
        ("FLOATS", ()),
        ("STRINGS", ()),
    ],
)
def test_an_attribute_keeps_its_value_and_type(kind, value):
    proto = helper.make_attribute("a", value, attr_type=getattr(AttributeProto, kind))
    assert from_proto(proto) == value
    assert to_ir({"a": from_proto(proto)})[0].type == proto.type


def test_a_tensor_becomes_torch_s():
    proto = helper.make_attribute("a", numpy_helper.from_array(np.arange(3, dtype=np.int32)))
    torch.testing.assert_close(from_proto(proto), torch.arange(3, dtype=torch.int32))
