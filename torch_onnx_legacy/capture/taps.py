"""Takes tensors out of the middle of a model's call: a module's results, or those of a torch function on some line.

A `Tap` means the same tensor under the tracer, under `torch.export` and in eager PyTorch. So a cut model is a plain
function, `Tapped`, which is captured, checked and verified like any other.
"""

import collections
import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.model_state import Around, reachable_modules
from torch_onnx_legacy.signature.structure import Structure, flatten
from torch_onnx_legacy.source.location import is_users

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.dirname(nn.modules.__file__) + os.sep


class Line(NamedTuple):
    """Where the user's code calls a torch function or a tensor's method."""

    file: str
    number: int
    function: str


Site = str | Line | None
"""A module's path, a line, or None for the model itself."""


class Tap(NamedTuple):
    site: Site
    call: int
    """Which of the calls there, from 0."""
    leaf: int
    """Which of that call's flattened results."""


class _Stop(BaseException):
    """Leaves the model, past any `except Exception` of its own."""


class Tapped(Around):
    """Returns a copy of each tap's value, which later writes do not reach. With `stops`, the rest does not run."""

    def __init__(self, model: Any, taps: Sequence[Tap], stops: bool = True) -> None:
        super().__init__(model)
        self._taps, self._stops = taps, stops

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        found: dict[Tap, Any] = {}

        def see(site: Site, call: int, result: Any) -> None:
            for tap in self._taps:
                if (tap.site, tap.call) == (site, call):
                    leaf = flatten(result)[0][tap.leaf]
                    found[tap] = leaf.clone() if torch.is_tensor(leaf) and site is not None else leaf
            if self._stops and len(found) == len(set(self._taps)):
                raise _Stop

        try:
            _watch(self.__wrapped__, args, kwargs, {tap.site for tap in self._taps}, see)
        except (_Stop, Exception):
            if len(found) < len(set(self._taps)):
                raise
        if len(found) < len(set(self._taps)):
            raise RuntimeError("this call does not compute every value that `outputs` names")
        return [found[tap] for tap in self._taps]


class Marked(Around):
    """Returns a mark for every tap there is: an empty tensor, whose node in the graph reads the tap's value.

    With `has_lines` False, only modules are tapped. With `is_forgiving`, an error ends the call and is kept.
    """

    def __init__(self, model: Any, has_lines: bool, is_forgiving: bool) -> None:
        super().__init__(model)
        self._has_lines, self._is_forgiving = has_lines, is_forgiving
        self.structures: dict[tuple[Site, int], Structure] = {}
        """How the results of each call nest, from the first capture."""
        self.error: Exception | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Tap, Any]:
        marks: dict[Tap, Any] = {}
        structures = {} if self.structures else self.structures

        def see(site: Site, call: int, result: Any) -> None:
            leaves, structures[site, call] = flatten(result)
            for index, leaf in enumerate(leaves):
                is_marked = torch.is_tensor(leaf) and site is not None and not leaf.is_quantized
                marks[Tap(site, call, index)] = leaf.new_empty(0) if is_marked else leaf

        try:
            _watch(self.__wrapped__, args, kwargs, None, see, self._has_lines)
        except Exception as error:
            if not self._is_forgiving or not marks:
                raise
            self.error = error if structures is self.structures else self.error
        return marks


_See = Callable[[Site, int, Any], None]


def _watch(
    model: Any, args: Any, kwargs: Any, sites: Collection[Site] | None, see: _See, has_lines: bool = False
) -> None:
    """Call the model, and show `see` each result at `sites`. None stands for all, or for all but lines."""
    counts, thread = collections.Counter[Site](), threading.get_ident()

    def count(site: Site, result: Any) -> None:
        if sites is None or site in sites:
            counts[site] += 1
            see(site, counts[site] - 1, result)

    def hook(path: str, module: nn.Module, _: Any, result: Any) -> None:
        if not releases.is_dynamo_compiling() and threading.get_ident() == thread:  # Not within torch.cond.
            count(path, result)

    with contextlib.ExitStack() as undo:
        for path, module in reachable_modules(model):
            if path and (sites is None or path in sites):  # A scripted module's own method would refuse the hook.
                undo.enter_context(nn.Module.register_forward_hook(module, functools.partial(hook, path)))
        if has_lines or any(isinstance(site, Line) for site in sites or ()):
            undo.enter_context(_Lines(count))
        result = model(*args, **kwargs)
    count(None, result)


class _Lines(TorchFunctionMode):
    """Reports the user's own calls that give tensors with axes. Under the tracer, one without may really be a size."""

    def __init__(self, report: Callable[[Line, Any], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if releases.is_dynamo_compiling():
            return result
        # `n - x` is `sub` where n is traced, and `__rsub__` where it is an int.
        name = re.sub("^__r?|__$", "", getattr(func, "__name__", ""))
        shown = args[0] if name == "setitem" else result
        items = shown if isinstance(shown, (tuple, list)) else [shown]
        if any(torch.is_tensor(x) and x.dim() for x in items) and (frame := _caller(sys._getframe(1))):
            self._report(Line(frame.f_code.co_filename, frame.f_lineno, name), shown)
        return result


def _caller(frame: FrameType | None) -> FrameType | None:
    """The user's frame, unless the call is one of a layer or of a patch of ours, which differ between captures."""
    while frame and (file := frame.f_code.co_filename).startswith(_TORCH) and not file.startswith(_LAYERS):
        frame = frame.f_back
    return frame if frame and is_users(frame.f_code.co_filename) else None
