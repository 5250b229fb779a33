"""Variance and standard deviation."""

import functools
from typing import Any

from torch_onnx_legacy.rewrites.algorithms.accumulation import reduced_axes, reduced_count
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype

from .sums_and_extremes import Axes, mean, sum_


def _spread(
    name: str, g: GraphContext, x: Value, axes: Axes = None, correction: Any = None, keepdim: bool = False
) -> Any:
    axes = reduced_axes(x, g.require_constant(axes))
    wide = g.cast(x, compute_dtype(x.dtype))
    centre = mean(g, wide, axes, True)
    deviations = wide - centre
    if correction == 0:
        spread = mean(g, deviations * deviations, axes, keepdim)
    else:
        count = g.tensor(reduced_count(x, axes), wide.dtype)
        freedom = count - g.tensor(1 if correction is None else correction, wide.dtype)
        freedom = freedom if g.options.assume_finite else g.op("Relu", freedom)  # Too few elements give infinity.
        spread = sum_(g, deviations * deviations, axes, keepdim) / freedom
    spread = g.cast(g.op("Sqrt", spread) if name.startswith("std") else spread, x.dtype)
    if not name.endswith("_mean"):
        return spread
    return spread, g.cast(centre if keepdim else g.squeeze(centre, axes), x.dtype)


def _spread_of_all(name: str, g: GraphContext, x: Value, unbiased: bool = True) -> Any:
    return _spread(name, g, x, None, unbiased)


for _name in ("var", "std", "var_mean", "std_mean"):
    symbolic(f"aten::{_name}")(functools.partial(_spread, _name))
    symbolic(f"aten::{_name}.default")(functools.partial(_spread_of_all, _name))
