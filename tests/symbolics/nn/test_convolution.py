import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, op_types, randn

LAYERS = {
    "grouped": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), (2, 4, 7, 6), (3, 4, 8, 9)),
    "same": (lambda: nn.Conv1d(2, 3, 4, padding="same", dilation=3, bias=False), (2, 2, 7), (1, 2, 2)),
    "unbatched": (lambda: nn.Conv3d(2, 3, 2, padding="valid"), (2, 3, 4, 5), (2, 4, 3, 2)),
    "circular": (lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"), (1, 2, 4, 5), (2, 2, 6, 3)),
    "transposed": (
        lambda: nn.ConvTranspose2d(4, 6, 3, (2, 3), 1, (1, 2), 2, dilation=(2, 1)),
        (2, 4, 3, 4),
        (1, 4, 5, 2),
    ),
    "transposed_dilated": (lambda: nn.ConvTranspose1d(2, 3, 3, 1, 2, 2, dilation=3), (2, 5), (2, 3)),
    "transposed_3d": (lambda: nn.ConvTranspose3d(2, 1, 2, 3), (1, 2, 2, 3, 2), (2, 2, 3, 1, 4)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("dtype", "opset"), [(torch.float32, 9), (torch.float32, 17), (torch.float64, 11)])
@pytest.mark.parametrize("name", LAYERS)
def test_convolution(name, dtype, opset):
    build, *shapes = LAYERS[name]
    assert_matches_eager(build().to(dtype), *(x.to(dtype) for x in randn(*shapes)), opset=opset)


@pytest.mark.parametrize("function", [F.conv2d, F.conv_transpose2d])
def test_integer_convolution_is_exact_above_float_precision(function):
    x, other, weight = (torch.randint(-(2**28), 2**28, shape) for shape in ((1, 2, 4, 5), (2, 2, 6, 3), (2, 2, 3, 3)))
    assert_matches_eager(lambda x, w: function(x, w, stride=2, padding=1), (x, weight), (other, weight))


def test_a_float_convolution_is_one_node():
    assert op_types(assert_matches_eager(nn.Conv2d(2, 3, 3), *randn((1, 2, 5, 5), (2, 2, 6, 7)))) == ["Conv"]


def test_output_size_follows_a_skip_connection():
    class Up(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 3, 2, 1)

        def forward(self, x):
            return x + self.up(self.down(x), output_size=x.shape)

    assert_matches_eager(Up(), *randn((1, 2, 6, 7), (2, 2, 9, 4)))


def test_kernels_from_the_inputs_may_have_a_dynamic_size():
    def correlate(x, kernel):
        return F.conv1d(x, kernel, padding=kernel.shape[2] // 2)

    assert_matches_eager(correlate, randn((1, 2, 7), (3, 2, 3)), randn((1, 2, 9), (3, 2, 4)))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_each_sample_may_have_its_own_kernel(name):
    def modulated(x, kernels):
        flat = getattr(F, name)(x.flatten(0, 1)[None], kernels.flatten(0, 1), padding=1, groups=x.shape[0])
        return flat.view_as(x)

    assert_matches_eager(modulated, randn((2, 3, 4, 4), (2, 3, 3, 3, 3)), randn((5, 3, 4, 4), (5, 3, 3, 3, 3)))


def test_time_first_convolution():
    weights = randn((3, 2, 4), (4,))
    assert_matches_eager(lambda x: torch.conv_tbc(x, *weights, 1), *randn((5, 2, 2), (7, 3, 2)))


WINDOWS = [
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (2, 3), "stride": (2, 3)},
    {"kernel_size": (3, 2), "dilation": (2, 3), "padding": (2, 0), "stride": (1, 2)},
    {"kernel_size": (1, 3), "stride": (3, 4), "dilation": 2},
]


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.parametrize("window", WINDOWS)
def test_unfold_and_fold(window, opset):
    def model(x):
        columns = F.unfold(x, **window)
        return columns, F.fold(columns, x.shape[2:], **window), F.fold(columns[0], x.shape[2:], **window)

    x, other = randn((2, 2, 6, 7), (3, 2, 9, 5))
    x[0, 0, 0, 0] = torch.inf
    assert_matches_eager(model, x, other, opset=opset)
