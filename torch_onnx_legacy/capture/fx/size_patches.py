"""Patches symbolic sizes under `torch.export`, to tell `Guards` where the model branches on one or reads it."""

import linecache
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import sympy
import torch
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import TracingContext
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_onnx_legacy.capture import bytecode, turning
from torch_onnx_legacy.capture.builtin_numbers import CALLERS
from torch_onnx_legacy.capture.fx.guards import Guards
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.source.location import format_stack, is_users, written_stack

_LAYERS = ("torch.nn.", "torch.functional", "torch._export.non_strict_utils")


def watch_sizes(undo: ExitStack, guards: Guards) -> None:
    decide, replace, interpret = torch.SymBool.__bool__, ShapeEnv._set_replacement, SymNodeVariable.evaluate_expr
    compiled_branch = ""

    def note_branch(condition: torch.SymBool) -> bool:
        expression, frame = vars(condition).get("as_written", condition.node.expr), sys._getframe(1)
        if frame.f_globals is vars(torch) and frame.f_code.co_name == "__bool__" and frame.f_back:
            frame = frame.f_back  # `if size:`
        frame = frame.f_back if frame.f_code is _as_int.__code__ and frame.f_back else frame
        is_of_data = condition.node.hint is None and _is_the_models(frame)
        if is_of_data and (passing := bytecode.passing_outcome(frame)) is not None:
            return passing
        outcome = decide(condition)
        if frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith("torch._dynamo"):
            # It checks its guards on our sizes. They count if one is from a branch, and not all from shape rules.
            if compiled_branch:
                guards.note_branch(expression, outcome, compiled_branch)
        elif expression.free_symbols and _is_the_models(frame):
            outcome, site = turning.decide(frame, condition, outcome, _comparison(expression))
            if site is not None:
                guards.note_branch(expression, outcome, format_stack(frame), site)
        return outcome

    def note_compiled_branch(variable: Any, *args: Any) -> Any:
        """Dynamo interprets the functions of `torch.cond` and its like, with symbols of its own."""
        nonlocal compiled_branch
        if (frames := TracingContext.extract_stack()) and is_users((last := frames[-1]).filename):
            following = linecache.getline(last.filename, (last.lineno or 0) + 1).strip()
            if not (last.line or "").startswith("assert ") and not following.startswith("raise "):
                compiled_branch = f"{last.filename}({last.lineno}): {last.name}\n"
        return interpret(variable, *args)

    def noting_reads(read: Callable[..., Any]) -> Callable[..., Any]:
        def note_read(node: SymNode, *args: Any) -> Any:
            if (symbols := node.expr.free_symbols) and not _in_an_operator(sys._getframe(1)):
                CALLERS.get().note(next(bytecode.model_frames(sys._getframe(1)), sys._getframe(1)))
                guards.note_read(symbols, _stack())
            return read(node, *args)

        return note_read

    def note_replacement(environment: Any, symbol: Any, value: Any, *args: Any) -> None:
        replace(environment, symbol, value, *args)
        if value.is_number:
            # Export keeps the symbol of a size that is 0 or 1.
            guards.note_constants({**environment.replacements, symbol: value}, _stack())

    def noting_equality(combine: Callable[..., Any]) -> Callable[..., Any]:
        def combined(a: Any, b: Any) -> Any:
            if _are_merged(a, b) and _is_the_models(frame := sys._getframe(1)):
                guards.note_branch(sympy.Eq(a.node._expr, b.node._expr), True, format_stack(frame))
            return combine(a, b)

        return combined

    set_attribute(undo, torch.SymBool, "__bool__", note_branch)
    set_attribute(undo, torch.SymBool, "__int__", _as_int)
    for name in ("__sub__", "__floordiv__", "__truediv__", "__mod__"):
        set_attribute(undo, torch.SymInt, name, noting_equality(getattr(torch.SymInt, name)))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        set_attribute(undo, torch.SymInt, f"__{name}__", _keeping_its_form(name))
    set_attribute(undo, SymNodeVariable, "evaluate_expr", note_compiled_branch)
    set_attribute(undo, ShapeEnv, "_set_replacement", note_replacement)
    for name in ("guard_int", "guard_float"):
        set_attribute(undo, SymNode, name, noting_reads(getattr(SymNode, name)))


def _keeping_its_form(name: str) -> Callable[..., Any]:
    """Torch takes every size to be positive, so that `n > 0` is simply true. The model's condition is kept beside."""
    original = getattr(torch.SymInt, f"__{name}__")

    def compare(a: Any, b: Any) -> Any:
        result = original(a, b)
        if isinstance(result, torch.SymBool) and type(b) is int and b in (0, 1) and not result.node.expr.free_symbols:
            vars(result)["as_written"] = sympy.Rel(a.node.expr, b, name, evaluate=False)
        elif isinstance(result, torch.SymBool) and _are_merged(a, b):
            vars(result)["as_written"] = sympy.Rel(a.node._expr, b.node._expr, name, evaluate=False)
        return result

    return compare


def _are_merged(a: Any, b: Any) -> bool:
    """Torch makes one symbol of two sizes that broadcast together, though one of them may be 1 in another call."""
    return isinstance(b, torch.SymInt) and a.node._expr != b.node._expr and a.node.expr == b.node.expr


def _as_int(condition: torch.SymBool) -> int:
    """Torch's own goes round `__bool__`."""
    return 1 if condition else 0


def _stack() -> str:
    return written_stack(traceback.walk_stack(sys._getframe(1)))


def _comparison(expression: Any) -> str:
    """In the words of `turning.decide`."""
    if not expression.is_Relational:
        return ""
    numbers = [side for side in expression.canonical.args if side.is_number]
    return " ".join(map(str, (expression.canonical.rel_op, *numbers)))


def _is_the_models(frame: FrameType) -> bool:
    """Whether the code is the user's or a layer's."""
    is_plain = is_users(frame.f_code.co_filename) or frame.f_globals.get("__name__", "").startswith(_LAYERS)
    return is_plain and not _in_an_operator(frame)


def _in_an_operator(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    return frame is not None
