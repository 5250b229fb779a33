"""Sparse tensors, as lists of positions and values. No dense form is made unless the model asks for one."""

import dataclasses
from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.lowering.compound import Sparse
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic


@symbolic("aten::sparse_coo_tensor.indices_size")
def from_coordinates(
    g: GraphContext, indices: Value, values: Value, sizes: list[Size], *, dtype: Any = None, is_coalesced: Any = None
) -> Sparse:
    """Needs one number for each position."""
    if values.rank != 1:
        refuse("A sparse tensor with dense axes has no ONNX form. Use index_add on a dense one.")
    return Sparse(g.cast(values, dtype), g.cast(indices, torch.int64), tuple(sizes), bool(is_coalesced))


@symbolic("aten::sparse_coo_tensor.indices")
def from_fixed_coordinates(
    g: GraphContext, indices: Value, values: Value, *, dtype: Any = None, is_coalesced: Any = None
) -> Sparse:
    sizes = [g.as_size(g.call("aten::amax", g.gather(indices, 0, axis))) + 1 for axis in range(indices.shape[0])]
    return from_coordinates(g, indices, values, sizes, dtype=dtype, is_coalesced=is_coalesced)


@symbolic("aten::sparse_compressed_tensor.comp_plain_value_size")
def from_compressed(
    g: GraphContext,
    ends: Value,
    others: Value,
    values: Value,
    sizes: list[Size],
    *,
    dtype: Any = None,
    layout: Any = None,
) -> Sparse:
    """A matrix in the layout CSR or CSC, of a static size."""
    if layout not in (torch.sparse_csr, torch.sparse_csc) or len(sizes) != 2:
        refuse("Of the compressed layouts, only a matrix in CSR or CSC has an ONNX form.")
    lines = g.call("aten::bucketize", g.arange(others.shape[0]), g.cast(ends, torch.int64), right=True) - 1
    axes = [lines, g.cast(others, torch.int64)]
    return from_coordinates(
        g, g.stack(axes if layout == torch.sparse_csr else axes[::-1], 0), values, sizes, dtype=dtype
    )


@symbolic("aten::to_sparse.default", "aten::to_sparse_csr", "aten::_to_sparse.default")
def to_sparse(g: GraphContext, x: Value, dense_dim: Any = None, *, blocksize: Any = None) -> Sparse:
    if blocksize or dense_dim:
        refuse("A sparse tensor with blocks or dense axes has no ONNX form.")
    indices = g.swap_axes(g.call("aten::nonzero", x), 0, 1)
    return Sparse(g.gather(g.flatten(x), 0, _places(g, indices, x.shape)), indices, x.shape, True)


def _places(g: GraphContext, indices: Value, sizes: dims.Shape) -> Value:
    """In the flattened tensor."""
    places = g.gather(indices, 0, 0)
    for axis, size in enumerate(sizes[1:], 1):
        places = places * size + g.gather(indices, 0, axis)
    return places


def _summed(g: GraphContext, count: Size, places: Value, rows: Value) -> Value:
    return g.call("aten::index_add", g.full([count, *rows.shape[1:]], 0, rows.dtype), 0, places, rows)


@symbolic("sparse::to_dense", "sparse::_to_dense")
def to_dense(g: GraphContext, x: Sparse, dtype: Any = None, masked_grad: Any = None) -> Value:
    return g.cast(g.reshape(_summed(g, x.numel, _places(g, x.indices, x.shape), x.values), x.shape), dtype)


@symbolic("sparse::coalesce")
def coalesce(g: GraphContext, x: Sparse) -> Sparse:
    if x.is_coalesced:
        return x
    places, inverse, _ = g.call("aten::_unique2", _places(g, x.indices, x.shape), True, True, False)
    axes = [g.op("Mod", places / dims.product(x.shape[axis + 1 :]), size) for axis, size in enumerate(x.shape)]
    return Sparse(_summed(g, places.shape[0], inverse, x.values), g.stack(axes, 0), x.shape, True)


symbolic("sparse::values", "sparse::_values")(lambda g, x: _entries(x).values)
symbolic("sparse::indices", "sparse::_indices")(lambda g, x: _entries(x).indices)
symbolic("sparse::size", "sparse::sym_size")(lambda g, x, dim: x.shape[dim])
symbolic("sparse::detach", "sparse::clone", "sparse::alias")(lambda g, x: x)
symbolic("sparse::neg")(lambda g, x: dataclasses.replace(x, values=-x.values))


def _entries(x: Sparse) -> Sparse:
    if not x.is_coalesced:
        refuse("The order of the entries is not defined here. Call coalesce() first, on a tensor in the COO layout.")
    return x


symbolic("sparse::to_sparse_csr")(lambda g, x, dense_dim=None: coalesce(g, x))


@symbolic("sparse::add")
def add(g: GraphContext, a: Any, b: Sparse, alpha: Any = 1) -> Any:
    if not isinstance(a, Sparse):
        return g.call("aten::add", a, to_dense(g, b), alpha)
    values = g.call("aten::cat", [a.values, g.scale(b.values, alpha)], 0)
    return Sparse(values, g.concat([a.indices, b.indices], 1), a.shape, False)


symbolic("sparse::sub")(lambda g, a, b, alpha=1: add(g, a, b, -alpha))
symbolic("sparse::_sparse_sum.default", "sparse::sum.default")(
    lambda g, x, dtype=None: g.call("aten::sum", g.cast(x.values, dtype))
)


