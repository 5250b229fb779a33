"""Patches what the tracer loses or fixes at the example's sizes: `x.data`, `resize_`, `torch.tensor([h, w])`."""

import math
import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.utils import dlpack

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.common_patches import DATA, patch_data
from torch_onnx_legacy.capture.isolation.patching import replace_body
from torch_onnx_legacy.capture.recording.intercepts import Method, intercept, untraced
from torch_onnx_legacy.capture.recording.recorder import Recorder, active, journal
from torch_onnx_legacy.source.ambiguity import RESIZED
from torch_onnx_legacy.source.graph import Frozen, Var, hint_of
from torch_onnx_legacy.source.location import format_stack
from torch_onnx_legacy.source.views import deciding_axes


def patch_tensors(undo: ExitStack) -> None:
    methods: dict[str, Method] = {
        "__iter__": _iterate,
        "__deepcopy__": lambda recorder, frame, original, x, memo: x.clone(),
        "__copy__": lambda recorder, frame, original, x: x.detach(),
        "new": _new,
        "resize_": _resize,
        "resize_as_": lambda recorder, frame, original, x, other: x.resize_(other.shape),
        "split": _split,
        "sum_to_size": _on_alias,
        "diff": _on_alias,
        "contiguous": _contiguous,
    }
    intercept(undo, torch.Tensor, methods, __copy__=_plain_copy)
    intercept(undo, torch, {"tensor": _from_list, "as_tensor": _from_list, "diff": _on_alias})
    intercept(undo, torch, {"sparse_coo_tensor": _sparse})
    intercept(undo, torch._C, {"_infer_size": _infer_size})
    replace_body(undo, torch.broadcast_tensors, _broadcast_tensors)
    replace_body(undo, dlpack.from_dlpack, _from_dlpack)
    patch_data(undo, lambda _: active(), _assign_data)


def _plain_copy(x: torch.Tensor) -> torch.Tensor:
    build, arguments = x.__reduce_ex__(4)[:2]
    return build(*arguments)  # type: ignore[operator]


def _iterate(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> Any:
    return iter(x.unbind(0)) if x.dim() else original(x)


def _split(recorder: Recorder, frame: FrameType, original: Method, x: Any, split_size: Any, dim: int = 0) -> Any:
    if isinstance(split_size, torch.Tensor) and not split_size.dim():
        return torch._VF.split(x, split_size, dim)  # type: ignore[attr-defined]
    return original(x, split_size, dim)


def _new(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    sizes = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
    if any(recorder.number(size) is not None for size in sizes):
        return x.new_empty(list(sizes), **kwargs)
    return original(x, *args, **kwargs)


def _resize(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The first elements stay. A later write that earlier views of them would see is refused."""
    sizes = list(args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args)
    grown = torch.constant_pad_nd(x.reshape(x.numel()), [0, math.prod(sizes) - x.numel()]).reshape(sizes)
    both = [recorder.arg(grown), recorder.arg(x)]
    with recorder.paused():
        if not x.is_contiguous():
            raise RuntimeError("resize_ of a tensor that is not contiguous cannot be traced: use reshape")
        room = releases.TensorBase.untyped_storage(x).nbytes() // x.itemsize - x.storage_offset()
        if 0 < x.numel() < min(room, grown.numel()):
            raise RuntimeError("resize_ would bring in elements that lie behind the tensor: resize a clone()")
        original(x, grown.shape, **kwargs).copy_(grown)
        node = recorder.reader.append(RESIZED, both, [Var(hint_of(x))], recorder.reader.scope, format_stack(frame))
    return recorder.represent(x, node.outputs[0])


def _from_list(recorder: Recorder, frame: FrameType, original: Method, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([height, width])` would be a constant."""
    data = args[0] if args else None
    if not isinstance(data, (list, tuple)) or not _holds_tensor(data):
        return original(*args, **kwargs)

    def plain(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return [plain(inner) for inner in item]
        number = recorder.number(item)
        return item if number is None else number

    example = untraced(recorder, original, plain(data), *args[1:], **kwargs)

    def stacked(item: Any) -> torch.Tensor:
        if isinstance(item, (list, tuple)):
            return torch.stack([stacked(inner) for inner in item])
        return original(item, dtype=example.dtype, device=example.device).reshape(())

    return stacked(data)


def _sparse(
    recorder: Recorder, frame: FrameType, original: Method, indices: Any, values: Any, size: Any = None, **options: Any
) -> Any:
    """Its own argument parser reads the sizes as plain numbers."""
    if size is None or not torch.is_tensor(indices) or not torch.is_tensor(values):
        return original(indices, values, *([] if size is None else [size]), **options)
    values, is_coalesced = values.to(options.get("device"), options.get("dtype")), options.get("is_coalesced")
    where = {"dtype": values.dtype, "device": values.device, "layout": torch.sparse_coo}
    return torch.ops.aten.sparse_coo_tensor(indices.long(), values, list(size), is_coalesced=is_coalesced, **where)


def _infer_size(recorder: Recorder, frame: FrameType, original: Method, *shapes: Any) -> Any:
    return torch.broadcast_shapes(*shapes) if _holds_tensor(shapes) else original(*shapes)


def _holds_tensor(data: Any) -> bool:
    return any(map(_holds_tensor, data)) if isinstance(data, (list, tuple)) else isinstance(data, torch.Tensor)


def _on_alias(recorder: Recorder, frame: FrameType, original: Method, input: Any, *args: Any, **kwargs: Any) -> Any:
    """At some sizes these return their argument itself, which the tracer then takes for the result."""
    return original(torch.ops.aten.alias(input), *args, **kwargs)


def _contiguous(recorder: Recorder, frame: FrameType, original: Method, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Where other sizes would give a copy, the result must not be `x` itself: see `_on_alias`."""
    if isinstance(arg := recorder.arg(x), Var) and deciding_axes(arg, shared=True):
        x = recorder.represent(untraced(recorder, torch.ops.aten.alias, x), arg)
    return original(x, *args, **kwargs)


def _broadcast_tensors(original: Method, *tensors: Any) -> Any:
    """It returns an argument that fits already: see `_on_alias`."""
    return original(*(map(torch.ops.aten.alias, tensors) if active() else tensors))


def _from_dlpack(original: Method, source: Any, *args: Any, **kwargs: Any) -> Any:
    """`to_dlpack` cannot be watched, so a capsule may hold anything that the inputs have given."""
    if (recorder := active()) is not None and not hasattr(source, "__dlpack__"):
        recorder.freeze(Frozen.NUMBER, list(recorder.reader.graph.inputs), sys._getframe(1))
    return original(source, *args, **kwargs)


def _assign_data(x: torch.Tensor, value: torch.Tensor) -> None:
    if (recorder := active()) is not None:
        arg = recorder.arg(value)
        with recorder.paused():
            _assign_data(x, value)
        recorder.represent(x, arg)
        return
    if (writes := journal()) is not None:
        writes.save_data(x)
    DATA.__set__(x, value)
