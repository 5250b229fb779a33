"""A scripted `nn.TransformerEncoder`'s nested tensor, as a dense one and a mask: see `transformer_encoder.py`."""

from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.capture.libraries.transformer_encoder import hidden_keys, with_zeros
from torch_onnx_legacy.capture.script.boundary import Boundary
from torch_onnx_legacy.capture.script.statements import Statement

_PACK = "aten::_nested_tensor_from_mask"
_FUSED = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")
_MASK_OF_KEYS = 1


class Nesting:
    def __init__(self, boundary: Boundary) -> None:
        self._boundary = boundary
        self._checked: Any = None
        """The latest tensor whose mask was checked for padding at the end."""
        self._checks_mask = False
        self._kept: Any = None
        """The mask of the nested tensor that is on its way through the layers."""
        self.handlers: dict[str, Callable[..., Any]] = {
            f"{_PACK}_left_aligned": self._check,
            _PACK: self._pack,
            "aten::to_padded_tensor": self._unpack,
        }

    def takes_fast_path(self, call: Statement) -> bool:
        """The answer to `get_fastpath_enabled()`. Only an encoder that may pack, and then its layers, take it."""
        return self._kept is not None or call.node.owningBlock().findNode(_PACK) is not None

    def with_mask(self, statement: Statement, args: list[Any]) -> list[Any]:
        """The arguments of an operator, which for attention hide the positions that a nested tensor would lack."""
        if self._kept is None or statement.kind not in _FUSED:
            return args
        given = {"mask": self._call(hidden_keys), "mask_type": _MASK_OF_KEYS}
        return [given.get(parameter.name, arg) for parameter, arg in zip(statement.operator.parameters, args)]

    def _call(self, function: Callable[..., torch.Tensor], *args: Any) -> Any:
        return self._boundary.call_python(function, [*args, self._kept, self._checks_mask], [torch.TensorType.get()])

    def _check(self, x: Any, kept: Any) -> bool:
        self._checked = x
        return True  # `with_zeros` makes the check, at run time.

    def _pack(self, x: Any, kept: Any, *_: Any) -> Any:
        self._kept, self._checks_mask = kept, x is self._checked
        return x

    def _unpack(self, x: Any, fill: float, sizes: Any) -> Any:
        if self._kept is None or fill != 0 or sizes is None:
            raise TypeError("ONNX has no nested tensors. Use a padded tensor and a mask")
        result = self._call(with_zeros, x)
        self._kept = self._checked = None
        return result
