"""The steps of fitting that need the whole graph, since they depend on who uses a value."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.options.targets.forms import BROADCASTING
from torch_onnx_legacy.rewrites.fitting import half_range
from torch_onnx_legacy.rewrites.fitting.judging import target_of
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.weights import weight_of

_FOR_IMAGES = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_CHANGING_CONSTANTS = (*BROADCASTING.split(), "Concat")
_MOST = 16  # Integers that say what to do, and are no data.
_WAY_OUT = "Compute it with other operators, or leave it to the host: export's outputs=[...] cuts a model."


def finish(g: Builder, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[tuple[Any, str]]:
    """Returns the source and the reason of each refusal."""
    target, live = target_of(g), _needed(g, outputs)
    way_out = _WAY_OUT if g.options.assume_finite else f"{_WAY_OUT} With assume_finite=True it has more forms."
    unfit = {node: f"{g.fitting.unfit[node]}. {way_out}" for node in live if node in g.fitting.unfit}
    virtual = {x.handle.producer for x in g.fitting.virtual if x.handle}
    # A virtual tensor is needed only because one of its users does not fit, unless it is an output.
    unfit = {node: reason for node, reason in unfit.items() if node not in virtual} or unfit
    if target.precision == "float16":
        unfit |= half_range.limit_constants(g, live, {g.handle(x) for x in outputs})
    if "shared-constants" in target.faults:
        _unshare_constants(live)
    for node in live if "raw-integers" in target.faults else ():
        _spell_out_integers(g, node)
    for x in inputs if "guessed-batch-axis" in target.faults else ():
        _mark_batch_axis(g, x, live)
    return list(dict.fromkeys((node.meta["source"], reason) for node, reason in unfit.items()))


def _needed(g: Builder, outputs: Sequence[Value]) -> dict[ir.Node, None]:
    """In their order. Unlike the pass that removes the others, this changes nothing."""
    wanted, needed = {g.handle(x).producer for x in outputs}, []
    for node in reversed(list(ir.walk(g.nodes))):
        if node in wanted or node.graph is not None:
            needed.append(node)
            wanted.update(value.producer for value in node.inputs if value is not None)
    return dict.fromkeys(reversed(needed))


def _unshare_constants(live: dict[ir.Node, None]) -> None:
    seen = set()
    for node in live:
        for index, value in enumerate(node.inputs):
            if value in seen and value is not None and node.op_type in _CHANGING_CONSTANTS:
                node.set_input(index, ir.Value(const_value=value.const_value, meta=dict(value.meta)))
            elif weight_of(value) is not None:
                seen.add(value)


def _put_first(g: Builder, node: ir.Node) -> None:
    g.append(node)
    g.nodes.insert(0, g.nodes.pop())
    node.meta["taken_names"] = 0


def _spell_out_integers(g: Builder, node: ir.Node) -> None:
    """Shapes, axes and pads become lists of numbers, of which each node has its own."""
    for index, weight in enumerate(map(weight_of, node.inputs)):
        if weight is not None and weight.is_constant and weight.torch_dtype == torch.int64 and weight.numel <= _MOST:
            numbers = onnx.helper.make_tensor("", weight.dtype, weight.sizes, weight.evaluate().flatten().tolist())
            _put_first(g, constant := ir.Node("", "Constant", [], attrs.to_ir({"value": ir.ProtoTensor(numbers)})))
            node.set_input(index, constant.outputs[0])


def _mark_batch_axis(g: Builder, x: Value, live: dict[ir.Node, None]) -> None:
    """Puts an input through a layer for images that changes nothing, so that every tensor loses its first axis."""
    uses = [(node, index) for node, index in g.handle(x).uses if node in live]
    if x.dtype != torch.float32 or x.rank < 2 or not uses or any(node.op_type in _FOR_IMAGES for node, _ in uses):
        return
    if x.rank == 2:
        mark = ir.Node("", "PRelu", [x.handle, g.handle(g.full(x.shape[1:], 1, x.dtype))], [])
    else:
        mark = ir.Node("", "MaxPool", [x.handle], attrs.to_ir({"kernel_shape": (1,) * (x.rank - 2)}))
    _put_first(g, mark)
    for node, index in uses:
        node.set_input(index, mark.outputs[0])
