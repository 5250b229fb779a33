"""A node whose inputs are all weights -> a recipe, which is evaluated when the file is written."""

from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.tensors.evaluation import EVALUATORS, SMALL_BYTES, recipe
from torch_onnx_legacy.tensors.weights import Weight, weight_of

_LARGEST_TABLE = 1 << 20  # Bytes, of one that is computed from weights, as a relative position bias is.
_MOST_STEPS = 128  # Evaluation recurses, and evaluates an operand once for each use.


def fold_weights(graph: ir.Graph) -> None:
    recipes: dict[ir.Value, Weight] = {}
    steps: dict[ir.Value, int] = {}
    groups = _Groups()
    for node in ir.walk(graph):
        if not node.outputs or "type" not in node.outputs[0].meta:  # Only what is computed from weights has one.
            continue
        operands = [recipes.get(value) or weight_of(value) for value in node.inputs if value is not None]
        count = 1 + sum(steps.get(value, 0) for value in node.inputs if value is not None)
        if not _is_foldable(node, operands) or count > _MOST_STEPS:
            continue
        sources = [value for value, w in zip(filter(None, node.inputs), operands) if w and not w.is_constant]
        for index, output in enumerate(node.outputs):
            recipes[output], steps[output] = _recipe(node, index, operands), count
        groups.join([*sources, *node.outputs])
    for members in groups.members():
        _fold_group(members, recipes)


def _is_foldable(node: ir.Node, operands: list[Weight | None]) -> bool:
    if node.domain or node.op_type not in EVALUATORS or any(operand is None for operand in operands):
        return False
    if all(operand is not None and operand.is_constant for operand in operands):
        return False  # Lowering has left it on purpose.
    if any("type" not in output.meta or output.is_graph_output for output in node.outputs):
        return False
    grown = sum(torch.Size(output.meta["type"][1]).numel() for output in node.outputs)
    allowed = _allowance(node) // node.outputs[0].meta["type"][0].itemsize
    return grown <= max(allowed, sum(operand.numel for operand in operands if operand is not None))


def _allowance(node: ir.Node | None) -> int:
    """The bytes that a result may have although its operands have fewer."""
    return _LARGEST_TABLE if node is not None and node.op_type in ("Gather", "MatMul") else SMALL_BYTES


def _recipe(node: ir.Node, index: int, operands: list[Any]) -> Weight:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    given = iter(operands)
    weights = [None if value is None else next(given) for value in node.inputs]
    return recipe(node.op_type, attributes, weights, index, *node.outputs[index].meta["type"])


def _fold_group(members: list[ir.Value], recipes: dict[ir.Value, Weight]) -> None:
    """Fold all that is computed from some weights, unless the file would then hold them twice, as with tied ones."""
    originals = [weight for value in members if (weight := weight_of(value))]
    stored = [
        value for value in members if value.is_graph_output or any(_needs(node, recipes) for node, _ in value.uses)
    ]
    weights = [recipes.get(value) or weight_of(value) for value in stored]
    # A little growth is worth the nodes that it saves. A second copy is not, and nor is a wider dtype.
    dtypes = {w.torch_dtype for w in originals}
    least = min(w.numel for w in originals)  # A smaller result is no copy, such as the maximum of each row.
    copies = sum(w.numel >= least for w in weights if w)
    may_grow = copies <= len(originals) and all(w.torch_dtype in dtypes for w in weights if w)
    room = sum(w.byte_count for w in originals) + may_grow * max(_allowance(value.producer) for value in members)
    if sum(w.byte_count for w in weights if w) > room:
        return
    for value in stored:
        if value in recipes:
            folded = ir.Value(const_value=recipes[value])
            folded.meta["name"] = _name(value)
            folded.meta.update({"value": value.meta["value"]} if "value" in value.meta else {})
            for node, index in list(value.uses):
                if _needs(node, recipes):
                    node.set_input(index, folded)


def _needs(node: ir.Node, recipes: dict[ir.Value, Weight]) -> bool:
    return node.outputs[0] not in recipes


def _name(value: ir.Value) -> str:
    """The first weight that it is made from, and the last operator."""
    node = value.producer
    assert node is not None
    pending = [value]
    while pending:
        source = pending.pop()
        if (producer := source.producer) is not None:
            pending += reversed([operand for operand in producer.inputs if operand is not None])
        elif (weight := weight_of(source)) and not weight.is_constant:
            return f"{source.meta['name']}.{node.op_type}"
    return node.op_type


class _Groups:
    """Values that are computed from one another, as a union-find forest."""

    def __init__(self) -> None:
        self._parents: dict[ir.Value, ir.Value] = {}

    def _root(self, value: ir.Value) -> ir.Value:
        while (parent := self._parents.setdefault(value, value)) is not value:
            self._parents[value] = self._parents[parent]
            value = parent
        return value

    def join(self, values: list[ir.Value]) -> None:
        root = self._root(values[0])
        for value in values[1:]:
            self._parents[self._root(value)] = root

    def members(self) -> list[list[ir.Value]]:
        groups: dict[ir.Value, list[ir.Value]] = {}
        for value in list(self._parents):
            groups.setdefault(self._root(value), []).append(value)
        return list(groups.values())
