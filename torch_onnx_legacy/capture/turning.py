"""Decides each Python branch on a traced value while the model runs, and can send one down its other side.

That is how `other_sides.py` finds out whether a branch matters. A plain check, such as `if n > 3: raise ...`, needs
no such run, since its bytecode tells.
"""

import collections
import dataclasses
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from torch_onnx_legacy.capture import bytecode
from torch_onnx_legacy.capture.libraries import transformers

PER_HEAD = "torch.nn.functional, with a mask for each head"
# Libraries' shortcuts for special sizes, by module and function: what a size is compared with, and the outcome that
# takes the general path. That path is right at the special sizes too, so a capture that takes it needs no guard.
_SHORTCUTS = {("torch.nn.functional", "local_response_norm"): {"== 0": False}, **transformers.SHORTCUTS}
# The same, where a capture takes the general path at any size. A package's name stands for all its modules.
_FORCED = {(PER_HEAD, "multi_head_attention_forward"): {"== 1": False}, **transformers.NEEDLESS}


class Site(NamedTuple):
    """A branch's instruction, and the calls that led to it."""

    places: tuple[tuple[str, int, int], ...]


@dataclasses.dataclass(eq=False, repr=False)
class Turns:
    """The branches that one run takes the other way, each for its first so many times."""

    left: collections.Counter[Site]
    turned: list[object] = dataclasses.field(default_factory=list)
    was_last: bool = False
    """Whether the last condition that the model tested was turned."""


TURNS: ContextVar[Turns | None] = ContextVar("turns", default=None)


def site_of(frame: FrameType) -> Site:
    return Site(tuple((x.f_code.co_filename, x.f_lineno, x.f_lasti) for x in (frame, *bytecode.model_frames(frame))))


def decide(frame: FrameType, condition: object, outcome: bool, comparison: str) -> tuple[bool, Site | None]:
    """What the model gets for `condition`, whose value is `outcome`, and its site unless it is known not to matter.

    `comparison` is "> 1" for `size > 1`, "!=" for two sizes that differ, and empty for any other condition.
    """
    if (turns := TURNS.get()) is not None:
        if any(condition is other for other in turns.turned):  # A flag that is tested again.
            return not outcome, None
        turns.was_last = False
    if bytecode.is_check(frame):
        return outcome, None
    function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    forced = _FORCED.get(function) or _FORCED.get((function[0].partition(".")[0], function[1]), {})
    if comparison in forced:
        return forced[comparison], None
    if _SHORTCUTS.get(function, {}).get(comparison) is outcome:
        return outcome, None
    site = site_of(frame)
    if turns is None or turns.left[site] <= 0:
        return outcome, site
    turns.left[site] -= 1
    turns.turned.append(condition)
    turns.was_last = True
    return not outcome, site
