"""What the nodes that lead to a tensor tell about its elements: their magnitude, their sign, and if they are whole."""

import math

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.options.targets.forms import BROADCASTING, UNARY
from torch_onnx_legacy.rewrites.fitting.judging import is_stored
from torch_onnx_legacy.rewrites.operands import is_all

MOVING = "Expand Gather GatherElements Identity Slice Split Tile Transpose"
_KEEPING = frozenset(f"{MOVING} Reshape Flatten Squeeze Unsqueeze".split())
_ELEMENTWISE = _KEEPING | frozenset(f"{UNARY} {BROADCASTING} Concat".split())
_DEEPEST = 8


def bound_of(g: Builder, x: Value, depth: int = _DEEPEST) -> float:
    """On the magnitude of its elements. Infinity if none is known."""
    if x.const is not None:
        return x.const.double().abs().max().item() if x.const.numel() else 0
    if x.dtype == torch.bool or x in g.fitting.twins:
        return 1 if x.dtype == torch.bool else g.fitting.twins[x][1]
    return bound_after(g, x.producer, depth - 1) if x.producer and depth else math.inf


def bound_after(g: Builder, node: NodeSpec, depth: int = _DEEPEST) -> float:
    op_type, x = node.op_type, node.inputs[0]
    if op_type == "Clip":
        ends = [node.attributes.get(name, node.input(index)) for index, name in enumerate(("min", "max"), 1)]
        return max(math.inf if e is None else bound_of(g, e, depth) if isinstance(e, Value) else abs(e) for e in ends)
    if op_type in ("Add", "Sub", "Mul", "Max", "Min", "Concat", "Where"):
        bounds = [bound_of(g, y, depth) for y in node.inputs[op_type == "Where" :]]
        return sum(bounds) if op_type in ("Add", "Sub") else math.prod(bounds) if op_type == "Mul" else max(bounds)
    if op_type in _KEEPING or op_type in ("Cast", "Neg", "Abs", "ReduceMax", "ReduceMin"):
        return bound_of(g, x, depth)
    if not x.has_rank or not isinstance(x.numel, int):
        return math.inf
    if op_type in ("ReduceSum", "CumSum"):
        axes = node.attributes.get("axes", node.input(1))
        axes = axes.const.flatten().tolist() if isinstance(axes, Value) and axes.const is not None else axes
        count = math.prod(int(x.shape[axis]) for axis in axes) if isinstance(axes, (list, tuple)) else x.numel
        return bound_of(g, x, depth) * count
    return max(map(int, x.shape)) if op_type in ("ArgMax", "ArgMin") else math.inf


def is_whole(x: Value, depth: int = _DEEPEST) -> bool:
    if x.const is not None or not x.is_floating:
        return x.const is None or bool((x.const == x.const.double().round()).all())
    if (node := x.producer) is None or not depth or node.attributes.keys() & {"min", "max"}:
        return False
    if node.op_type in _KEEPING or node.op_type in ("Cast", "Add", "Sub", "Mul", "Clip", "Max", "Min", "Abs", "Neg"):
        return all(y is None or is_whole(y, depth - 1) for y in node.inputs)
    return node.op_type in ("Floor", "Ceil", "Round", "Sign")


def sign_of(x: Value, depth: int = _DEEPEST) -> int:
    """1 if all its elements are known to be above 0, 0 if none is below, and else -1."""
    if x.const is not None:
        return int(x.const.min().sign()) if x.const.numel() else 1
    if (node := x.producer) is None or not depth:
        return -1
    op_type, first, second = node.op_type, node.inputs[0], node.input(1)
    is_square = (op_type == "Mul" and first is second) or (op_type == "Pow" and is_all(node.inputs[1], 2))
    if is_square or op_type in ("Abs", "Relu", "Exp", "Sigmoid", "Softmax", "ReduceL2"):
        return 0
    if op_type in ("Add", "Max", "Clip") and second is not None:
        signs = [sign_of(y, depth - 1) for y in (first, second)]
        return -1 if op_type == "Add" and min(signs) < 0 else max(signs)
    return sign_of(first, depth - 1) if op_type in _KEEPING or op_type in ("Sqrt", "ReduceMean", "ReduceSum") else -1


def risky_steps(x: Value) -> set[str]:
    """The elementwise operators that lead to `x`, but for roots, logarithms and quotients that are known to exist."""
    found, pending, seen = set(), [x], set()
    while pending:
        value = pending.pop()
        if value is None or value in seen or (node := value.producer) is None or node.op_type not in _ELEMENTWISE:
            continue
        seen.add(value)
        pending += node.inputs
        if node.op_type in ("Div", "Mod"):
            is_safe = is_stored(node.inputs[1]) or sign_of(node.inputs[1]) > 0
        elif node.op_type == "Pow" and is_whole(node.inputs[1]) and sign_of(node.inputs[1]) >= 0:
            is_safe = True
        else:
            least = {"Sqrt": 0, "Log": 1, "Reciprocal": 1, "Pow": 1}.get(node.op_type, 2)
            is_safe = sign_of(node.inputs[0]) >= least
        found |= set() if is_safe else {node.op_type}
    return found
