"""Builds the nodes that turn an image input into what the model takes. `passes/fold_images.py` folds them away."""

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.passes.fold_images import note_step
from torch_onnx_legacy.signature.images import Image
from torch_onnx_legacy.source.graph import Scope


def normalized(g: Builder, pixels: Value, image: Image) -> Value:
    """In this order, a padded convolution can take in all but the subtraction."""
    outer, g.scope = g.scope, Scope("pixels")  # So that the model's own nodes keep their names.
    x = g.transpose(g.cast(pixels, image.dtype), image.inverse)
    for op_type, numbers, neutral in (("Sub", image.offset, 0), ("Mul", image.gain, 1)):
        if set(numbers) != {neutral}:
            exact = torch.tensor(numbers, dtype=torch.float64).view(*[1] * (image.rank - 3), -1, 1, 1)
            x, before = g.op(op_type, x, g.constant(exact if len(set(numbers)) > 1 else numbers[0], x.dtype)), x
            note_step(g.handle(x), op_type, g.handle(before), exact.flatten())
    if image.bgr:
        x, before = g.gather(x, -3, [2, 1, 0]), x
        note_step(g.handle(x), "Gather", g.handle(before), torch.tensor([2, 1, 0]))
    g.scope = outer
    return x
