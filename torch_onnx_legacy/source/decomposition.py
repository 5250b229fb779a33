"""How lowering asks capture for an operator's definition in terms of other operators."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.source.graph import Graph, Operator


@dataclasses.dataclass(frozen=True)
class FreeInt:
    """An integer that is known only at run time. Those with one `number` are equal."""

    number: int
    example: int


@dataclasses.dataclass(frozen=True)
class FreeTensor:
    dtype: torch.dtype
    shape: tuple[int | FreeInt, ...]


class NeedsStaticSizes(Exception):
    """The definition would hold only for some values of these integers."""

    def __init__(self, numbers: set[int]) -> None:
        self.numbers = numbers


Decompose = Callable[[Operator, tuple[Any, ...]], Graph | None]
"""Takes the arguments with lists as tuples. The pure graph has an input for each free argument, in their order."""
