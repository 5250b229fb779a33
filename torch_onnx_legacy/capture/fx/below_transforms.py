"""Makes `torch.export` record below autograd and `vmap`, where only plain operators are left."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._functorch import eager_transforms
from torch.export import _trace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from torch_onnx_legacy.capture.fx.decomposition import primitives_as_aten
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute
from torch_onnx_legacy.capture.transforms import unfuse_flex_attention

aten = torch.ops.aten


def record_below_transforms(undo: ExitStack, is_dynamic: bool) -> None:
    """Attention takes its plain form, whose derivative is made of plain operators too."""
    make_fx = _trace.make_fx
    # Its arguments repeat the input's sizes, which only this capture knows to be the same.
    norm = aten.native_group_norm_backward.default
    table = {**primitives_as_aten(), norm: decomposition_table[norm]}

    def below(*args: Any, **kwargs: Any) -> Any:
        return make_fx(*args, **{**kwargs, "pre_dispatch": False, "decomposition_table": table})

    set_attribute(undo, _trace, "make_fx", below)
    undo.enter_context(sdpa_kernel(SDPBackend.MATH))
    unfuse_flex_attention(undo)
    if is_dynamic:
        replace_body(undo, eager_transforms._jvp_with_argnums, _jvp)
    for operator, definition in _DEFINITIONS.items():
        _define(undo, operator, definition)


def _jvp(original: Any, function: Any, primals: Any, tangents: Any, argnums: Any, **options: bool) -> Any:
    """Forward mode fixes every size. A `vjp` is linear, so the `vjp` of that is the same product."""
    argnums = (argnums,) if isinstance(argnums, int) else argnums
    result, pull, *aux = eager_transforms._vjp_with_argnums(
        function, *primals, argnums=argnums, has_aux=options["has_aux"]
    )
    push = torch.func.vjp(pull, pytree.tree_map(torch.zeros_like, result))[1]
    return result, push(tangents)[0], *aux


def _define(undo: ExitStack, operator: Any, definition: Callable[..., Any]) -> None:
    """Autograd differentiates the steps of `definition`, and not the operator."""
    key = torch.DispatchKey.Autograd
    undo.callback(operator._dispatch_cache.clear)
    set_attribute(undo, operator, "py_kernels", {**operator.py_kernels, key: definition})
    operator._dispatch_cache.clear()


def _distances(a: torch.Tensor, b: torch.Tensor, order: float, mode: Any) -> torch.Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


def _pair_distances(x: torch.Tensor, order: float = 2) -> torch.Tensor:
    first, second = torch.triu_indices(x.size(0), x.size(0), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], order, -1)


# PyTorch has their derivatives only as kernels.
_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten._cdist_forward.default: _distances,
    aten._pdist_forward.default: _pair_distances,
    aten.grid_sampler_2d.default: decomposition_table[aten.grid_sampler_2d.default],
}
