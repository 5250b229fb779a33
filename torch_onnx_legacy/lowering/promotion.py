"""PyTorch's type promotion, applied to an operator's arguments before its symbolic sees them."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Value, python_type
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION

_FULL_PRECISION = {torch.float32, torch.float64}


def result_type(operands: Iterable[Any]) -> torch.dtype:
    """`torch.result_type`: 0-d tensors, and then numbers, count only where they are of a higher kind."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    numbers = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    for operand in operands:
        if isinstance(operand, SCALAR_TYPES):
            tiers[2].append(numbers[python_type(operand)])
        elif operand is not None:
            tiers[operand.has_rank and operand.rank == 0].append(operand.dtype)
    leaders = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return functools.reduce(_combine, reversed(leaders))


def _combine(weak: torch.dtype, strong: torch.dtype) -> torch.dtype:
    return torch.promote_types(strong, weak) if _kind(weak) > _kind(strong) else strong


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


class Promotion(NamedTuple):
    """Turns the arguments at `positions`, and the items of lists there, into tensors of their common dtype."""

    positions: tuple[int, ...]
    to_float: bool = False
    wide_numbers: bool = False
    """With half precision, PyTorch keeps a Python number in float32, where 1e5 and 1e-8 still exist."""
    wide: bool = False
    """Half precision is computed in float32 and rounded once, for a symbolic of several steps and one result."""

    def apply(self, g: Builder, args: list[Any]) -> tuple[list[Any], torch.dtype | None]:
        """The new arguments, and the dtype to cast the result to if they are wider than it."""
        chosen = [args[position] for position in self.positions if position < len(args)]
        operands = [item for arg in chosen for item in (arg if isinstance(arg, list) else [arg])]
        dtypes = {item.dtype if type(item) is Value else None for item in operands}
        if len(dtypes) == 1 and dtypes <= _FULL_PRECISION:
            return args, None
        dtype = result_type(operands)
        if self.to_float and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        narrow = None
        if dtype in HALF_PRECISION and (
            self.wide or (self.wide_numbers and not all(_fits(item, dtype) for item in operands))
        ):
            narrow, dtype = dtype, torch.float32

        def convert(arg: Any) -> Any:
            if isinstance(arg, list):
                return [convert(item) for item in arg]
            return None if arg is None else g.cast(arg, dtype)

        return [convert(arg) if position in self.positions else arg for position, arg in enumerate(args)], narrow


def _fits(operand: Any, dtype: torch.dtype) -> bool:
    if isinstance(operand, (int, float)):
        return operand == 0 or torch.finfo(dtype).tiny <= abs(operand) <= torch.finfo(dtype).max
    return isinstance(operand, Value) and (operand.dtype == dtype or operand.rank > 0)


def common(*positions: int, wide_numbers: bool = False, wide: bool = False) -> Promotion:
    """The arguments at these positions get their common dtype, as for `torch.add`."""
    return Promotion(positions, wide_numbers=wide_numbers, wide=wide)


def floating(*positions: int, wide_numbers: bool = False, wide: bool = False) -> Promotion:
    """The same, but integers and bools become the default float type, as for `torch.sin` and `torch.div`."""
    return Promotion(positions, to_float=True, wide_numbers=wide_numbers, wide=wide)
