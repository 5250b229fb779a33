"""Cases from PyTorch's own operator database, each a function of tensors with its example."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

DTYPES = {"float32": torch.float32, "int64": torch.int64, "bool": torch.bool}
_NO_SINGLE_ANSWER = re.compile(
    r"rand|empty|dropout|bernoulli|multinomial|normal($|\.)|uniform|cauchy|exponential$|geometric|rrelu|lowrank"
    r"|fractional_max_pool|multi_head_attention_forward|svd$|eig|qr$|geqrf|resize_"
)
_NOT_FOR_INFERENCE = re.compile(r"jiterator|sparse|_backward|\.grad|^(item|equal|allclose)$")
_UNRUNNABLE = (torch.bfloat16, torch.complex32)  # NumPy, through which the runtime is fed, has no such types.
_CASTS_TO_UNRUNNABLE = re.compile(r"^(bfloat16|chalf)$")
_ANY_INDEX_OF_A_TIE = re.compile(r"topk|sort$|kthvalue|^mode|median")


@dataclasses.dataclass(frozen=True)
class Case:
    info: Any
    dtype_name: str

    @property
    def name(self) -> str:
        return f"{self.info.full_name}[{self.dtype_name}]"

    def samples(self, most: int) -> list[tuple[Callable[..., Any], tuple[torch.Tensor, ...]]]:
        """Up to `most` samples, spread over those that eager PyTorch accepts."""
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = [_as_function(self.info.op, s) for s in self.info.sample_inputs("cpu", DTYPES[self.dtype_name])]
            found = [sample for sample in found if sample is not None]
        return found if len(found) <= most else [found[i * (len(found) - 1) // (most - 1)] for i in range(most)]


def cases(dtype_names: tuple[str, ...] = ("float32", "int64")) -> Iterator[Case]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if any(names.search(info.full_name) for names in (_NO_SINGLE_ANSWER, _NOT_FOR_INFERENCE, _CASTS_TO_UNRUNNABLE)):
            continue
        for name in dtype_names:
            has_ties = name != "float32" and _ANY_INDEX_OF_A_TIE.search(info.full_name)
            if info.supports_dtype(DTYPES[name], "cpu") and not has_ties:
                yield Case(info, name)


def _as_function(
    operator: Callable[..., Any], sample: Any
) -> tuple[Callable[..., Any], tuple[torch.Tensor, ...]] | None:
    leaves, layout = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    example = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))

    def function(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten(
            [next(given) if isinstance(x, torch.Tensor) else x for x in leaves], layout
        )
        return operator(*args, **kwargs)

    if sample.kwargs.get("dropout_p") or not all(x.layout == torch.strided and x.numel() for x in example):
        return None
    example = tuple(x.detach().contiguous().clone() for x in example)
    try:
        results = pytree.tree_leaves(function(*(x.clone() for x in example)))
    except Exception:
        return None
    is_dense = all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in results)
    return (function, example) if results and is_dense and all(x.dtype not in _UNRUNNABLE for x in results) else None
