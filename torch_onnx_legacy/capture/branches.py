"""Tells, from Python's bytecode, whether an `if` on a traced size or value can change the model's result.

`if x.size(0) != 3: raise ValueError` cannot, and needs no warning. `if x.size(0) > 3: x = x * 2` can.
"""

import ast
import dis
import functools
import linecache
import re
import textwrap
from types import CodeType, FrameType
from typing import Any

from torch_onnx_legacy.capture.libraries import transformers

_ENDS_OPERAND = ("STORE", "DELETE", "POP_TOP", "RETURN", "YIELD", "FOR_ITER", "JUMP", "RAISE")
_CONVERSIONS = ("TO_BOOL", "UNARY_NOT", "COPY", "EXTENDED_ARG", "NOT_TAKEN", "CACHE")


# Libraries' shortcuts for special sizes, by module and function: a condition's text, and the outcome that takes the
# general path, which is right at those sizes too.
_SHORTCUTS: dict[tuple[Any, str], dict[str, bool]] = {
    ("torch.nn.functional", "local_response_norm"): {"numel() == 0": False},
    **transformers.SHORTCUTS,
}
_WARNS = re.compile(r"(warnings\.warn|print|log(ger|ging)?\.(debug|info|warn|warning|warning_once|error))\(")


def is_harmless(frame: FrameType, outcome: bool) -> bool:
    """True for a check whose other outcome only raises, and for a condition that its other operands decide."""
    if _asserts(frame) or _only_checks(frame.f_code, frame.f_lasti, _CONVERSIONS) or _decided_elsewhere(frame):
        return True
    shortcuts = _SHORTCUTS.get((frame.f_globals.get("__name__"), frame.f_code.co_name), {})
    return any(start in _line(frame) and outcome == general for start, general in shortcuts.items()) or _only_warns(
        frame
    )


def passing_outcome(frame: FrameType) -> bool | None:
    """For a condition that only decides whether to raise, the outcome that does not. None for any other."""
    code = frame.f_code
    if _line(frame).startswith(("torch._assert(", "_assert(")):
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
    return _asserts(frame) or _only_checks(frame.f_code, frame.f_lasti, (*_CONVERSIONS, "LOAD_", "COMPARE_OP"))


def only_shows(frame: FrameType) -> bool:
    """True where a value is read only to become text, as a `torch.Size` is in an f-string or in `print`."""
    current = _instructions(frame.f_code)[0][_index_at(frame.f_code, frame.f_lasti)]
    return (
        current.opname.startswith(("FORMAT_", "CONVERT_VALUE")) or _asserts(frame) or bool(_WARNS.match(_line(frame)))
    )


def _line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


def _asserts(frame: FrameType) -> bool:
    return _line(frame).startswith(("assert ", "assert(", "torch._assert(", "_assert("))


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


def _only_warns(frame: FrameType) -> bool:
    """True for an `if` with no `else` whose body is one call that prints or logs."""
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 : frame.f_lineno + 20]
    if len(lines) < 2 or not lines[0].lstrip().startswith("if ") or not _WARNS.match(lines[1].lstrip()):
        return False
    indent = len(lines[0]) - len(lines[0].lstrip())
    after = (i for i, line in enumerate(lines[1:], 1) if line.strip() and len(line) - len(line.lstrip()) <= indent)
    if (end := next(after, None)) is None or lines[end].lstrip().startswith(("else", "elif")):
        return False
    try:
        return len(ast.parse(textwrap.dedent("".join(lines[1:end]))).body) == 1
    except SyntaxError:
        return False


def _decided_elsewhere(frame: FrameType) -> bool:
    """As in `length > 1 and self.training` during evaluation."""
    condition = _condition(_line(frame))
    if condition is None:
        return False
    deciding = isinstance(condition.op, ast.Or)
    return any(_truth(operand, frame) is deciding for operand in condition.values)


@functools.lru_cache(maxsize=1024)
def _condition(line: str) -> ast.BoolOp | None:
    """The `and` or `or` that is the whole test, or the whole assigned value, of a statement on one line."""
    if " and " not in line and " or " not in line:
        return None
    for text in (line, line.removeprefix("el") + "\n pass"):
        try:
            statement = ast.parse(text).body[0]
        except (SyntaxError, IndexError):
            continue
        if isinstance(statement, ast.If) and isinstance(statement.test, ast.BoolOp):
            return statement.test
        # `flag = a and b` keeps an operand and not only its truth, which is the same only for comparisons.
        if isinstance(statement, ast.Assign) and isinstance(value := statement.value, ast.BoolOp):
            return value if isinstance(value.values[0], ast.Compare) else None
    return None


def _truth(node: ast.expr, frame: FrameType) -> bool | None:
    """The value of a plain flag or a test for None, found without running any code. None if it is anything else."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        truth = _truth(node.operand, frame)
        return None if truth is None else not truth
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
        left, right = _look_up(node.left, frame), _look_up(node.comparators[0], frame)
        return None if left is ... or right is ... else (left is right) == isinstance(node.ops[0], ast.Is)
    value = _look_up(node, frame)
    return bool(value) if value is None or isinstance(value, bool) else None


def _look_up(node: ast.expr, frame: FrameType) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, ...)
    if isinstance(node, ast.Attribute):
        return getattr(_look_up(node.value, frame), "__dict__", {}).get(node.attr, ...)
    return ...
