import math

import pytest
import torch

from tests.harness import assert_matches_eager, assert_refused, export, randn
from torch_onnx_legacy import UnsatisfiedDependencyError

ops = pytest.importorskip("torchvision").ops


def whole_boxes(count, side=6):
    """Small whole coordinates give inverted, empty and equal boxes, and IoUs that are simple fractions."""
    corners = torch.randint(0, side, (count, 2))
    return torch.cat([corners, corners + torch.randint(-1, side, (count, 2))], 1).float()


def regions(count, images, extent):
    """Some lie partly or wholly outside the image."""
    corners = torch.rand(count, 2) * 40 - 8
    return torch.cat([torch.randint(0, images, (count, 1)), corners, corners + extent(count, 2)], 1)


def any_extent(*shape):
    return torch.rand(shape) ** 3 * 40


def whole_extent(*shape):
    return torch.randint(0, 7, shape) * 6.0


@pytest.mark.parametrize("opset", [10, 11, 20])
@pytest.mark.as_script("loses 3 cases")
def test_nms_keeps_the_same_boxes_in_the_same_order(opset):
    unusual = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, -3.0])
    holed = whole_boxes(50).where(torch.rand(50, 4) < 0.9, unusual[torch.randint(0, 3, (50, 4))])
    assert_matches_eager(
        lambda boxes, scores: [ops.nms(boxes, scores, limit) for limit in (0, 0.1, 0.2, 0.3, 1 / 3, 0.5, 0.6, 1, 2)],
        (whole_boxes(9), torch.randn(9)),
        (whole_boxes(300), torch.randint(-2, 2, (300,)).float()),
        (holed, unusual[torch.randint(0, 6, (50,))]),
        (whole_boxes(200) + torch.rand(200, 4), torch.randn(200)),
        (whole_boxes(1), torch.randn(1)),
        (whole_boxes(0), torch.randn(0)),
        opset=opset,
    )


@pytest.mark.parametrize("overlap", range(1, 10))
def test_nms_at_the_threshold(overlap):
    boxes = torch.tensor([[0.0, 0, 10, 1], [0, 0, overlap, 1]])
    assert_matches_eager(lambda b, s: ops.nms(b, s, overlap / 10), (boxes, torch.tensor([2.0, 1.0])))


def test_nms_refusals():
    boxes, scores = whole_boxes(4), torch.randn(4)
    assert_refused(lambda b, s: ops.nms(b, s, 0.5), (boxes.double(), scores.double()), match=r"boxes\.float")
    assert_refused(lambda b, s: ops.nms(b, s, -0.5), (boxes, scores), match="negative IoU")
    assert_refused(lambda b, s: ops.nms(b, s, 0.5), (boxes, scores), opset=9, match="opset_version=10")


def region_examples():
    inverted = torch.tensor([[0, 5, 5, 4, 9], [0, 5, 5, 4, 4], [0, -1, -1, -1, -1.0]])
    return (
        (torch.randn(2, 3, 12, 14), regions(5, 2, any_extent)),
        (torch.randn(3, 3, 15, 9), regions(200, 3, any_extent)),
        (torch.randn(1, 3, 16, 16), regions(200, 1, whole_extent)),
        (torch.randn(1, 3, 16, 16), regions(200, 1, any_extent).round()),
        (torch.randn(1, 3, 1, 1), regions(20, 1, any_extent)),
        (torch.randn(1, 3, 8, 8), inverted),
        (torch.randn(1, 3, 8, 8), torch.tensor([[0, 1, 1, 9, 9.0]])),
        (torch.randn(1, 3, 8, 8), torch.zeros(0, 5)),
    )


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("opset", [10, 11, 15, 16])
def test_roi_align(opset, aligned):
    def model(x, rois):
        return [ops.roi_align(x, rois, (3, 2), 0.5, ratio, aligned) for ratio in (-1, 0, 1, 2, 3)]

    assert_matches_eager(model, *region_examples(), opset=opset)


@pytest.mark.parametrize("opset", [11, 16])
def test_roi_align_in_float64(opset):
    examples = [(x.double(), rois.double()) for x, rois in region_examples()]
    assert_matches_eager(ops.RoIAlign(2, 0.3, -1, aligned=True), *examples, opset=opset, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("pool", [ops.roi_align, ops.roi_pool])
def test_boxes_in_a_list(pool):
    examples = [(torch.randn(2, 3, 9, n + 4), [whole_boxes(n), whole_boxes(m)]) for n, m in ((3, 2), (5, 0), (0, 0))]
    assert_matches_eager(lambda x, boxes: pool(x, boxes, 2), *examples)


@pytest.mark.parametrize("opset", [9, 11, 20])
def test_roi_pool(opset):
    holed = torch.tensor([math.nan, -math.inf, -1.0])[torch.randint(0, 3, (1, 3, 9, 9))], regions(50, 1, any_extent)
    assert_matches_eager(ops.RoIPool((3, 7), 0.5), *region_examples(), holed, opset=opset, rtol=0, atol=0)


def test_roi_pool_refusals():
    x, rois = region_examples()[0]
    assert_refused(ops.RoIPool(2, 1.0), (x.double(), rois.double()), match=r"input\.float")
    assert_refused(lambda x, rois: torch.ops.torchvision.roi_pool(x, rois, 1.0, 2, 2)[1], (x, rois), match="maxima")


@pytest.mark.parametrize(
    ("options", "offset_groups", "masked"),
    [
        ({"kernel_size": 3, "padding": 1}, 1, True),
        ({"kernel_size": 1, "bias": False}, 2, False),
        ({"kernel_size": (3, 2), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 2), "groups": 2}, 3, True),
    ],
)
@pytest.mark.parametrize("opset", [9, 11, 19])
def test_deform_conv2d(opset, options, offset_groups, masked):
    layer = ops.DeformConv2d(6, 4, **options)

    def example(batch, height, width, change=lambda offset: offset):
        x = torch.randn(batch, 6, height, width)
        size = torch.nn.Conv2d(6, 4, **options)(x).shape[2:]
        taps = offset_groups * math.prod(layer.kernel_size)
        offset, mask = randn((batch, 2 * taps, *size), (batch, taps, *size))
        return (x, change(offset * 3), mask)[: 2 + masked]

    def rarely(value):
        return lambda offset: offset.where(torch.rand_like(offset) < 0.99, value)

    others = [example(1, 5, 9, change) for change in (torch.round, rarely(1e30), rarely(-math.inf))]
    x, *rest = example(1, 6, 6, torch.round)
    others.append((rarely(math.inf)(x), *rest))
    assert_matches_eager(layer, example(2, 7, 6), example(3, 3, 3), example(0, 4, 4), *others, opset=opset)


def test_a_private_function_that_is_gone_stops_only_the_models_that_need_it(monkeypatch):
    from torchvision.models.detection import transform

    monkeypatch.delattr(transform, "_resize_image_and_masks")
    resize, image = transform.GeneralizedRCNNTransform(4, 8, [0], [1]), torch.rand(1, 5, 5)
    with pytest.raises(UnsatisfiedDependencyError, match=r"^torchvision .* lacks a name .*_resize_image_and_masks.$"):
        export(lambda x: resize([x])[0].tensors, image)
    export(torch.relu, image)


def test_box_iou():
    assert_matches_eager(ops.box_iou, *[(whole_boxes(n), whole_boxes(m)) for n, m in ((3, 4), (7, 1), (0, 2))])
