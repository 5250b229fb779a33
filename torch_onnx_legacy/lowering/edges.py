"""How values enter and leave the graph: inputs, the model's stored tensors, and outputs.

At the edges a complex tensor is a real one with a last axis of 2, and a quantized tensor is its integers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder.builder import BFLOAT16_SINCE
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Number, Origin, Value
from torch_onnx_legacy.lowering import narrow_floats
from torch_onnx_legacy.lowering.compound import INTEGER_DTYPES, Complex, NarrowFloat, Quantized, Sparse
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.image_inputs import normalized
from torch_onnx_legacy.lowering.tensor_lists import TensorList
from torch_onnx_legacy.signature.images import Image
from torch_onnx_legacy.source.graph import Stored, TensorHint, Var
from torch_onnx_legacy.support.naming import describe_axis
from torch_onnx_legacy.tensors.dtypes import NUMBER_DTYPES, dtype_name, real_dtype
from torch_onnx_legacy.tensors.quantization import Grid


class InputSpec(NamedTuple):
    name: str
    dynamic_axes: Mapping[int, str]
    image: Image | None = None
    """With one, `dynamic_axes` counts the file's axes."""
    is_mask: bool = False
    """Whether the example holds an infinity, which even `assume_finite` must then allow for."""


class Edge(NamedTuple):
    """An input or an output of the file."""

    value: Value
    is_complex: bool = False
    grid: Grid | None = None


def enter(g: GraphContext, var: Var, spec: InputSpec) -> tuple[Edge, Any]:
    """The file's input, and the value that symbolics get for it."""
    if var.hint is None:
        dtype = NUMBER_DTYPES[type(var.number)]
        number = g.as_scalar(value := g.store.leaf(dtype, (), Origin.SIZE))
        if isinstance(number, Dim) and number.symbol:
            number.symbol.axes, number.symbol.label = frozenset([f"the argument {spec.name!r}"]), spec.name
        return Edge(value), number
    order = spec.image.order if spec.image else range(len(var.hint.sizes))
    shape: list[Size] = [var.hint.sizes[axis] for axis in order]
    for axis, label in spec.dynamic_axes.items():
        symbol = g.store.symbol()
        symbol.label, symbol.example = label, var.hint.sizes[order[axis]]
        symbol.axes = frozenset([describe_axis(spec.name, order[axis], label)])
        shape[axis] = symbol.dim()
    if spec.image:
        pixels = g.store.leaf(torch.uint8 if spec.image.uint8 else var.hint.dtype, shape, Origin.DATA)
        g.store.finite.add(pixels)
        return Edge(pixels), normalized(g, pixels, spec.image)
    edge, value = leaf(g, var.hint, shape, Origin.DATA)
    if not spec.is_mask:
        g.store.finite.add(edge.value)
    return edge, value


def leaf(g: GraphContext, hint: TensorHint, shape: list[Size], origin: Origin) -> tuple[Edge, Any]:
    """A tensor like `hint` that no node computes."""
    if hint.dtype.is_complex:
        pairs = g.store.leaf(real_dtype(hint.dtype), [*shape, 2], origin)
        return Edge(pairs, is_complex=True), from_pairs(g, pairs)
    if hint.dtype in INTEGER_DTYPES:
        integers = g.store.leaf(INTEGER_DTYPES[hint.dtype], shape, origin)
        return Edge(integers, grid=hint.grid), g.on_grid(integers, hint.grid or Grid.per_tensor(1, 0))
    value = g.store.leaf(hint.dtype, shape, origin)
    return Edge(value), value


def from_pairs(g: GraphContext, pairs: Value) -> Complex:
    return Complex(g.gather(pairs, -1, 0), g.gather(pairs, -1, 1))


def load(g: GraphContext, stored: Stored) -> Any:
    tensor = stored.tensor
    if tensor.layout != torch.strided:
        return _load_sparse(g, stored)
    if narrow_floats.is_narrow(g, tensor.dtype):
        return narrow_floats.load(g, stored)
    if tensor.is_complex():
        return from_pairs(g, load(g, stored._replace(tensor=torch.view_as_real(tensor.resolve_conj()))))
    if tensor.is_quantized:
        return g.on_grid(load(g, stored._replace(tensor=tensor.int_repr())), Grid.of(tensor))
    if stored.is_weight:
        return g.store.weight(tensor, stored.name or "weight", Origin.BUFFER if stored.is_buffer else Origin.PARAMETER)
    return g.constant(tensor)


def _load_sparse(g: GraphContext, stored: Stored) -> Sparse:
    """It becomes constants, since a checkpoint could hold another number of entries."""
    if (tensor := stored.tensor).is_mkldnn or tensor.dense_dim() or tensor.is_complex():
        refuse("This kind of sparse tensor has no ONNX form. Convert it with to_dense().")
    g.store.built_in.update(filter(None, [stored.name]))
    entries = tensor if tensor.is_sparse else tensor.to_sparse_coo()
    is_coalesced = tensor.is_sparse and tensor.is_coalesced()
    return Sparse(g.constant(entries._values()), g.constant(entries._indices()), tuple(tensor.shape), is_coalesced)


def leave(g: GraphContext, result: Any) -> Edge:
    if isinstance(result, Sparse):
        refuse("ONNX has no sparse outputs. Return x.to_dense() instead.")
    if isinstance(result, NarrowFloat):
        since = BFLOAT16_SINCE if result.dtype == torch.bfloat16 else None
        refuse(
            f"An output cannot be {dtype_name(result.dtype)} here. Return x.float(), or export model.float().",
            since=since,
        )
    if isinstance(result, TensorList):
        return Edge(g.call("sequence::output", result))
    if isinstance(result, Complex):
        return Edge(g.stack(result.parts, -1), is_complex=True)
    if isinstance(result, Quantized):
        if result.scale.const is None or result.zero_point.const is None:
            refuse("A quantized output needs a scale that is fixed at export. Return x.dequantize() instead.")
        return Edge(result.integers, grid=Grid(result.scale.const, result.zero_point.const, result.axis))
    is_float = isinstance(result, float) or (isinstance(result, Number) and result.value.is_floating)
    return Edge(g.tensor(result, torch.get_default_dtype() if is_float else None))
