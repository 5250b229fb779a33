"""The user's own line in a recorded Python stack."""

import concurrent.futures.thread
import contextlib
import copy
import inspect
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
    """`format_stack` for many frames in a row, which mostly have the same callers."""

    def __init__(self) -> None:
        self._callers: dict[FrameType | None, str] = {}
        """For each frame of the last stack, outermost first, the text of its callers."""
        self._known: dict[tuple[int, int, str], tuple[str, CodeType]] = {}
        """By a frame's code, instruction and callers. The code is kept, so that its `id` lasts."""

    def text(self, frame: FrameType | None) -> str:
        fresh = []
        while frame is not None and frame not in self._callers:
            fresh.append(frame)
            frame = frame.f_back
        while self._callers and next(reversed(self._callers)) is not frame:
            self._callers.popitem()
        text = "" if frame is None else self._with(frame, self._callers[frame])
        for frame in reversed(fresh):
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # It may go on under another caller.
                self._callers[frame] = text
            text = self._with(frame, text)
        return text

    def _with(self, frame: FrameType, callers: str) -> str:
        if (key := (id(code := frame.f_code), frame.f_lasti, callers)) not in self._known:
            self._known[key] = (_line(frame) + callers)[:LONGEST_STACK], code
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
