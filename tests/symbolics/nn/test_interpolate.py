import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, assert_refused, export, op_types, randn, run
from torch_onnx_legacy import FrozenValueError

TARGETS = [{"size": 1}, {"size": 7}, {"size": 23}, *({"scale_factor": s} for s in (2, 0.5, 1.1, 0.7, 2.1))]
MODES = {
    "nearest": {"mode": "nearest"},
    "exact": {"mode": "nearest-exact"},
    "area": {"mode": "area"},
    "bilinear": {"mode": "bilinear"},
    "bilinear_aligned": {"mode": "bilinear", "align_corners": True},
    "bicubic": {"mode": "bicubic"},
    "bicubic_aligned": {"mode": "bicubic", "align_corners": True},
    "bilinear_antialiased": {"mode": "bilinear", "antialias": True},
    "bicubic_antialiased": {"mode": "bicubic", "antialias": True, "align_corners": True},
    "lanczos": {"mode": "lanczos", "antialias": True},
}


@pytest.mark.parametrize(("opset", "count"), [(9, 3), (11, 1), (13, 3)])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.as_script("loses 1 case")
def test_images_at_awkward_sizes(mode, opset, count):
    # No result is one column of several rows, which PyTorch's antialiasing kernel fills with the first row's value.
    examples = randn((1, 2, 7, 13), (2, 2, 30, 4), (1, 2, 5, 10))[:count]
    assert_matches_eager(lambda x: [F.interpolate(x, **to, **MODES[mode]) for to in TARGETS], *examples, opset=opset)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("modes", "shapes"),
    [(("nearest", "linear"), ((1, 2, 5), (2, 2, 12))), (("nearest", "trilinear"), ((1, 2, 3, 4, 5), (1, 2, 12, 2, 3)))],
)
@pytest.mark.as_script("loses 2 cases")
def test_lines_and_volumes(modes, shapes, dtype):
    def resize(x):
        return [F.interpolate(x, **to, mode=mode) for to in TARGETS[1:] for mode in modes]

    assert_matches_eager(resize, *(x.to(dtype) for x in randn(*shapes)))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.as_script("loses 1 case")
def test_nearest_picks_alike_in_small_and_large_images(mode):
    examples = randn((1, 1, 7, 20), (1, 1, 7, 100), (1, 1, 7, 200), (1, 1, 333, 9))
    assert_matches_eager(lambda x: [F.interpolate(x, **to, mode=mode) for to in TARGETS], *examples)


def test_a_factor_from_sizes_is_dynamic_only_if_it_is_recomputed():
    def resize(recompute):
        return lambda x: F.interpolate(x, scale_factor=9 / x.shape[2], mode="linear", recompute_scale_factor=recompute)

    examples = randn((1, 2, 4), (1, 2, 6))
    assert_matches_eager(resize(True), *examples)
    assert_matches_eager(resize(False), examples[0])
    with pytest.raises(FrozenValueError, match="axis 2"):
        export(resize(False), *examples)


@pytest.mark.as_script("does not compile")
def test_doubling_is_one_node():
    proto = assert_matches_eager(lambda x: F.interpolate(x, scale_factor=2), *randn((1, 2, 3, 4), (2, 2, 5, 3)))
    assert op_types(proto) == ["Resize"]


def test_blending_bytes_is_refused():
    x = torch.zeros(1, 1, 4, 4, dtype=torch.uint8)
    assert_refused(lambda x: F.interpolate(x, 3, mode="bilinear"), x, match="fixed point")


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize("shape", [(1, 70, 70, 4), (1, 70, 70, 3), (1, 3, 4, 5, 4)])
def test_nearest_picks_the_pixels_of_pytorch_s_channels_last_kernel(shape, capture):
    def model(x):
        return F.interpolate(x.movedim(-1, 1), scale_factor=2.01)

    proto = export(model, x := torch.randn(shape), capture=capture)
    assert torch.equal(run(proto, x)[0], model(x))


def test_an_axis_of_one_grows_to_a_dynamic_size():
    """ONNX Runtime's optimizer breaks the graph of `(positions + 0) * (1 / size)`."""
    assert_matches_eager(
        lambda x: F.interpolate(x, size=x.shape[0]), torch.randn(3, 1, 2, 1), torch.randn(5, 1, 4, 1), opset=9
    )
