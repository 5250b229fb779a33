"""Records the commonest calls without PyTorch's tracer, as the very nodes that it would give.

The tracer makes a node of each number among the arguments, and writes out the whole Python stack for each node. A
call with any argument that is not plainly of its schema's type is left to the tracer.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import has_torch_function_unary

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import Substitute, set_attribute
from torch_onnx_legacy.capture.recording import arithmetic
from torch_onnx_legacy.capture.recording.recorder import Recorder, active
from torch_onnx_legacy.capture.schemas import decode_enums, operator_of, schema_of
from torch_onnx_legacy.source.graph import PLAIN_CLASSES, Operator, Parameter, Var

aten = torch.ops.aten


def _lazily(name: str, overload: str = "default") -> Callable[[], "_Form"]:
    """A model makes few of the calls, and each schema takes a while to read."""
    return functools.cache(lambda: _form_of(getattr(getattr(aten, name), overload)))


def _by_name(names: str, overload: str = "default", pattern: str = "{}") -> dict[str, Callable[[], "_Form"]]:
    return {pattern.format(name): _lazily(name, overload) for name in names.split()}


_CALLS = {
    torch.Tensor: {
        **_by_name("view reshape permute unsqueeze expand sigmoid contiguous"),
        **_by_name("transpose unbind", "int"),
        **_by_name("add sub mul", "Tensor", "__{}__"),
        **_by_name("add mul", "Tensor", "__r{}__"),
        "__iadd__": _lazily("add_", "Tensor"),
        **_by_name("pow", "Tensor_Scalar"),
    },
    torch: {
        **_by_name("relu relu_ tanh rsqrt addmm permute layer_norm batch_norm"),
        **_by_name("pow", "Tensor_Scalar"),
    },
    torch._VF: _by_name("dropout"),
    torch.nn.functional: _by_name("linear gelu scaled_dot_product_attention"),
}
# These go the usual way to the journal, which must see their steps, or their writes after PyTorch has counted them.
_IN_STEPS = {
    f"aten::{x}" for x in "reshape contiguous batch_norm add_ relu_ dropout scaled_dot_product_attention".split()
}
_SWITCHES = ("train", "dropout_p")  # The tracer gets the calls that draw random numbers.
_WITH_NUMBERS = ("aten::add", "aten::add_", "aten::sub", "aten::mul")  # In place of their second tensor.


class _Unusual(Exception):
    pass


class _Form(NamedTuple):
    operator: Operator
    readers: list[Callable[[Recorder, Any], tuple[Any, Any]]]
    """One for each parameter that can be given by position."""
    defaults: list[Any]
    """For every parameter. `_Unusual` stands for none."""
    places: dict[str, int]
    spreads: bool
    """Whether its last argument, a list, may be given item by item."""


def record_directly(undo: ExitStack) -> None:
    for owner, forms in _CALLS.items():
        for name, form in forms.items():
            set_attribute(undo, owner, name, Substitute.of(_call, getattr(owner, name), form))
    set_attribute(undo, torch.Tensor, "size", Substitute.of(_size, torch.Tensor.size))
    set_attribute(undo, torch.Tensor, "shape", property(_shape))


def _form_of(overload: Any) -> _Form:
    operator = operator_of(overload)
    readers = [_reader_of(operator, parameter) for parameter in operator.parameters if not parameter.keyword_only]
    defaults = [x.default_value if x.has_default_value() else _Unusual for x in schema_of(overload).arguments]
    places = {parameter.name: index for index, parameter in enumerate(operator.parameters)}
    return _Form(operator, readers, decode_enums(operator, defaults), places, _ints in readers[-1:])


def _call(original: Callable[..., Any], form: Callable[[], _Form], /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active()) is None or torch.is_grad_enabled() or releases.has_autocast():
        return original(*args, **kwargs)
    try:
        traced, plain = _bound(recorder, form(), args, kwargs)
    except _Unusual:
        pass
    else:
        operator, frame = form().operator, sys._getframe(1)
        if kwargs or operator.name in _IN_STEPS:
            return recorder.record(operator, traced, frame, functools.partial(original, *plain, **kwargs))
        return recorder.record(operator, traced, frame, functools.partial(_whole, recorder, operator.function, plain))
    return original(*args, **kwargs)


def _bound(recorder: Recorder, form: _Form, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """All arguments as the graph has them, and those given by position as PyTorch takes them."""
    operator, readers, defaults, places, spreads = form
    if spreads and args[1:] and not isinstance(args[1], (list, tuple)):
        args = args[0], args[1:]
    if not 0 < len(args) <= len(readers) or args[0] is None:
        raise _Unusual
    traced, plain = defaults.copy(), list(args)
    for index, arg in enumerate(args):
        traced[index], plain[index] = readers[index](recorder, arg)
    for name, arg in kwargs.items():
        if (index := places.get(name, -1)) < len(args):
            raise _Unusual
        if arg is not None or defaults[index] is not None:
            traced[index], same = _reader_of(operator, operator.parameters[index])(recorder, arg)
            if same is not arg:
                raise _Unusual
    if len(args) < len(readers) and _Unusual in traced:
        raise _Unusual
    return traced, plain


def _whole(recorder: Recorder, overload: Any, args: list[Any]) -> Any:
    """One call of the journal, which is far cheaper than PyTorch's call of it for each step."""
    with releases.without_modes():
        result = recorder.journal.__torch_dispatch__(overload, (), args, {})
    return tuple(result) if type(result) is list else result


