"""Whether a branch that Python takes on a traced value can change the model's result."""

import ast
import dis
import functools
import linecache
from types import CodeType, FrameType
from typing import Any

_LEAVES_CONDITION = ("STORE", "RETURN", "YIELD", "FOR_ITER", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "DELETE")
_CONVERSIONS = ("TO_BOOL", "UNARY_NOT", "COPY", "EXTENDED_ARG", "NOT_TAKEN", "CACHE")


def is_harmless(frame: FrameType) -> bool:
    """True for a check whose other outcome only raises, and for a condition that its other operands decide."""
    return _only_checks(frame.f_code, frame.f_lasti, _CONVERSIONS) or _decided_elsewhere(frame)


def feeds_only_a_check(frame: FrameType) -> bool:
    """True for the `len(x)` of `assert len(x) == n`."""
    return _only_checks(frame.f_code, frame.f_lasti, (*_CONVERSIONS, "LOAD_", "COMPARE_OP"))


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    instructions = list(dis.get_instructions(code))
    return instructions, {instruction.offset: index for index, instruction in enumerate(instructions)}


def _is_branch(instruction: dis.Instruction) -> bool:
    return "JUMP" in instruction.opname and "_IF_" in instruction.opname


@functools.lru_cache(maxsize=4096)
def _only_checks(code: CodeType, offset: int, before_branch: tuple[str, ...]) -> bool:
    instructions, positions = _instructions(code)
    index = positions[max(start for start in positions if start <= offset)]
    if not _is_branch(instructions[index]):
        index += 2 if instructions[index].opname == "PRECALL" else 1
        while index < len(instructions) - 1 and instructions[index].opname.startswith(before_branch):
            index += 1
        if not _is_branch(instructions[index]):
            return False

    def ends(start: int, depth: int) -> set[int]:
        """Where the code from `start` goes on once the condition is over, unless it raises."""
        for position in range(start, len(instructions)):
            instruction = instructions[position]
            if instruction.opname == "RAISE_VARARGS":
                return set()
            if _is_branch(instruction) and depth and start not in joins:
                return successors(position, depth - 1)
            if "JUMP" in instruction.opname or instruction.opname.startswith(("RETURN", "YIELD", "FOR_ITER")):
                break
            if instruction.opname.startswith(_LEAVES_CONDITION) or instruction.opname == "POP_TOP":
                depth = 0  # A statement: this is a body. It is still harmless if it leads straight to a raise.
        return {start}

    def successors(branch: int, depth: int) -> set[int]:
        target = positions[instructions[branch].argval]
        joins.add(target)
        return ends(branch + 1, depth) | ends(target, depth)

    joins: set[int] = set()
    target = positions[instructions[index].argval]
    if not ends(index + 1, 0) or not ends(target, 0):
        return True
    return len(successors(index, 6)) <= 1


def _decided_elsewhere(frame: FrameType) -> bool:
    """As in `length > 1 and self.training` during evaluation."""
    condition = _condition(linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip())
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
