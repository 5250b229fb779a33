"""What the complex operators share: promotion, and algebra on operands that may be real or complex."""

from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.parts import Operand, as_complex
from torch_onnx_legacy.lowering.compound import Complex
from torch_onnx_legacy.lowering.promotion import Promotion, result_type
from torch_onnx_legacy.symbolic_helper import GraphContext
from torch_onnx_legacy.tensors.dtypes import real_dtype


def with_precision(g: Builder, x: Any, dtype: torch.dtype) -> Operand:
    """A tensor or a number, with parts of the real `dtype`."""
    if isinstance(x, (Complex, complex)):
        return Complex(g.cast(x.real, dtype), g.cast(x.imag, dtype))
    return g.cast(x, dtype)


def convert(g: GraphContext, x: Any, dtype: torch.dtype) -> Operand:
    """PyTorch's cast, to or from a complex dtype."""
    if dtype.is_complex:
        return as_complex(g, with_precision(g, x, real_dtype(dtype)))
    if dtype == torch.bool and isinstance(x, Complex):
        return g.cast(x.real, dtype) | g.cast(x.imag, dtype)
    return g.cast(x.real if isinstance(x, (Complex, complex)) else x, dtype)


class _SamePrecision(Promotion):
    def apply(self, g: Builder, args: list[Any]) -> tuple[list[Any], None]:
        chosen = [args[position] for position in self.positions if position < len(args)]
        operands = [item for arg in chosen for item in (arg if isinstance(arg, list) else [arg])]
        dtype = _precision([x for x in operands if x is not None])

        def converted(arg: Any) -> Any:
            if isinstance(arg, list):
                return [converted(item) for item in arg]
            return None if arg is None else with_precision(g, arg, dtype)

        return [converted(arg) if position in self.positions else arg for position, arg in enumerate(args)], None


def _precision(operands: list[Any]) -> torch.dtype:
    """The parts promote as real tensors do."""
    return result_type([1.0, *(x.real if isinstance(x, (Complex, complex)) else x for x in operands)])


def same_precision(*positions: int) -> Promotion:
    """The arguments at these positions become operands with the precision of PyTorch's complex result."""
    return _SamePrecision(positions)
