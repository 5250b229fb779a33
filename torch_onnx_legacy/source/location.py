"""The user's own line in a recorded Python stack."""

import concurrent.futures.thread
import contextlib
import copy
import functools
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable
from types import CodeType, FrameType

import torch

from torch_onnx_legacy.errors import Location

LONGEST_STACK = 1 << 14
"""Characters that a traced node keeps: some hundred inner frames. All would take memory by the square of the depth."""
_MOST_FRAMES = 100  # That `Stacks` walks, for the same reason.
_FRAME = re.compile(r"^(.*)\((\d+)\): \S+$", re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = {module.__file__ for module in (threading, concurrent.futures.thread, contextlib, warnings, copy)}


def format_stack(frame: FrameType | None) -> str:
    """The stack from `frame` outward, in the form in which the tracer records its own."""
    lines = []
    while frame is not None:
        lines.append(_line(frame))
        frame = frame.f_back
    return "".join(lines)


class Stacks:
    """`format_stack` as far as the user's frame, for many frames, of which most are at a place that has been seen."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[str, list[CodeType]]] = {}
        """By each frame's code and instruction. The codes are kept, so that their `id`s last."""

    def text(self, frame: FrameType | None) -> str:
        frames: list[FrameType] = []
        places: list[int] = []
        while frame is not None and len(frames) < _MOST_FRAMES:
            frames.append(frame)
            places += id(code := frame.f_code), frame.f_lasti
            frame = None if is_users(code.co_filename) else frame.f_back
        if (key := tuple(places)) not in self._known:
            self._known[key] = "".join(map(_line, frames)), [frame.f_code for frame in frames]
        return self._known[key][0]


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}({frame.f_lineno}): {frame.f_code.co_name}\n"


def user_location(stack: str) -> Location | None:
    """The innermost frame that belongs neither to PyTorch nor to this package."""
    for file, line in _FRAME.findall(stack):
        if is_users(file):
            return Location(file, int(line))
    return None


def users_stack_level() -> int:
    """The `stacklevel` at which the caller's warning points to the user's line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return not file.startswith((_TORCH, _OURS, "<eval_with_key>")) and file not in _PLUMBING


def error_location(error: BaseException) -> Location | None:
    """The user's line in the error's traceback."""
    return user_location(written_stack(reversed(list(traceback.walk_tb(error.__traceback__)))))


def failing_line(error: BaseException) -> str:
    """That line, to append to a message. Empty if there is none."""
    location = error_location(error)
    return f"\n  {location}" if location else ""


def written_stack(frames: Iterable[tuple[FrameType, int]]) -> str:
    """As `format_stack` has it, but without code that PyTorch has generated."""
    return "".join(
        f"{frame.f_code.co_filename}({line}): {frame.f_code.co_name}\n"
        for frame, line in frames
        if frame.f_code.co_filename != "<string>" or frame.f_globals.get("__name__", "torch").split(".")[0] != "torch"
    )
