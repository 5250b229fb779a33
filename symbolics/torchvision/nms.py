"""torchvision's non-maximum suppression."""

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, refuse, symbolic


@symbolic("torchvision::nms", since=10)
@parse_args("v", "v", "f")
def nms(g: GraphContext, boxes: Value, scores: Value, iou_threshold: float) -> Value:
    """Needs float32 boxes and a fixed threshold that is not negative."""
    if boxes.dtype != torch.float32:
        refuse("ONNX compares boxes in float32 only. Pass boxes.float() and scores.float().")
    if not iou_threshold >= 0:
        refuse("ONNX has no negative IoU threshold. Pass 0 to suppress every overlap.")
    # ONNX leaves the order of tied and NaN scores open, so it gets the boxes sorted, with their places as scores.
    order = g.call("aten::sort", scores, 0, True)[1]
    places = -g.cast(g.arange(order.shape[0]), torch.float32)
    selected = g.op(
        "NonMaxSuppression",
        g.unsqueeze(g.op("Gather", _without_inverted(g, boxes), order), [0]),
        g.unsqueeze(places, [0, 1]),
        [torch.iinfo(torch.int32).max],
        [_rounded_down(min(iou_threshold, 1.0))],
    )
    return g.op("Gather", order, g.gather(g.assume_shape(selected, [None, 3]), 1, 2))


def _without_inverted(g: GraphContext, boxes: Value) -> Value:
    """A box whose corners are swapped overlaps nothing, but ONNX would swap them back. It becomes a point."""
    left, top, right, bottom = g.split(boxes, [1] * 4, 1)
    return g.op("Where", (left < right) & (top < bottom), boxes, 0)


def _rounded_down(threshold: float) -> float:
    """The float32 that an IoU exceeds exactly when it exceeds the float64 `threshold`, as torchvision asks."""
    nearest = torch.tensor(threshold, dtype=torch.float32)
    return (nearest if nearest.item() <= threshold else nearest.nextafter(torch.zeros_like(nearest))).item()
