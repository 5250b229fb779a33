"""Changes to PyTorch's layers during a trace, where their own code would freeze a size or a value of the example."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torch_onnx_legacy.capture.isolation.patching import Substitute, replace_body, set_attribute
from torch_onnx_legacy.capture.recording.intercepts import forgiving
from torch_onnx_legacy.capture.recording.recorder import active
from torch_onnx_legacy.capture.turning import PER_HEAD
from torch_onnx_legacy.source.graph import Frozen

# The parameters of each convolution function, in their order.
_CONVOLUTIONS = {
    "conv{}d": ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    "conv_transpose{}d": ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
}
_CONVOLUTION_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}


def patch_layers(undo: ExitStack) -> None:
    replace_body(undo, F.interpolate, _interpolate)
    replace_body(undo, F.affine_grid, _affine_grid)
    replace_body(undo, torch.einsum, _einsum)
    for count in (2, 3):
        for name in (f"adaptive_avg_pool{count}d", f"adaptive_max_pool{count}d_with_indices"):
            replace_body(undo, getattr(F, name), functools.partial(_adaptive_pool, count))
    for layer in (nn.RNNBase, nn.LSTM):
        replace_body(undo, layer.check_forward_args, _only_checks)
    replace_body(undo, nn.utils.rnn.pack_sequence, _pack_sequence)
    # The argument parser reads the length as a number, and then traces it after all.
    replace_body(undo, nn.utils.rnn.pad_packed_sequence, functools.partial(forgiving, Frozen.NUMBER))
    replace_body(undo, F.multi_head_attention_forward, _multi_head_attention)
    set_attribute(undo, torch, "gradient", functools.partial(_gradient, torch.gradient))
    for pattern, parameters in _CONVOLUTIONS.items():
        for name in map(pattern.format, (1, 2, 3)):
            for owner in (F, torch):
                set_attribute(undo, owner, name, Substitute.of(_convolution, getattr(owner, name), parameters))


def _convolution(original: Callable[..., Any], parameters: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    """The tracer records only the inner `_convolution`, by which time traced sizes have become plain numbers."""
    given = {"bias": None, "groups": 1, **_CONVOLUTION_DEFAULTS, **dict(zip(parameters, args)), **kwargs}
    lists = [[*x] if isinstance(x := given[name], (list, tuple)) else [x] for name in _CONVOLUTION_DEFAULTS]
    numbers = [given["groups"], *(number for own in lists for number in own)]
    if not active() or not any(isinstance(number, torch.Tensor) for number in numbers):
        return original(*args, **kwargs)
    x, weight = given["input"], given["weight"]
    stride, padding, dilation, extra = (own * (weight.dim() - 2) if len(own) == 1 else own for own in lists)
    if isinstance(given["padding"], str):
        totals = [(weight.size(axis) - 1) * gap * (padding[0] == "same") for axis, gap in enumerate(dilation, 2)]
        x = F.pad(x, [amount for total in totals[::-1] for amount in (total // 2, total - total // 2)])
        padding = [0] * len(totals)
    settings = stride, padding, dilation, "output_padding" in parameters, extra, given["groups"]
    is_batched = x.dim() == weight.dim()
    result = torch._convolution(
        x if is_batched else x[None], weight, given["bias"], *settings, False, False, True, True
    )
    return result if is_batched else result.squeeze(0)


def _multi_head_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It lays out a mask for each head in one of two ways, by whether batch times heads is 1 on the example.

    Here it always takes the general one.
    """
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    mask = given.get("attn_mask")
    is_per_head = given.get("key_padding_mask") is not None or (mask is not None and mask.dim() == 3)
    if not active() or not is_per_head:
        return original(*args, **kwargs)

    names = {**original.__globals__, "__name__": PER_HEAD}
    general = types.FunctionType(original.__code__, names, argdefs=original.__defaults__)
    return forgiving(Frozen.BRANCH, general, *args, **kwargs)


def _interpolate(
    original: Callable[..., Any],
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """While tracing, `F.interpolate` works out a size from a scale in float32, and eager code does so in float64."""
    recorder = active()
    if recorder and size is None and scale_factor is not None and (recompute_scale_factor or mode == "area"):
        scales = scale_factor if isinstance(scale_factor, (list, tuple)) else [scale_factor] * (input.dim() - 2)
        sizes = [input.size(axis) * scale for axis, scale in enumerate(scales, 2)]
        trunc = functools.partial(recorder.compute, "trunc", frame=sys._getframe())
        size = [length.long() if recorder.number(length) is None else trunc(length) for length in sizes]
        scale_factor = recompute_scale_factor = None
    elif recorder and scale_factor is not None:  # The operator takes no traced factor. Reading one warns if need be.
        scale_factor = [*map(float, scale_factor)] if isinstance(scale_factor, (list, tuple)) else float(scale_factor)
    return original(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)


def _adaptive_pool(
    count: int, original: Callable[..., Any], input: torch.Tensor, output_size: Any, *args: Any, **kwargs: Any
) -> Any:
    """They take a traced size, which is a tensor, for a list."""
    is_traced = active() and isinstance(output_size, torch.Tensor) and not output_size.dim()
    return original(input, [output_size] * count if is_traced else output_size, *args, **kwargs)


def _only_checks(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Run a function for the errors that it raises. What it reads of the example decides nothing in the graph."""
    with recorder.paused() if (recorder := active()) else nullcontext():
        original(*args, **kwargs)


def _affine_grid(
    original: Callable[..., Any], theta: torch.Tensor, size: Any, align_corners: bool | None = None
) -> torch.Tensor:
    """`F.affine_grid` branches on the smallest size, only to warn or raise."""
    if not active():
        return original(theta, size, align_corners)
    _only_checks(lambda: original(theta, [int(length) for length in size], align_corners))
    return torch.affine_grid_generator(theta, size, bool(align_corners))


def _einsum(original: Callable[..., Any], *args: Any) -> torch.Tensor:
    """With opt_einsum installed, `torch.einsum` reads sizes to order the products, which lowering does by itself."""
    if active() and len(args) > 1 and isinstance(args[0], str):
        operands = args[1] if len(args) == 2 and isinstance(args[1], (list, tuple)) else args[1:]
        return torch._VF.einsum(args[0], operands)  # type: ignore[attr-defined]
    return original(*args)


def _gradient(original: Callable[..., Any], input: torch.Tensor, **options: Any) -> tuple[torch.Tensor, ...]:
    """The tracer cannot record a list of spacings that are numbers, so each axis gets a call of its own."""
    spacing, dim = options.get("spacing"), options.get("dim")
    if not active() or not isinstance(spacing, (list, tuple)) or all(isinstance(s, torch.Tensor) for s in spacing):
        return original(input, **options)
    _only_checks(original, input, **options)
    axes = range(input.dim()) if dim is None else dim if isinstance(dim, (list, tuple)) else [dim]
    return tuple(original(input, **{**options, "spacing": step, "dim": axis})[0] for axis, step in zip(axes, spacing))


def _pack_sequence(original: Callable[..., Any], sequences: list[torch.Tensor], enforce_sorted: bool = True) -> Any:
    """`pack_sequence` would turn the lengths into a constant."""
    if not active():
        return original(sequences, enforce_sorted)
    lengths = torch.stack([torch.full((), sequence.size(0), dtype=torch.int64) for sequence in sequences])
    padded = nn.utils.rnn.pad_sequence(sequences)
    return nn.utils.rnn.pack_padded_sequence(padded, lengths, enforce_sorted=enforce_sorted)
