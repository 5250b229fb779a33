"""Works out the strides of a `torch.cond`'s result. Torch's own rule fails unless they are products of the sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from torch_onnx_legacy.capture.fx.example_sizes import Examples


def merged_results(original: Callable[..., Any], a: Any, b: Any, mode: Any) -> Any:
    """One result from those of the two branches. Torch's rule still merges each pair of sizes."""
    order = _dense_order(a)
    if order is None or order != _dense_order(b) or a.dtype != b.dtype:
        return original(a, b, mode)
    with mode:
        rows = [original(a.new_empty(x), b.new_empty(y), mode) for x, y in zip(a.shape, b.shape)]
        return torch.empty_permuted([row.shape[0] for row in rows], order, dtype=a.dtype, device=a.device)


def _dense_order(x: Any) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, if the tensor has no gaps on the example."""
    if not isinstance(x, FakeTensor) or (hint := Examples().var(x).hint) is None or len(hint.strides) != x.dim():
        return None
    example = torch.empty_strided(hint.sizes, hint.strides, device="meta")
    by_stride = sorted(range(x.dim()), key=lambda axis: -hint.strides[axis])
    return next((order for order in (sorted(by_stride), by_stride) if example.permute(order).is_contiguous()), None)
