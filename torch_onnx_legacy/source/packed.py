"""A quantized layer's packed parameters, as an argument in the source graph."""

import dataclasses
from typing import Any

import torch


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """Those of one linear or convolutional layer."""

    name: str
    """The module's dotted path and a dot, or whatever else goes before `weight` and `bias` in their names."""
    weight: torch.Tensor
    """Quantized, or float for a layer that keeps float16 weights."""
    bias: torch.Tensor | None = None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    transpose: bool = False
    reduce_range: bool = False
    """For the two layers of a recurrent cell, whose operator has no such argument."""
    original: Any = None
    """The object that PyTorch's operator takes. The layers of a recurrent cell both have the cell's."""
