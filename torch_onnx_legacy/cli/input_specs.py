"""Reads `--input` and `--image-input`, without torch, so that a mistake is told at once."""

import dataclasses
import difflib
import math
import re
from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.errors import InvalidArgumentError

_DTYPES = "float32 float16 bfloat16 float64 int64 int32 int16 int8 uint8 bool complex64 complex128".split()
_ALIASES = {"float": "float32", "half": "float16", "double": "float64", "long": "int64"}
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_SPEC = re.compile(
    r"(?:(?P<name>[^\[\]]+):)?\s*(?P<dtype>[\w.]+)\s*(?:\[(?P<sizes>[^\[\]]*)\])?\s*(?:=(?P<values>.+))?"
)
_SIZE = re.compile(r"(?:(?P<label>[^=]*[^=\s])\s*=\s*)?(?P<size>[0-9]{1,18})")
_FORM = "The form is NAME:DTYPE[SIZES], as in x:float32[batch=2,3,224,224]."
Number = bool | int | float


@dataclasses.dataclass(frozen=True)
class InputSpec:
    name: str | None
    dtype: str
    sizes: tuple[int, ...] | None
    """None for a Python number."""
    labels: dict[int, str]
    values: tuple[Number, Number] | None
    """The least and the greatest."""


def parse_inputs(texts: Sequence[str]) -> list[InputSpec]:
    specs: list[InputSpec] = []
    sizes: dict[str, int] = {}
    for text in texts:
        try:
            spec = _parse(text.strip())
            if spec.name and any(spec.name == other.name for other in specs):
                raise ValueError(f"the name {spec.name!r} is given twice.")
            for axis, size in enumerate(spec.sizes or ()):
                if (label := spec.labels.get(axis)) and sizes.setdefault(label, size) != size:
                    raise ValueError(f"the axis {label!r} is both {sizes[label]} and {size}.")
        except ValueError as error:
            raise InvalidArgumentError(f"--input {text!r}: {error}") from None
        specs.append(spec)
    return specs


def parse_images(texts: Sequence[str]) -> dict[str, dict[str, Any]]:
    """As `export` takes them, which checks the keys. A number without a key goes on with the list before it."""
    images: dict[str, dict[str, Any]] = {}
    for text in texts:
        name, _, items = text.rpartition(":")
        form: dict[str, Any] = {}
        try:
            if not name or images.setdefault(name, form) is not form:
                raise ValueError("each input is named once, as in x:uint8,channels_last,mean=0.5,0.4,0.3,std=0.2.")
            for item in re.split(r",(?=\s*[A-Za-z])", items):
                key, equals, numbers = item.strip().partition("=")
                form[key.replace("-", "_")] = [_number(x, "float") for x in numbers.split(",")] if equals else True
        except ValueError as error:
            raise InvalidArgumentError(f"--image-input {text!r}: {error}") from None
    return images


def _parse(text: str) -> InputSpec:
    if (match := _SPEC.fullmatch(text)) is None:
        raise ValueError(f"it is malformed. {_FORM}")
    name, dtype = (match["name"] or "").strip() or None, match["dtype"].lower().removeprefix("torch.")
    if match["sizes"] is None:
        if dtype not in ("int", "float", "bool") or match["values"] is None:
            raise ValueError(f"it has no sizes. {_FORM}")
        return InputSpec(name, dtype, None, {}, (value := _number(match["values"], dtype), value))
    if (dtype := _ALIASES.get(dtype, dtype)) not in _DTYPES:
        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(dtype, _DTYPES, n=1))
        raise ValueError(f"{dtype!r} is none of {', '.join(_DTYPES)}.{guess}")
    sizes, labels = [], {}
    for axis, item in enumerate(match["sizes"].split(",") if match["sizes"].strip() else ()):
        if (found := _SIZE.fullmatch(item.strip())) is None:
            raise ValueError(f"{item.strip()!r} is not a size. Write 3, or batch=3 for a dynamic axis.")
        sizes.append(int(found["size"]))
        labels.update({axis: found["label"]} if found["label"] else {})
    return InputSpec(name, dtype, tuple(sizes), labels, _range(match["values"], dtype) if match["values"] else None)


def _range(text: str, dtype: str) -> tuple[Number, Number]:
    low, dots, high = text.partition("..")
    least, greatest = _number(low, dtype), _number(high if dots else low, dtype)
    if least > greatest:
        raise ValueError(f"the range {text} is empty.")
    return least, greatest


def _number(text: str, dtype: str) -> Number:
    try:
        value = _TRUTHS[text.strip().lower()] if dtype == "bool" else int(text) if "int" in dtype else float(text)
        if "int" in dtype:
            bits = int(dtype.lstrip("uint") or 64)
            least = 0 if dtype.startswith("u") else -(2 ** (bits - 1))
            fits = least <= value < least + 2**bits
        else:
            fits = math.isfinite(value)
    except (KeyError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"{text!r} is not a value of {dtype}.")
    return value
