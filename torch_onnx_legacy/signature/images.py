"""`image_inputs`: inputs that the file takes as a camera or a decoder gives them, and normalizes itself."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.errors import InvalidArgumentError

_KEYS = ("uint8", "channels_last", "bgr", "mean", "std", "scale")


class Image(NamedTuple):
    """The model gets `(pixels * scale - mean) / std`, which is `(pixels - offset) * gain`, with its channels first."""

    dtype: torch.dtype
    """The model's."""
    rank: int
    uint8: bool
    channels_last: bool
    bgr: bool
    offset: tuple[float, ...]
    gain: tuple[float, ...]
    """Like `offset`, for each channel in the file's order."""

    @property
    def order(self) -> list[int]:
        """For each axis of the file's input, the model's."""
        *batch, channels, height, width = range(self.rank)
        return [*batch, height, width, channels] if self.channels_last else [*batch, channels, height, width]

    @property
    def inverse(self) -> list[int]:
        return [self.order.index(axis) for axis in range(self.rank)]

    def checked(self, name: str, x: Any) -> torch.Tensor:
        if not (
            torch.is_tensor(x) and x.dtype == self.dtype and x.dim() == self.rank and x.shape[-3] == len(self.gain)
        ):
            raise InvalidArgumentError(f"An example for the image {name!r} is what the model takes, and not the file.")
        return x

    def pixels(self, x: torch.Tensor) -> torch.Tensor:
        """The file's input that comes nearest to the model's input `x`."""
        offset, gain = self._tensors(x.device)
        x = (x.flip(-3) if self.bgr else x).detach().double() / gain + offset
        x = x.round().clamp(0, 255).to(torch.uint8) if self.uint8 else x.to(self.dtype)
        return x.permute(self.order).contiguous()

    def normalized(self, pixels: torch.Tensor) -> torch.Tensor:
        offset, gain = self._tensors(pixels.device)
        x = ((pixels.permute(self.inverse).double() - offset) * gain).to(self.dtype)
        return (x.flip(-3) if self.bgr else x).contiguous()

    def _tensors(self, device: torch.device) -> list[torch.Tensor]:
        return [torch.tensor(x, dtype=torch.float64, device=device).view(-1, 1, 1) for x in (self.offset, self.gain)]


def checked_images(given: Any, names: Sequence[str], leaves: Sequence[Any]) -> dict[int, Image]:
    """By the inputs' positions."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(form, Mapping) for form in given.values()):
        example = {"x": {"uint8": True, "channels_last": True}}
        raise InvalidArgumentError(f"image_inputs must be a dict such as {example}, not {given!r}.")
    images = {}
    for name, form in given.items():
        if name not in names:
            raise InvalidArgumentError(f"image_inputs names {name!r}, which is no input. They are {list(names)}.")
        try:
            if unknown := [key for key in form if key not in _KEYS]:
                raise ValueError(f"{unknown[0]!r} is none of {', '.join(_KEYS)}.")
            images[names.index(name)] = _image(leaves[names.index(name)], **form)
        except ValueError as error:
            raise InvalidArgumentError(f"image_inputs[{name!r}]: {error}") from None
    return images


def _image(
    x: Any,
    uint8: Any = False,
    channels_last: Any = False,
    bgr: Any = False,
    mean: Any = 0,
    std: Any = 1,
    scale: Any = None,
) -> Image:
    if not torch.is_tensor(x) or not x.is_floating_point() or x.dim() not in (3, 4):
        found = f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else repr(x)
        raise ValueError(f"the example must be what the model takes, floats [N, C, H, W] or [C, H, W], not {found}.")
    if not all(isinstance(flag, bool) for flag in (uint8, channels_last, bgr)):
        raise ValueError("uint8, channels_last and bgr are True or False.")
    if bgr and x.shape[-3] != 3:
        raise ValueError(f"bgr needs 3 channels, and the example has {x.shape[-3]}.")
    scale = (1 / 255 if uint8 else 1) if scale is None else scale
    given = {"mean": mean, "std": std, "scale": scale}
    means, stds, scales = (_per_channel(key, value, x.shape[-3])[:: -1 if bgr else 1] for key, value in given.items())
    if 0 in stds or 0 in scales:
        raise ValueError("std and scale must not be 0.")
    offset, gain = (tuple(a / b for a, b in zip(*pair)) for pair in ((means, scales), (scales, stds)))
    return Image(x.dtype, x.dim(), uint8, channels_last, bgr, offset, gain)


def _is_finite(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool) and math.isfinite(x)


def _per_channel(key: str, value: Any, channels: int) -> list[float]:
    items = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
    items = list(items) if isinstance(items, (list, tuple)) else [items]
    if len(items) not in (1, channels) or not all(map(_is_finite, items)):
        raise ValueError(f"{key} must be a finite number, or one for each of the {channels} channels, not {value!r}.")
    return [float(x) for x in items] * (channels // len(items))
