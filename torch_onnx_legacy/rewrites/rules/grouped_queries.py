"""Grouped-query attention multiplies by each key and value head where it lies, and copies none."""

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.rewrites.table import When, rule


def _source(x: Value | None, op_type: str) -> Value | None:
    return x.producer.inputs[0] if x is not None and x.producer and x.producer.op_type == op_type else None


def shared_heads(g: Builder, repeated: Value) -> Value | None:
    """x[n, 3, k, d], if `repeated` has each of its heads several times in a row, as [n, 9, k, d]."""
    copies = _source(repeated, "Reshape")
    single = _source(copies, "Expand")
    if copies is None or single is None or not all(x.has_rank and x.rank == 5 for x in (single, copies)):
        return None
    batch, groups, times, *rest = copies.shape
    if not dims.is_static([groups, times]) or None in copies.shape:
        return None
    is_repeated = (single.shape, repeated.shape) == ((batch, groups, 1, *rest), (batch, groups * times, *rest))
    return g.squeeze(single, [2]) if is_repeated else None


@rule("MatMul", When.ALWAYS)
def _by_repeated_heads(g: Builder, a: Value, b: Value) -> Value | None:
    """a[n, 9, q, d] @ repeat(b[n, 3, d, k]) -> a[n, 3, 3 * q, d] @ b[n, 3, d, k], and back to nine heads.

    Otherwise each token of a decoder would first copy its whole cache three times.
    """
    if not (a.has_rank and b.has_rank and a.rank == b.rank == 4) or g.replacing or not g.has("Reshape"):
        return None
    turned = _source(b, "Transpose")
    if turned is not None and b.producer and tuple(b.producer.attributes.get("perm", ())) != (0, 1, 3, 2):
        return None
    if None in a.shape or a.origin is not Origin.DATA or a.shape[1] != b.shape[1]:
        return None
    if (shared := shared_heads(g, b if turned is None else turned)) is None:
        return None
    heads, groups = a.shape[1], shared.shape[1]
    stacked = g.reshape(a, [a.shape[0], groups, heads // groups * a.shape[2], a.shape[3]])
    product = g.op("MatMul", stacked, shared if turned is None else g.swap_axes(shared, 2, 3))
    return g.reshape(product, [product.shape[0], heads, a.shape[2], product.shape[3]])
