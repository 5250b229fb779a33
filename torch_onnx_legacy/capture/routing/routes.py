"""Changes a trace so that Python code visits every expert, and reads counts as traced numbers."""

from contextlib import ExitStack
from types import FrameType
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy.capture.recording.intercepts import Method, intercept
from torch_onnx_legacy.capture.recording.recorder import Recorder
from torch_onnx_legacy.capture.routing.history import COPIES, RESHAPES, History, is_whole
from torch_onnx_legacy.capture.routing.plans import ROUTES, Routes, name_of
from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.capture.turning import site_of
from torch_onnx_legacy.source.graph import Frozen, Var, hint_of
from torch_onnx_legacy.source.location import format_stack

_MOST_NUMBERS = 4096


def patch_routes(undo: ExitStack, routes: Routes) -> None:
    routes.visits.clear()
    intercept(undo, torch.Tensor, {"__iter__": _iterate, "tolist": _to_list, "numpy": _to_array, "bincount": _count})
    intercept(undo, torch, {"bincount": _count, "cat": _join, "concat": _join, "vstack": _join})


def _routes() -> Routes:
    routes = ROUTES.get()
    assert routes is not None
    return routes


def _fixed_size(recorder: Recorder, frame: FrameType, var: Var, axis: int) -> int:
    assert var.hint is not None
    recorder.freeze(Frozen.NUMBER, recorder.sizes(var, [axis], frame), frame)
    return var.hint.sizes[axis]


def _count(recorder: Recorder, frame: FrameType, original: Method, input: Any, *args: Any, **kwargs: Any) -> Any:
    """No choice among `minlength` experts makes the result longer, which lowering cannot know."""
    counts, arg = original(input, *args, **kwargs), recorder.arg(input)
    least = kwargs.get("minlength", args[1] if len(args) > 1 else 0)
    if (choices := History(recorder.reader.graph).choices(arg)) and type(least) is int and least:
        return counts.view(least) if _fixed_size(recorder, frame, *choices) <= least else counts
    return counts


def _hits(recorder: Recorder, frame: FrameType, x: torch.Tensor) -> list[int] | None:
    """If `x` lists the experts that were hit, by `nonzero` or `unique`: all experts, each behind a branch."""
    var, reader = recorder.arg(x), None
    if x.dtype != torch.int64 or not x.dim() or var not in recorder.reader.from_inputs:
        return None
    history = History(recorder.reader.graph)
    while (node := history.producer(var, reader)) is not None and (
        name_of(node) in COPIES | RESHAPES
        or is_whole(node)
        or (name_of(node) in ("select", "unbind") and node.args[1] in (1, -1) and node.args[0].hint.sizes[1:] == (1,))
    ):
        var, reader = node.args[0], node
    if node is None or var is not node.outputs[0] or any(size != 1 for size in recorder.arg(x).hint.sizes[1:]):
        return None
    if not isinstance(source := node.args[0], Var) or history.identity(source, node) != history.identity(source, None):
        return None
    hint = source.hint
    assert hint is not None

    def emit(operator: Any, args: list[Any], dtype: torch.dtype, sizes: tuple[int, ...] = ()) -> Var:
        result = Var(hint_of(torch.empty(sizes, dtype=dtype)))
        recorder.reader.append(operator_of(operator), args, [result], recorder.reader.scope, format_stack(frame))
        return result

    aten = torch.ops.aten
    with recorder.paused():
        if name_of(node) in ("nonzero", "argwhere", "where", "nonzero_numpy") and len(node.args) == 1 == len(
            hint.sizes
        ):
            experts = range(_fixed_size(recorder, frame, source, 0))
            flags = [emit(aten.select.int, [source, 0, i], hint.dtype) for i in experts]
        elif name_of(node) in ("_unique", "_unique2") and (choices := history.choices(source)):
            experts = range(_fixed_size(recorder, frame, *choices))
            masks = [emit(aten.eq.Scalar, [source, i], torch.bool, hint.sizes) for i in experts]
            flags = [emit(aten.any.default, [mask], torch.bool) for mask in masks]
        else:
            return None
    routes, site = _routes(), site_of(frame)
    routes.general[site] = True
    outcomes = [routes.decide(site, True) for _ in experts]
    for flag, outcome in zip(flags, outcomes):
        recorder.freeze(Frozen.BRANCH, flag, frame, outcome, site)
    return [expert for expert in experts if outcomes[expert]]


def _as_rows(recorder: Recorder, hits: list[int], x: torch.Tensor) -> list[torch.Tensor]:
    with recorder.paused():
        return [torch.full(x.shape[1:], expert, device=x.device) for expert in hits]


def _iterate(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> Any:
    return original(x) if (hits := _hits(recorder, frame, x)) is None else iter(_as_rows(recorder, hits, x))


def _numbers(recorder: Recorder, frame: FrameType, x: torch.Tensor) -> Any:
    """`x.tolist()` without the example's values. None if it should be read as any other tensor is."""
    if (hits := _hits(recorder, frame, x)) is not None:
        rows = _as_rows(recorder, hits, x)
        with recorder.paused():
            return [row.tolist() for row in rows]
    if recorder.arg(x) not in recorder.reader.from_inputs or x.dtype not in (torch.int64, torch.int32, torch.bool):
        return None
    with recorder.paused():
        if x.numel() > _MOST_NUMBERS:
            return None

    def items(x: torch.Tensor) -> Any:
        return [items(row) for row in x.unbind()] if x.dim() else recorder.item(x, frame)

    if (experts := _experts_counted(recorder, frame, x)) is None:
        return items(x)
    # The list ends at the last expert that was hit. Here it has all, and the last stands for those that may be missing.
    counts, routes, site = (
        items(torch.constant_pad_nd(x, [0, experts - x.size(0)]).view(experts)),
        _routes(),
        site_of(frame),
    )
    routes.general[site] = True
    recorder.freeze(Frozen.BRANCH, recorder.arg(counts[-1]), frame, is_hit := routes.decide(site, True), site)
    return counts if is_hit else counts[:-1]


def _experts_counted(recorder: Recorder, frame: FrameType, x: torch.Tensor) -> int | None:
    """For the result of a `bincount` that `minlength` does not fix, its greatest length."""
    history, var, reader = History(recorder.reader.graph), recorder.arg(x), None
    while (node := history.producer(var, reader)) is not None and name_of(node) in COPIES:
        var, reader = node.args[0], node
    choices = history.choices(node.args[0]) if node and name_of(node) == "bincount" else None
    return choices and _fixed_size(recorder, frame, *choices)


def _to_list(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> Any:
    return original(x) if (found := _numbers(recorder, frame, x)) is None else found


def _to_array(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, **options: Any) -> Any:
    if x.dim() != 1 or x.dtype == torch.bool or (found := _numbers(recorder, frame, x)) is None:
        return original(x, **options)
    return np.fromiter(found, object, len(found))


def _join(recorder: Recorder, frame: FrameType, original: Method, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """A skipped expert does have tokens in the example. Zeros take their place, so that later shapes fit."""
    result, routes, site = original(tensors, *args, **kwargs), _routes(), site_of(frame)
    var, visit, calls = recorder.arg(result), routes.visits[site], routes.joined.setdefault(site, [])
    routes.visits[site] += 1
    with recorder.paused():
        if visit == len(calls):
            calls.append((len(tensors), result.shape))
        if len(tensors) >= calls[visit][0]:
            return result
        var.hint = hint_of(result := result.new_zeros(calls[visit][1]))
    return recorder.represent(result, var)
