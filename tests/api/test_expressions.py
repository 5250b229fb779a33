"""`torch_onnx_legacy.expressions`, under both captures."""

import pytest
import torch

from tests.harness import assert_matches_eager
from torch_onnx_legacy import InvalidArgumentError, export, symbolic
from torch_onnx_legacy.expressions import (
    make_undefined_dimension,
    patched_float_arange,
    patched_selector,
    register_patched_expressions,
)

pytestmark = pytest.mark.parametrize("capture", ["trace", "export"])
BOUNDS = [(0.0, 1.0, 0.25), (0.5, 9.0, 0.1), (3.0, -1.0, -1.5), (2.0, 2.0, 1.0)]


@pytest.mark.parametrize("opset", [9, 11])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_range_s_length_follows_its_inputs(capture, dtype, opset):
    def model(start, end, step):
        steps = patched_float_arange(start, end, step)
        return steps, steps[:3] * steps.shape[0], patched_float_arange(0, end.abs(), 0.1)

    examples = [tuple(torch.tensor(bounds, dtype=dtype)) for bounds in BOUNDS]
    assert_matches_eager(model, *examples, opset=opset, capture=capture)
    for example, bounds in zip(examples, BOUNDS):
        torch.testing.assert_close(model(*example)[0], torch.arange(*bounds, dtype=dtype))


def test_the_selector_picks_the_registered_operator_only_during_export(capture):
    for _ in range(2):
        register_patched_expressions()
    picked = []

    def model(*bounds):
        picked.append(patched_selector(torch.arange, torch.ops.patched.float_arange))
        return picked[-1](*bounds)

    assert_matches_eager(model, *(tuple(torch.tensor(bounds)) for bounds in BOUNDS), capture=capture)
    assert picked[0] is torch.ops.patched.float_arange and picked[-1] is torch.arange
    with pytest.raises(InvalidArgumentError, match="namespace"):
        register_patched_expressions("not a name")


@torch.library.custom_op("expressions_test::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positive.register_fake(lambda x: x.new_empty(make_undefined_dimension(2)))
symbolic("expressions_test::positive")(lambda g, x: g.op("Compress", x, x > 0, axis_i=0))


def test_an_undefined_dimension_is_read_at_run_time(capture):
    assert make_undefined_dimension(5) == 5
    program = export(lambda x: (y := positive(x))[:6] * y.shape[0], -torch.ones(8), capture=capture)
    assert program(torch.ones(8)).tolist() == [8] * 6
