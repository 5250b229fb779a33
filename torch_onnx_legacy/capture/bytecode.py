"""Tells, from Python's bytecode, whether a condition is only a check, as in `if x.size(0) != 3: raise ValueError`.

PyTorch has no result on the other side of a check, so the file need not know of it.
"""

import dis
import functools
import itertools
import linecache
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch_onnx_legacy.source.location import is_users

_ENDS_OPERAND = ("STORE", "DELETE", "POP_TOP", "RETURN", "YIELD", "FOR_ITER", "JUMP", "RAISE")
_CONVERSIONS = ("TO_BOOL", "UNARY_NOT", "COPY", "EXTENDED_ARG", "NOT_TAKEN", "CACHE")

_WARNS = re.compile(r"(warnings\.warn|print|log(ger|ging)?\.(debug|info|warn|warning|warning_once|error))\(")
_SHAPE_AS_TEXT = re.compile(r"(\b(str|repr)\(|['\"]\.format\(.*)[\w.]+\.(shape|size\(\))[,)]")


def call_model(model: Any, args: Any, kwargs: Any) -> Any:
    """Marks where the model's own stack begins."""
    return model(*args, **kwargs)


def model_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the model's code, which are not PyTorch's or ours, from `frame` outward."""
    while frame is not None and frame.f_code is not call_model.__code__:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def is_check(frame: FrameType) -> bool:
    """Whether the other outcome of the condition that `frame` is testing ends the model's call with an error."""
    return (_asserts(frame) or _only_checks(frame.f_code, frame.f_lasti, _CONVERSIONS)) and not may_be_caught(frame)


def may_be_caught(frame: FrameType) -> bool:
    return any(_catches(outer.f_code, outer.f_lasti) for outer in model_frames(frame))


@functools.lru_cache(maxsize=4096)
def _catches(code: CodeType, offset: int) -> bool:
    """Whether the instruction may be inside a `try` or a `with` that can swallow an error, as torch's cannot."""
    entries = getattr(dis.Bytecode(code), "exception_entries", None)  # Python 3.10 has none.
    if entries is not None and not any(entry.start <= offset < entry.end for entry in entries):
        return False
    pairs = itertools.pairwise(_instructions(code)[0])
    ends = [first.offset for first, second in pairs if first.opname == "POP_EXCEPT" and second.opname != "RERAISE"]
    lines = [line or 0 for start, end, line in code.co_lines() if any(start <= offset < end for offset in ends)]
    return not all(linecache.getline(code.co_filename, line).strip().startswith("with torch.") for line in lines)


def passing_outcome(frame: FrameType) -> bool | None:
    """For a condition that only decides whether to raise, the outcome that does not. None for any other."""
    code = frame.f_code
    if may_be_caught(frame):
        return None
    if line_of(frame).startswith(("torch._assert(", "_assert(")):
        return True
    instructions, positions = _instructions(code)
    index = _index_at(code, frame.f_lasti)
    while instructions[index].opname in ("TO_BOOL", "CACHE", "EXTENDED_ARG"):
        index += 1
    if not _is_branch(branch := instructions[index]) or not _only_checks(code, frame.f_lasti, _CONVERSIONS):
        return None
    return ("TRUE" in branch.opname) != _raises(code, positions[branch.argval])


def feeds_only_a_check(frame: FrameType) -> bool:
    """True for the `len(x)` of `assert len(x) == n`."""
    is_compared = _only_checks(frame.f_code, frame.f_lasti, (*_CONVERSIONS, "LOAD_", "COMPARE_OP"))
    return (_asserts(frame) or is_compared) and not may_be_caught(frame)


def only_shows(frame: FrameType) -> bool:
    """True where a value is read only to become text, as a `torch.Size` is in an f-string or in `print`."""
    current = _instructions(frame.f_code)[0][_index_at(frame.f_code, frame.f_lasti)]
    is_text = _WARNS.match(line := line_of(frame)) or _SHAPE_AS_TEXT.search(line)
    return current.opname.startswith(("FORMAT_", "CONVERT_VALUE")) or _asserts(frame) or bool(is_text)


def line_of(frame: FrameType) -> str:
    """Empty for a line with `:=`, whose values outlive it whatever it seems to be."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return "" if ":=" in line else line


def _asserts(frame: FrameType) -> bool:
    return line_of(frame).startswith(("assert ", "assert(", "torch._assert(", "_assert("))


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    instructions = list(dis.get_instructions(code))
    return instructions, {instruction.offset: index for index, instruction in enumerate(instructions)}


def _index_at(code: CodeType, offset: int) -> int:
    """The instruction that is running. A frame's offset may point into the caches behind it."""
    positions = _instructions(code)[1]
    return positions[max(start for start in positions if start <= offset)]


def _is_branch(instruction: dis.Instruction) -> bool:
    return "JUMP" in instruction.opname and "_IF_" in instruction.opname


@functools.lru_cache(maxsize=4096)
def _only_checks(code: CodeType, offset: int, before_branch: tuple[str, ...]) -> bool:
    instructions, positions = _instructions(code)
    index = _index_at(code, offset)
    if not _is_branch(instructions[index]):
        index += 2 if instructions[index].opname == "PRECALL" else 1
        while index < len(instructions) - 1 and instructions[index].opname.startswith(before_branch):
            index += 1
        if not _is_branch(instructions[index]):
            return False

    def sides(branch: int) -> set[int]:
        return {start for start in (branch + 1, positions[instructions[branch].argval]) if not _raises(code, start)}

    # Follow the other operands of an `and` or an `or`, until all paths that do not raise have met.
    open_ends = sides(index)
    while len(open_ends) > 1:
        first = position = min(open_ends)
        while not _is_branch(instructions[position]):
            if instructions[position].opname.startswith(_ENDS_OPERAND) or position + 1 in open_ends:
                return False
            position += 1
        if min(later := sides(position), default=position + 1) <= position:
            return False
        open_ends = (open_ends - {first}) | later
    return True


def _raises(code: CodeType, start: int) -> bool:
    """Whether every path from this instruction raises."""
    instructions, positions = _instructions(code)
    pending, seen = [start], set()
    while pending:
        if (position := pending.pop()) in seen:
            continue
        seen.add(position)
        instruction = instructions[position]
        if instruction.opname.startswith(("RETURN", "YIELD", "FOR_ITER", "RERAISE")):
            return False
        if "JUMP" in instruction.opname:
            if positions[instruction.argval] < position:
                return False
            pending.append(positions[instruction.argval])
        if instruction.opname != "RAISE_VARARGS" and ("JUMP" not in instruction.opname or _is_branch(instruction)):
            pending.append(position + 1)
    return True
