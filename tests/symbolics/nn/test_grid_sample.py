import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, op_types, randn


def sampler(mode):
    paddings = "zeros", "border", "reflection"
    return lambda x, grid: [F.grid_sample(x, grid, mode, pad, align) for pad in paddings for align in (False, True)]


@pytest.mark.parametrize("opset", [9, 15, 16, 20])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_images(mode, opset):
    halfway = torch.randn(1, 3, 4, 5), torch.randint(-12, 12, (1, 6, 7, 2)) / 4
    examples = randn((2, 3, 5, 6), (2, 4, 3, 2)), randn((3, 3, 1, 2), (3, 2, 5, 2)), halfway
    assert_matches_eager(sampler(mode), *examples, opset=opset)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_volumes(mode, opset):
    examples = randn((2, 2, 3, 4, 5), (2, 2, 3, 4, 3)), randn((1, 2, 4, 1, 3), (1, 3, 2, 5, 3))
    assert_matches_eager(sampler(mode), *examples, opset=opset)


@pytest.mark.parametrize("opset", [11, 16])
def test_points_far_outside_read_no_pixel(opset):
    x, grid = randn((1, 1, 3, 3), (1, 2, 2, 2))
    x[0, 0, 0, 0], grid[0, 0, 0], grid[0, 0, 1] = torch.inf, -1e20, -3.0
    proto = assert_matches_eager(lambda x, grid: F.grid_sample(x, grid, align_corners=False), (x, grid), opset=opset)
    assert ("GridSample" in op_types(proto)) == (opset >= 16)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_points_that_are_not_finite(mode, count, opset):
    x, grid = randn((1, 2, *[3] * count), (1, *[2] * count, count))
    grid.view(-1)[[0, 3, 7]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_matches_eager(lambda x, grid: F.grid_sample(x, grid, mode, align_corners=False), (x, grid), opset=opset)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("shapes", [((2, 1, 4, 5), (3, 1, 1, 3)), ((2, 1, 2, 3, 4), (1, 1, 3, 2, 1))])
def test_affine_grid(shapes, opset):
    examples = [randn(shape, (shape[0], len(shape) - 2, len(shape) - 1)) for shape in shapes]
    assert_matches_eager(
        lambda x, theta: [F.affine_grid(theta, x.shape, a) for a in (False, True)], *examples, opset=opset
    )