def _size(original: Callable[..., Any], x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active()) is not None and not kwargs:
        if not args and (sizes := _sizes(recorder, x, None, sys._getframe(1))) is not None:
            return torch.Size(sizes)
        if len(args) == 1 and type(args[0]) is int and (sizes := _sizes(recorder, x, args[0], sys._getframe(1))):
            return sizes[0]
    return original(x, *args, **kwargs)


def _shape(x: torch.Tensor) -> torch.Size:
    if (recorder := active()) is not None and (sizes := _sizes(recorder, x, None, sys._getframe(1))) is not None:
        return torch.Size(sizes)
    return releases.sizes_of(x)


def _sizes(recorder: Recorder, x: torch.Tensor, axis: int | None, frame: FrameType) -> list[Any] | None:
    """That of one axis, or those of all."""
    if not _is_plain(x) or not isinstance(var := recorder.peek(x), Var) or var.hint is None:
        return None
    sizes = var.hint.sizes
    if axis is not None and not -len(sizes) <= axis < len(sizes):
        return None
    axes = range(len(sizes)) if axis is None else (axis,)
    with recorder.paused(), releases.without_modes():
        if releases.sizes_of(x) != sizes:
            return None
        tensors = [torch.scalar_tensor(sizes[each], dtype=torch.int64, device="cpu") for each in axes]
    return list(map(recorder.represent, tensors, recorder.sizes(var, axes, frame)))


def _is_plain(x: Any) -> bool:
    is_plain_class = type(x) in PLAIN_CLASSES and not has_torch_function_unary(x)
    return is_plain_class and x.layout is torch.strided and not x.is_quantized and not x.is_nested and x.dim() > 0


# Each gives an argument as the graph has it, and as PyTorch takes it.


def _tensor(recorder: Recorder, x: Any) -> tuple[Any, Any]:
    if x is not None and not _is_plain(x):
        raise _Unusual
    return x if x is None else recorder.peek(x), x


def _operand(recorder: Recorder, x: Any) -> tuple[Any, Any]:
    return _tensor(recorder, x) if type(x) in PLAIN_CLASSES else _exactly((int, float), recorder, x)


def _traced_int(recorder: Recorder, x: Any) -> tuple[Any, int]:
    if type(x) is not torch.Tensor or x.dim() or type(number := arithmetic.example(arg := recorder.peek(x))) is not int:
        raise _Unusual
    return arg, number


def _ints(recorder: Recorder, items: Any) -> tuple[list[Any], list[int]]:
    if not isinstance(items, (list, tuple)):
        raise _Unusual
    traced, plain = list(items), list(items)
    for index, item in enumerate(items):
        if type(item) is not int:
            traced[index], plain[index] = _traced_int(recorder, item)
    return traced, plain


def _exactly(kinds: tuple[type, ...], recorder: Recorder, x: Any) -> tuple[Any, Any]:
    if type(x) not in kinds:
        raise _Unusual
    return x, x


def _off(recorder: Recorder, x: Any) -> tuple[Any, Any]:
    if type(x) not in (bool, float) or x:
        raise _Unusual
    return x, x


def _reader_of(operator: Operator, parameter: Parameter) -> Callable[[Recorder, Any], tuple[Any, Any]]:
    if parameter.name == "other" and operator.name in _WITH_NUMBERS:
        return _operand
    return _off if parameter.name in _SWITCHES else _READERS.get(parameter.type, functools.partial(_exactly, ()))


_READERS: dict[str, Callable[[Recorder, Any], tuple[Any, Any]]] = {
    "Tensor": _tensor,
    "List[int]": _ints,
    "number": functools.partial(_exactly, (int, float)),
    **{kind.__name__: functools.partial(_exactly, (kind,)) for kind in (int, float, bool, str)},
}
