"""The signs that a file gives to singular vectors and eigenvectors, which PyTorch leaves to LAPACK.

A vector's product with `1 / (i + OFFSET)` is positive. No vector of small whole numbers is orthogonal to that.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

OFFSET = math.pi


def _signs(columns: torch.Tensor) -> torch.Tensor:
    weights = 1 / (torch.arange(columns.shape[-2], device=columns.device) + OFFSET)
    product = (columns * weights[:, None]).sum(-2, keepdim=True)
    return torch.where(product == 0, 1, product.sgn().conj_physical())


def _completed(columns: torch.Tensor, count: int) -> torch.Tensor:
    """The further columns of a full SVD are any basis of what is left. A file has Householder's."""
    further = torch.linalg.qr(columns[..., :count], mode="complete").Q[..., count:]
    return torch.cat([columns[..., :count], further * _signs(further)], -1)


def as_in_a_file(func: Any, args: Any, compute: Callable[[], Any]) -> Any:
    """The results of an operator, with a file's choice of vectors if it is a factorization."""
    results = compute()
    if func is torch.ops.aten._linalg_eigh.default and results[1].numel():
        results[1].mul_(_signs(results[1]))
    elif func is torch.ops.aten._linalg_svd.default and results[0].numel() and not results[0].is_complex():
        u, values, vh = results
        count, signs = values.shape[-1], _signs(vh.mT)
        u[..., :count].mul_(signs[..., :count])
        vh.mul_(signs.mT)
        for columns in (u, vh.mT):
            if columns.shape[-1] > count:
                columns.copy_(_completed(columns, count))
    return results
