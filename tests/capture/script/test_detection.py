"""Tiny members of torchvision's detector families. `tools/sweeps/detectors.py` runs the real ones."""

import pytest
import torch
from torch import nn

from tests.capture.script.support import script
from tests.harness import assert_matches_eager

detection = pytest.importorskip("torchvision.models.detection")
pytestmark = pytest.mark.filterwarnings("ignore:RCNN always returns")


def backbone():
    """Without a bias, and with images left unnormalized, a black one has no features at all."""
    network = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8, bias=False), nn.ReLU())
    network.out_channels = 8
    return network


COMMON = {"num_classes": 3, "min_size": 50, "max_size": 90, "image_mean": [0.0] * 3, "image_std": [0.01] * 3}


def anchors():
    return detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))


def mask_rcnn():
    ops = pytest.importorskip("torchvision.ops")
    return detection.MaskRCNN(
        backbone(),
        **COMMON | {"num_classes": None},
        rpn_anchor_generator=anchors(),
        rpn_score_thresh=0.501,  # A black image's proposals all have 0.5.
        rpn_post_nms_top_n_test=5,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(32, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
        mask_roi_pool=ops.MultiScaleRoIAlign(["0"], 3, 2),
        mask_head=nn.Conv2d(8, 4, 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(4, 4, 3),
    )


def retinanet():
    model = detection.RetinaNet(
        backbone(), **COMMON, anchor_generator=anchors(), score_thresh=0.015, detections_per_img=5
    )
    for parameter in model.head.classification_head.parameters():
        if parameter.dim() == 4:
            nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize("is_scripted", [False, True])
@pytest.mark.parametrize("make", [mask_rcnn, retinanet])
def test_a_detector_holds_for_another_size_and_for_no_detections(make, is_scripted):
    model = make().eval()
    images = [[torch.rand(3, 41, 57)], [torch.rand(3, 83, 47)], [torch.zeros(3, 30, 30)]]
    assert_matches_eager(script(model) if is_scripted else model, *((x,) for x in images), atol=1e-4)
    assert [len(model(x)[0]["scores"]) > 0 for x in images] == [True, True, False]
