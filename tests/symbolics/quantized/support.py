"""Quantized models for the tests, and a comparison in quantization steps."""

import re

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq

from tests.harness import assert_matches_eager

forms = pytest.mark.parametrize(("form", "opset"), [("qdq", 10), ("qdq", 11), ("qdq", 13), ("qoperator", 11)])
ACTIVATIONS = tq.MinMaxObserver.with_args(reduce_range=True)
PER_TENSOR = tq.QConfig(activation=ACTIVATIONS, weight=tq.default_weight_observer)
PER_CHANNEL = tq.QConfig(activation=ACTIVATIONS, weight=tq.default_per_channel_weight_observer)


def statically(body, examples, qconfig=PER_TENSOR):
    """`body` quantized in eager mode. It takes floats and returns its quantized result."""
    model = nn.Sequential(tq.QuantStub(), body).eval()
    model.qconfig = qconfig
    prepared = tq.prepare(model)
    for example in examples:
        prepared(example)
    return tq.convert(prepared)


def assert_within_steps(model, *examples, steps=1, **options):
    """`model` returns one quantized tensor, and the file's may be `steps` away from it."""
    scale = model(examples[0]).q_scale()
    whole = (
        nn.Sequential(model, torch.ao.nn.quantized.DeQuantize())
        if isinstance(model, nn.Module)
        else lambda x: model(x).dequantize()
    )
    return assert_matches_eager(whole, *examples, rtol=0, atol=scale * (steps + 0.01), **options)


def weight_dtypes(proto):
    """The ONNX types of the layers' stored weights."""
    return {
        tensor.data_type
        for tensor in proto.graph.initializer
        if re.search(r"weight(.Transpose)?(.Cast)?$", tensor.name)
    }
