"""The scale and zero point of a quantized tensor."""

import dataclasses

import torch

from torch_onnx_legacy import releases


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Scalars, or vectors along `axis`."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    axis: int | None = None

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int) -> "Grid":
        return cls(torch.tensor(scale, dtype=torch.float32, device="cpu"), torch.tensor(zero_point, device="cpu"))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Grid":
        if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            return cls.per_tensor(tensor.q_scale(), tensor.q_zero_point())
        scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return cls(scale.float().cpu(), zero_point.cpu(), tensor.q_per_channel_axis())

    def apply(self, integers: torch.Tensor) -> torch.Tensor:
        """The quantized tensor with these integers."""
        return releases.quantized(integers, self.scale, self.zero_point, self.axis)

    def is_same(self, other: "Grid") -> bool:
        mine, theirs = ((grid.scale.tolist(), grid.zero_point.tolist(), grid.axis) for grid in (self, other))
        return mine == theirs
