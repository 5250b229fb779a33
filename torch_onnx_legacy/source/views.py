"""Which results share memory with an argument, and how a write through such a view reaches its base."""

import enum
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.source.graph import Node, Operator, TensorHint, Var, row_major_strides, substitute, variables

Emit = Callable[..., Var]
"""(operator, *args): appends a node and returns its result."""


def _names(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# These change a tensor's shape and none of its elements, so they are views under an in-place name.
RELABELS = _names("squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_ as_strided_ detach_")
_QUANTIZED = (torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_DROPOUTS = _names("dropout feature_dropout alpha_dropout feature_alpha_dropout")
# Their schemas promise a new tensor, but they may return an argument or a view of it.
_UNDECLARED = _DROPOUTS | _names(
    "type_as einsum sum_to_size atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid _unsafe_view "
    "unsafe_chunk unsafe_split unsafe_split_with_sizes conj_physical dequantize cartesian_prod"
)
# Their schemas promise a view, but they may copy: the first group by the argument's strides.
_COPY_BY_LAYOUT = _names("reshape reshape_as flatten ravel contiguous")
_MAY_COPY = _COPY_BY_LAYOUT | _names("to resolve_conj resolve_neg")

_IDENTITIES = _DROPOUTS | _names("alias detach to type_as contiguous lift_fresh positive resolve_conj resolve_neg")
_RESHAPES = _names(
    "view view_as reshape reshape_as _unsafe_view flatten unflatten ravel squeeze unsqueeze "
    "atleast_1d atleast_2d atleast_3d"
)
_OWN_INVERSES = _names("transpose t numpy_T mT swapaxes swapdims")
# Several of their elements can be one element of the base.
_OVERLAPPING = _names("expand expand_as broadcast_to broadcast_tensors meshgrid unfold") | {"alias::strided"}
SPLITS = _names("split split_with_sizes chunk unsafe_chunk unsafe_split unsafe_split_with_sizes")
_INVERSES = {
    "aten::slice": "aten::slice_scatter",
    "aten::select": "aten::select_scatter",
    "aten::diagonal": "aten::diagonal_scatter",
}


class Sharing(enum.Enum):
    NO = enum.auto()
    YES = enum.auto()
    # The same, but other sizes may decide otherwise: a transposed matrix of one row is still contiguous.
    NO_AT_THIS_SIZE = enum.auto()
    YES_AT_THIS_SIZE = enum.auto()


SHARED = (Sharing.YES, Sharing.YES_AT_THIS_SIZE)


def targets(node: Node) -> list[Var]:
    """The tensors whose elements the node writes."""
    if node.operator.name in RELABELS:
        return []
    return list(variables(arg for p, arg in zip(node.operator.parameters, node.args) if p.is_written))


def possible_base(node: Node, index: int) -> Var | None:
    """The argument with which output `index` may share memory."""
    operator = node.operator
    if operator.name in _UNDECLARED:
        base = node.args[1 if operator.name == "aten::einsum" else 0]
        if isinstance(base, list):
            base = base[index] if len(base) == len(node.outputs) else None
    else:
        base = next((arg for p, arg in zip(operator.parameters, node.args) if p.is_viewed), None)
    return base if isinstance(base, Var) and base.number is None else None


def is_identity(node: Node) -> bool:
    """Whether a result that shares memory is the argument itself, as that of an in-place operator is."""
    return node.operator.name in _IDENTITIES or any(p.is_written for p in node.operator.parameters)


def may_overlap(view: Node) -> bool:
    return view.operator.name in _OVERLAPPING


def may_offset(view: Node) -> bool:
    """Whether the view can start elsewhere in memory than its base."""
    return view.operator.name not in _RESHAPES | _OWN_INVERSES | {"aten::permute"}


def keeps_dtype(view: Node, index: int, base: Var | None) -> bool:
    before, after = base.hint if base else None, view.outputs[index].hint
    return before is None or after is None or before.dtype == after.dtype


def with_base(view: Node, base: Var | None, other: Var, read: Callable[[Var], Var]) -> list[Any]:
    """The arguments that make the same view of `other`. `read` gives the remaining ones."""
    return substitute(view.args, lambda var: other if var is base else read(var))


def sharing(node: Node, index: int, base: Var) -> Sharing:
    """Whether output `index` did share the memory of `base` on the example."""
    name = node.operator.name
    if name in _DROPOUTS:
        return Sharing.NO if node.args[2] and node.args[1] else Sharing.YES
    if name not in _MAY_COPY and name not in _UNDECLARED:
        return Sharing.YES
    hint, result = base.hint, node.outputs[index].hint
    assert hint is not None and result is not None
    if hint.dtype != result.dtype:
        return Sharing.NO
    if name == "aten::to":
        same_layout = node.argument("memory_format") is None or hint.strides == result.strides
        return Sharing.YES if same_layout and not node.argument("copy") else Sharing.NO
    shared = _shares_when_run(node, index, base)
    if name in _COPY_BY_LAYOUT and deciding_axes(base, shared):
        return Sharing.YES_AT_THIS_SIZE if shared else Sharing.NO_AT_THIS_SIZE
    return Sharing.YES if shared else Sharing.NO


def _blank(hint: TensorHint) -> torch.Tensor:
    dtype = torch.uint8 if hint.dtype in _QUANTIZED else hint.dtype  # Those have no tensor without a scale.
    return torch.empty_strided(hint.sizes, hint.strides, dtype=dtype)


def _shares_when_run(node: Node, index: int, base: Var) -> bool:
    assert base.hint is not None
    memory = _blank(base.hint)

    def example(var: Var) -> Any:
        return memory if var is base else var.number if var.hint is None else _blank(var.hint)

    result = node.operator.run(substitute(node.args, example))
    result = result[index] if isinstance(result, (list, tuple)) else result
    return releases.storage_of(result) is releases.storage_of(memory)


def write_back(emit: Emit, replay: Callable[[Var], list[Var]], view: Node, index: int, base: Var, new: Var) -> Var:
    """`base` after its view, output `index` of `view`, has been overwritten with `new`.

    `replay` applies `view` to another base.
    """
    name, rest = view.operator.name, view.args[1:]
    if name in _IDENTITIES:
        return new
    if name in _RESHAPES and view.operator.overload != "dtype":
        return emit(Operator("aten::reshape_as"), new, base)
    if name in _OWN_INVERSES:
        return replay(new)[0]
    if name in _INVERSES:
        return emit(Operator(_INVERSES[name]), base, new, *rest)
    if name == "aten::permute" and not any(isinstance(axis, Var) for axis in rest[0]):
        order = [axis % len(rest[0]) for axis in rest[0]]
        return emit(view.operator, new, [order.index(axis) for axis in range(len(order))])
    if name == "aten::movedim":
        return emit(view.operator, new, rest[1], rest[0])
    if name == "aten::narrow":
        return emit(Operator("alias::narrow_scatter"), base, new, *rest[:2])
    if name == "aten::unbind":
        return emit(Operator("aten::select_scatter"), base, new, rest[0], index)
    if name in SPLITS:
        pieces = [new if position == index else piece for position, piece in enumerate(replay(base))]
        return emit(Operator("aten::cat"), pieces, view.argument("dim"))
    if not keeps_dtype(view, index, possible_base(view, index)):
        return emit(Operator("alias::retype"), base, new, name)
    # Any other view: apply it to the base's element numbers, which tells where each new element belongs.
    positions = replay(emit(Operator("alias::positions"), base))[index]
    return emit(Operator("alias::put"), base, positions, new)


def deciding_axes(var: Var, shared: bool) -> list[tuple[Var, int]]:
    """The axes, of `var` and of its bases, whose sizes could change whether reshaping `var` copies."""
    if var.hint is None:
        return []
    if not shared:
        return _all_axes([var, *_rivals(var)])
    found = _short_axes(var) if var.hint.strides != row_major_strides(var.hint.sizes) else []
    # A view can be dense by chance: a transposed empty matrix, or a slice that happened to keep a whole row.
    while (view := var.producer) is not None and (base := possible_base(view, view.outputs.index(var))) is not None:
        if base.hint is None or view.operator.name == "aten::contiguous":
            break
        if not _stays_dense(view):
            found += _short_axes(var)
            axis = view.argument("dim")
            if isinstance(axis, int) and var.hint is not None and var.hint.sizes == base.hint.sizes:
                found.append((base, axis))
        var = base
    return found + _all_axes(_rivals(var))


def _rivals(var: Var) -> list[Var]:
    """The operands of the operator behind `var` whose sizes decide in which order its axes lie in memory."""
    while (node := var.producer) is not None and var.hint is not None and len(var.hint.sizes) > 1:
        name, operands = node.operator.name, [x for x in variables(node.args) if x.hint is not None and x.hint.sizes]
        is_pointwise = torch.Tag.pointwise in getattr(node.operator.function, "tags", ())
        # The first operand sets the order, but not along an axis of size 1.
        if name == "aten::einsum" or (is_pointwise and len(operands) > 1 and any(map(_is_permuted, operands))):
            return operands
        if not operands or not (is_pointwise or name.endswith("_like") or name in _names("sort argsort to _to_copy")):
            break
        var = operands[0]  # The result takes its layout.
    return []


def _is_permuted(var: Var) -> bool:
    strides = [stride for stride in (var.hint.strides if var.hint else ()) if stride]
    return strides != sorted(strides, reverse=True)


def _all_axes(tensors: list[Var]) -> list[tuple[Var, int]]:
    return [(var, axis) for var in tensors for axis in range(len(var.hint.sizes if var.hint else ()))]


def layout_conditions(copy: Node, var: Var) -> list[tuple[Var, int, Var | None]] | None:
    """What must stay as it is for `copy`, a `contiguous` or a `flatten` of `var`, to go on copying.

    Each is a tensor and an axis: whether that is longer than 1, or with a second tensor, whether the two sizes are
    equal, as when a slice keeps a whole axis. None if more than that decides, as a slice's step does.
    """
    result = copy.outputs[0].hint
    if copy.operator.name not in ("aten::contiguous", "aten::flatten") and (result is None or len(result.sizes) != 1):
        return None
    found: list[tuple[Var, int, Var | None]] = []
    while var.hint is not None:
        found += [(var, axis, None) for axis in range(len(var.hint.sizes))]
        if (view := var.producer) is None or (base := possible_base(view, view.outputs.index(var))) is None:
            return found + [(rival, axis, None) for rival, axis in _all_axes(_rivals(var))]
        if view.operator.name in SPLITS | _names("slice narrow") and view.argument("step", 1) == 1:
            found.append((var, view.argument("dim"), base))
        elif view.operator.name not in _IDENTITIES | _RESHAPES | _OWN_INVERSES | _names(
            "permute movedim select unbind expand"
        ):
            break
        var = base
    return None


def _short_axes(var: Var) -> list[tuple[Var, int]]:
    return [(var, axis) for axis, size in enumerate(var.hint.sizes if var.hint else ()) if size <= 1]


def _stays_dense(view: Node) -> bool:
    """Whether this view of a dense tensor is dense at every size."""
    if is_identity(view) or view.operator.name in _RESHAPES:
        return True
    if view.argument("step", 1) != 1:
        return False
    end = view.argument("end", 0)
    keeps_all = view.argument("start") in (None, 0) and (end is None or (isinstance(end, int) and end > 2**62))
    return keeps_all or view.argument("dim") == 0
