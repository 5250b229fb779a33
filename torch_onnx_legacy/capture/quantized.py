"""Prepares quantized modules for a trace: unpacks their weights, and stops their observers from updating.

Modules are recognized by their buffers and not by class, since `torch.ao.quantization` is leaving PyTorch.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from torch_onnx_legacy.errors import CaptureError
from torch_onnx_legacy.source.graph import Operator
from torch_onnx_legacy.source.packed import Packed

_GEOMETRY = ("stride", "padding", "output_padding", "dilation")
_GRID_STATE = ("fake_quant_enabled", "scale", "zero_point")


class PackedParameters:
    """The tracer accepts a packed object only as an attribute of the script module that it is given for `self`."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._objects: dict[str, tuple[str, Any]] = {}
        for path, module in modules:
            for attribute, value in vars(module).items():
                if type(value) is torch.ScriptObject:
                    self._objects[f"packed{len(self._objects)}"] = _prefix(path, attribute), value

    def holder(self) -> Any:
        if not self._objects:
            return None
        builder = torch.ConcreteModuleTypeBuilder(nn.Module)  # type: ignore[call-arg]
        for key, (_, value) in self._objects.items():
            builder.add_attribute(key, value._type(), False, False)  # type: ignore[attr-defined]
        holder = torch._C._create_module_with_type(builder.build().jit_type)  # type: ignore[attr-defined]
        for key, (_, value) in self._objects.items():
            holder.setattr(key, value)
        return holder

    def read(self, scope: str) -> Any:
        """The argument for the tracer's attribute `scope`; a recurrent cell gives a list of two. None if unknown."""
        return _unpack(*self._objects[scope.rpartition(".")[2]])


def unpack(dotted: str, packed: Any) -> Any:
    """The argument for the packed object that a scripted module has under this dotted name."""
    return _unpack(_prefix(*dotted.rpartition(".")[::2]), packed)


def _prefix(path: str, attribute: str) -> str:
    parts = [
        part for part in (*path.split("."), attribute) if part not in ("", "_packed_params", "_packed_weight", "param")
    ]
    return "".join(f"{part.removeprefix('_packed_weight_')}." for part in parts)


def _unpack(name: str, packed: Any) -> Any:
    kind = packed._type().name()
    if kind == "LinearPackedParamsBase":
        weight, bias = packed.unpack()
        return Packed(name, weight, bias, original=packed)
    if kind == "EmbeddingPackedParamsBase":
        return Packed(name, packed.unpack(), original=packed)
    if kind in ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
        geometry: Any = {key: tuple(getattr(packed, key)()) for key in _GEOMETRY}
        weight, bias = packed.unpack()
        return Packed(
            name, weight, bias, **geometry, groups=packed.groups(), transpose=packed.transpose(), original=packed
        )
    if kind == "CellParamsBase":
        _, _, _, flags, layers = packed.__getstate__()[0]
        unpacked = (_unpack(f"{name}{role}.", layer) for role, layer in zip(("ih", "hh"), layers))
        return [dataclasses.replace(layer, reduce_range=any(flags), original=packed) for layer in unpacked]
    return None


@functools.lru_cache(maxsize=4096)
def without_observing(operator: Operator) -> Operator:
    """Drop the writes from a fused fake quantizer's schema: they go to its observer, which an export switches off."""
    if operator.name != "aten::fused_moving_avg_obs_fake_quant":
        return operator
    parameters = (p._replace(is_viewed=False, is_written=False) for p in operator.parameters)
    return dataclasses.replace(operator, parameters=tuple(parameters))


def is_fake_quantizer(module: nn.Module) -> bool:
    return "fake_quant_enabled" in module._buffers


def _is_observer(module: nn.Module) -> bool:
    return "min_val" in module._buffers and hasattr(type(module), "calculate_qparams")


def prepare(module: nn.Module, path: str) -> None:
    """Make a module fit to trace: an observer must use what it has seen so far. The caller restores the module."""
    if is_fake_quantizer(module):
        enabled, scale, zero_point = (getattr(module, name, None) for name in _GRID_STATE)
        has_default = scale is not None and bool(enabled.all() and (scale == 1).all() and not zero_point.any())  # type: ignore[union-attr]
        if has_default and _has_seen_nothing(module._modules.get("activation_post_process")):
            _fail_when_called(module, path)
        for switch in ("observer_enabled", "static_enabled"):
            if (flag := module._buffers.get(switch)) is not None:
                module._buffers[switch] = torch.zeros_like(flag)
    elif "_all_weight_values" in module._modules:
        vars(module)["forward_packed"] = functools.partial(_forward_packed, module)
        vars(module)["check_forward_args"] = lambda *_: None
    elif _is_observer(module):
        vars(module)["forward"] = lambda x: x
        if _has_seen_nothing(module):
            _fail_when_called(module, path)


def _forward_packed(layer: Any, sequence: Any, state: Any = None) -> Any:
    """A dynamically quantized recurrent layer would make a Python int of the batch's size, here and in its checks."""
    data, batch_sizes, order, inverse_order = sequence
    output, state = layer.forward_impl(data, state, batch_sizes, batch_sizes[0], order)
    return sequence._replace(data=output), layer.permute_hidden(state, inverse_order)


def _has_seen_nothing(observer: Any) -> bool:
    least = getattr(observer, "min_val", None)
    return least is not None and bool((least == math.inf).all())


def _fail_when_called(module: nn.Module, path: str) -> None:
    def forward(*_: Any) -> None:
        raise CaptureError(
            f"The observer {path or type(module).__name__!r} is not calibrated, so it has no scale. "
            "Run the model on representative inputs with its observers enabled, then export it."
        )

    vars(module)["forward"] = forward
