"""The nodes that PyTorch's TorchScript exporter keeps in a static graph and we do not.

They take up names: a YOLO head ends in `Concat_6` because its anchor grid is built by nodes there. Counting them as
taken gives our nodes the names at which vendor tools cut. These tables come from comparing the two exporters' files.
"""

from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.values import Value, origin_of
from torch_onnx_legacy.source.graph import Node, Var, variables

_SIZE_VECTOR = ("Shape", "Slice", "Concat")
_PADS = ("ConstantOfShape", "Concat", "Reshape", "Slice", "Transpose", "Reshape", "Cast")
_BEFORE = {
    "aten::pad": _PADS,
    "aten::constant_pad_nd": _PADS,
    "aten::expand": ("ConstantOfShape", "Mul", "Equal", "Where"),
    "aten::expand_as": ("Shape",),
    "aten::repeat": ("ConstantOfShape", "Expand"),
    "aten::masked_fill": ("Cast",),
}
# Constants that depend on a size stop being folded there at a broadcast, and every later operator stays a node.
_BROADCASTS = ("aten::meshgrid", "aten::expand", "aten::expand_as", "aten::repeat")
_UNFOLDED = {
    f"aten::{name}": op_type
    for op_type, names in {
        "Expand": "expand expand_as meshgrid",
        "Tile": "repeat",
        "Concat": "cat stack",
        "Reshape": "view reshape flatten",
        "Transpose": "transpose permute t numpy_T",
        "Gather": "select",
        "Sub": "sub rsub",
        **{name.capitalize(): name for name in ("add", "mul", "div", "unsqueeze", "squeeze", "sin", "cos", "pow")},
    }.items()
    for name in names.split()
}


class NameCounters:
    def __init__(self) -> None:
        self._sized: set[Var] = set()
        self._unfolded: set[Var] = set()

    def taken_before(self, node: Node, args: list[Any]) -> list[str]:
        """The types of the other exporter's nodes that come before ours for this call."""
        if any(map(origin_of, args)):  # Not all are constants.
            return _helpers(node, args)
        name, used = node.operator.name, list(variables(node.args))
        if not any(var.number is not None or var in self._sized for var in used):
            return []
        self._sized.update(node.outputs)
        if name not in _BROADCASTS and self._unfolded.isdisjoint(used):
            return []
        self._unfolded.update(node.outputs)
        unsqueezes = ["Unsqueeze"] * sum(var in self._unfolded for var in used) if name == "aten::stack" else []
        return [
            *_BEFORE.get(name, ()),
            *unsqueezes,
            *([_UNFOLDED[name]] * len(node.outputs) if name in _UNFOLDED else ()),
        ]


def _helpers(node: Node, args: list[Any]) -> list[str]:
    name, x = node.operator.name, args[0]
    if name in ("aten::chunk", "aten::unsafe_chunk"):
        return ["Shape", "Gather", "Add", "Div", *["Mul"] * len(node.outputs)]
    if name.startswith("aten::upsample_"):
        return [] if args[1] is None else list(_SIZE_VECTOR)
    if name == "aten::flatten" and isinstance(x, Value) and x.has_rank and x.rank > 1 and dims.is_static(args[1:]):
        is_flatten_node = (args[1] % x.rank, args[2] % x.rank) in ((1, x.rank - 1), (0, x.rank - 2))
        return [] if is_flatten_node else list(_SIZE_VECTOR)
    return list(_BEFORE.get(name, ()))
