"""Makes an input of another size that a model is likely to accept, out of the example."""

from collections.abc import Mapping

import torch

from torch_onnx_legacy.tensors.comparison import is_continuous
from torch_onnx_legacy.tensors.edges import from_edge, to_edge
from torch_onnx_legacy.tensors.quantization import Grid


def resized(
    example: torch.Tensor, sizes: Mapping[int, int], generator: torch.Generator, mixes: bool = True
) -> torch.Tensor:
    """Stretches the example, so that indices stay in range, sorted ones sorted, and masks masks."""
    original = x = to_edge(example.detach()).cpu()
    if x.numel() == 0:
        shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
        x = (torch.rand(shape, generator=generator, device="cpu") * x.is_floating_point()).to(x.dtype)
    else:
        for axis, size in sizes.items():
            x = x[(slice(None),) * axis + (torch.arange(size, device="cpu") * x.shape[axis] // size,)]
        if mixes and is_continuous(original):
            # Repeated rows would tie in a sort, and hide a mix-up of rows. This stays within the example's range.
            others = original.flatten()[torch.randint(original.numel(), x.shape, generator=generator, device="cpu")]
            first, second = torch.rand((2, *x.shape), generator=generator, device="cpu").to(x.dtype)
            x = torch.lerp(x, torch.lerp(others, original.mean(), first / 2), second / 4)
    grid = Grid.of(example) if example.is_quantized else None
    return from_edge(x.contiguous(), example.is_complex(), grid).to(example.device)
