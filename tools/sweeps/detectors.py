"""Exports torchvision's detectors, traced and scripted, and compares each file with eager PyTorch.

    python -m tools.sweeps.detectors [--only NAME] [--opset N]

Each is exported on one image, with dynamic height and width, and then runs on an image of another size and on one
in which it detects nothing. The weights are random. It needs torchvision.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

import torch_onnx_legacy
from torch_onnx_legacy.signature.structure import flatten

_UNTRAINED: dict[str, Any] = {"weights": None, "weights_backbone": None, "num_classes": 4}
_SMALL = {**_UNTRAINED, "min_size": 128, "max_size": 192}
_FEW_REGIONS = {**_SMALL, "rpn_pre_nms_top_n_test": 50, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 6}
DETECTORS: dict[str, Callable[[], nn.Module]] = {
    "faster_rcnn": lambda: detection.fasterrcnn_resnet50_fpn(**_FEW_REGIONS),
    "mask_rcnn": lambda: detection.maskrcnn_resnet50_fpn(**_FEW_REGIONS),
    "retinanet": lambda: detection.retinanet_resnet50_fpn(**_SMALL, detections_per_img=6),
    "ssdlite": lambda: detection.ssdlite320_mobilenet_v3_large(**_UNTRAINED, detections_per_img=6),
}


def images() -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {
        "example": torch.rand(3, 120, 160, generator=generator),
        "second size": torch.rand(3, 210, 130, generator=generator),
        "blank": torch.full((3, 100, 140), 0.45),
    }


def prepared(model: nn.Module) -> nn.Module:
    """Make random weights give scores that follow the image, and set a threshold that a blank one misses."""
    torch.manual_seed(0)
    given = images()
    norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bn3.weight"):  # Undamped, a random ResNet's own float32 rounding moves a box by 0.03.
                parameter.fill_(0.1)
            elif name.startswith("head.classification_head.c") and parameter.dim() == 4:
                parameter.mul_(3)  # RetinaNet's scores would be so alike that rounding decides their order.
        for norm in norms:
            norm.train().momentum = 1.0
        model([given["example"], given["second size"]])
        for norm in norms:
            norm.eval()
        owner: Any = getattr(model, "roi_heads", model)
        owner.score_thresh = 0.0
        best = {name: float(model([image])[0]["scores"].max()) for name, image in given.items()}
    blank = best.pop("blank")
    assert blank < min(best.values()), f"no threshold tells the blank image ({blank}) from the others ({best})"
    owner.score_thresh = (blank + min(best.values())) / 2
    return model


def check(model: nn.Module, is_scripted: bool, opset: int) -> dict[str, int]:
    """Raises if the file differs from the model. Returns the number of detections in each image."""
    given, counts = images(), {}
    for pooler in (module for module in model.modules() if isinstance(module, MultiScaleRoIAlign)):
        pooler.scales = pooler.map_levels = None  # As before its first call.
    subject = torch.jit._script.script(model) if is_scripted else model
    axes = {"image": {1: "height", 2: "width"}}
    program = torch_onnx_legacy.export(
        subject, ([given["example"]],), opset_version=opset, input_names=["image"], dynamic_axes=axes
    )
    for name, image in given.items():
        with torch.no_grad():
            expected = flatten(subject([image]))[0]
        torch.testing.assert_close(flatten(program([image]))[0], expected, rtol=1e-4, atol=1e-3)
        counts[name] = len(expected[0])
    assert counts["example"] and counts["second size"] and not counts["blank"], counts
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="part of a name, such as 'mask' or 'ssdlite scripted'")
    parser.add_argument("--opset", type=int, default=11)
    flags, failures = parser.parse_args(), 0
    warnings.filterwarnings("ignore", message=".*(torch.jit|in scripting)")
    warnings.filterwarnings("once", category=torch_onnx_legacy.ExportWarning)
    for name, make in DETECTORS.items():
        ways = [way for way in ("traced", "scripted") if flags.only in f"{name} {way}"]
        torch.manual_seed(0)
        model = prepared(make()) if ways else nn.Module()
        for way in ways:
            start = time.perf_counter()
            try:
                outcome = f"matches, with the detections {check(model, way == 'scripted', flags.opset)}"
            except (AssertionError, torch_onnx_legacy.ExportError) as error:
                outcome, failures = f"FAILS: {error}", failures + 1
            print(f"{name} {way} ({time.perf_counter() - start:.0f} s) {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