@symbolic("sparse::to", "sparse::_to_copy")
def to(g: GraphContext, x: Sparse, *options: Any, dtype: Any = None, **_: Any) -> Sparse:
    return dataclasses.replace(x, values=g.call("aten::to", x.values, *options, dtype=dtype))


@symbolic("sparse::transpose")
def transpose(g: GraphContext, x: Sparse, first: int, second: int) -> Sparse:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return Sparse(x.values, g.gather(x.indices, 0, g.constant(order)), tuple(x.shape[axis] for axis in order), False)


symbolic("sparse::t", "sparse::numpy_T", "sparse::mT")(lambda g, x: transpose(g, x, -1, -min(x.rank, 2)))


def _scaled(name: str, g: GraphContext, x: Any, factor: Any) -> Sparse:
    """By a number, or by a dense tensor that broadcasts to it."""
    x, factor = (x, factor) if isinstance(x, Sparse) else (factor, x)
    if isinstance(factor, Sparse):
        refuse("Only one of the two may be sparse. Convert the other with to_dense().")
    if isinstance(factor, Value) and factor.rank:
        x, last = coalesce(g, x), zip(range(x.rank - factor.rank, x.rank), factor.shape)
        factor = g.call("aten::index", factor, [g.op("Mod", g.gather(x.indices, 0, axis), n) for axis, n in last])
    return dataclasses.replace(x, values=g.call(name, x.values, factor))


symbolic("sparse::mul")(partial(_scaled, "aten::mul"))
symbolic("sparse::div.Tensor", "sparse::div.Scalar")(partial(_scaled, "aten::div"))


@symbolic("sparse::mm", "sparse::matmul", "sparse::mv", "sparse::_sparse_mm.default")
def product(g: GraphContext, a: Any, b: Any) -> Value:
    """One side is dense. Slower below opset 16, where it sorts."""
    if (isinstance(a, Sparse) and isinstance(b, Sparse)) or (a if isinstance(a, Sparse) else b).rank != 2:
        refuse("Only the product of a sparse matrix and a dense tensor has an ONNX form. Use to_dense().")
    if isinstance(b, Sparse):
        return g.swap_axes(product(g, transpose(g, b, 0, 1), g.swap_axes(a, -1, -min(a.rank, 2))), -1, -min(a.rank, 2))
    axis = -min(b.rank, 2)
    rows = g.gather(g.move_axis(b, axis, 0), 0, g.gather(a.indices, 0, 1))
    terms = rows * g.along(a.values, 0, b.rank)
    return g.move_axis(_summed(g, a.shape[0], g.gather(a.indices, 0, 0), terms), 0, axis)


@symbolic("sparse::bmm")
def batched_product(g: GraphContext, a: Sparse, b: Value) -> Value:
    """As one matrix with the batch on its diagonal."""
    (count, height, width), (batch, rows, columns) = a.shape, (g.gather(a.indices, 0, axis) for axis in range(3))
    indices = g.stack([batch * height + rows, batch * width + columns], 0)
    blocks = Sparse(a.values, indices, (count * height, count * width), False)
    return g.reshape(product(g, blocks, g.flatten(b, 0, 1)), [count, height, b.shape[2]])


@symbolic("sparse::addmm", "sparse::_sparse_addmm")
def addmm(g: GraphContext, c: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Value:
    result = g.scale(product(g, a, b), alpha)
    return result if beta == 0 else result + g.scale(c, beta)


@symbolic("sparse::linear")
def linear(g: GraphContext, x: Any, weight: Any, bias: Value | None = None) -> Value:
    result = product(g, x, g.call("aten::t", weight))
    return result if bias is None else result + bias


@symbolic("sparse::_sparse_sum.dim", "sparse::sum.dim_IntList")
def sum_(g: GraphContext, x: Sparse, axes: list[int], keepdim: bool = False, *, dtype: Any = None) -> Sparse:
    """Over some of the axes, without `keepdim`."""
    kept = [axis for axis in range(x.rank) if axis not in {axis_of(x.rank, own) for own in axes or ()}]
    if keepdim or not axes or not kept:
        refuse("Only a sum over some of the axes, without keepdim, has an ONNX form. Use to_dense().")
    sizes = tuple(x.shape[axis] for axis in kept)
    return coalesce(g, Sparse(g.cast(x.values, dtype), g.gather(x.indices, 0, g.constant(kept)), sizes, False))


@symbolic("sparse::_sparse_softmax.int")
def softmax(g: GraphContext, x: Sparse, dim: int, dtype: Any = None) -> Sparse:
    """For a matrix."""
    if x.rank != 2:
        refuse("Only the softmax of a sparse matrix has an ONNX form.")
    x, other = coalesce(g, x), 1 - axis_of(2, dim)
    values, groups = g.cast(x.values, dtype), g.gather(x.indices, 0, other)
    zeros = g.full([x.shape[other]], 0, values.dtype)
    largest = g.call("aten::scatter_reduce", zeros, 0, groups, values, "amax", include_self=False)
    powers = g.op("Exp", values - g.gather(largest, 0, groups))
    return dataclasses.replace(x, values=powers / g.gather(_summed(g, x.shape[other], groups, powers), 0, groups))
