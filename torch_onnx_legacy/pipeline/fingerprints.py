"""Tells whether the tensors that a program shares with its model still hold what was exported.

It takes checksums, since a tensor's version counter misses writes through `.data` and NumPy, and inference tensors
have none.
"""

import collections
import math
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy.capture.isolation.threads import plain_torch
from torch_onnx_legacy.errors import WeightsChangedError
from torch_onnx_legacy.source.graph import Graph, Stored, reads, variables
from torch_onnx_legacy.tensors.memory import bytes_of

_SMALL_BUFFER = 1 << 16  # Bytes.
_ROW = 1023  # Words. An odd number of flipped top bits does not cancel in a sum.


class Fingerprints:
    def __init__(self, graph: Graph) -> None:
        """Gives `graph` copies of what a mere call of the model may change, such as running statistics."""
        used = {*variables(graph.outputs), *(var for node in graph.nodes for var in reads(node))}
        self._shared: list[tuple[Stored, int]] = []
        self._untaken: collections.deque[Stored] = collections.deque()
        self._allowance = 0.0
        with plain_torch():
            for var, stored in graph.stored.items():
                if var not in used or (tensor := stored.tensor).is_meta or tensor.layout != torch.strided:
                    continue
                if var in graph.written or (stored.is_buffer and tensor.nbytes <= _SMALL_BUFFER):
                    graph.stored[var] = stored._replace(tensor=tensor.clone())
                else:
                    self._untaken.append(stored)

    def take(self, byte_count: float = math.inf) -> None:
        """The checksums of about this many more bytes. The export must take all before it returns."""
        self._allowance += byte_count
        with plain_torch():
            while self._untaken and self._allowance > 0:
                self._shared.append((stored := self._untaken.popleft(), _checksum(stored.tensor)))
                self._allowance -= stored.tensor.nbytes

    def require_unchanged(self, replaced: Collection[str], only: Collection[str] | None = None) -> None:
        """Checks the constants, and the weights of the names `only`, or all, but for those that are `replaced`."""
        self.take()
        with plain_torch():
            changed = [
                repr(stored.name) if stored.name else "a tensor that the model's code refers to"
                for stored, checksum in self._shared
                if not stored.is_weight or (stored.name not in replaced and (only is None or stored.name in only))
                if _checksum(stored.tensor) != checksum
            ]
        if changed:
            more = f" and {len(changed) - 3} more" if changed[3:] else ""
            raise WeightsChangedError(
                f"The program shares the model's weights, which have changed since the export: "
                f"{', '.join(changed[:3])}{more}.\nExport the model again. To keep a program while its model goes on "
                "changing, save it first, or export a copy.deepcopy of the model."
            )


def _checksum(tensor: torch.Tensor) -> int:
    """Over the sums of the rows and of the columns of its 64-bit words, which its device computes at memory speed."""
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    if tensor.untyped_storage().nbytes() == 0:  # Also one that has been freed, as offloading does.
        return 0
    if tensor.nbytes <= _SMALL_BUFFER and tensor.is_cpu:
        return zlib.crc32(bytes_of(tensor.resolve_conj().resolve_neg().contiguous()))
    in_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    dense = in_order.resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    start = -data.storage_offset() % 8
    end = start + max(0, len(data) - start) // (8 * _ROW) * (8 * _ROW)
    sums = _sums(data[start:end].view(torch.int64).view(-1, _ROW)) if end > start else []
    return zlib.crc32(b"".join([bytes_of(data[:start].cpu()), *sums, bytes_of(data[end:].cpu())]))


def _sums(words: torch.Tensor) -> list[Any]:
    """On the host by NumPy, which keeps to one thread, where PyTorch's would wait for the one that writes."""
    if not words.is_cpu:
        return [bytes_of(words.sum(axis).cpu()) for axis in (0, 1)]
    array = np.frombuffer(bytes_of(words), np.int64).reshape(words.shape)
    return [array.sum(0), array.sum(1)]
