"""Runs a TorchScript graph node by node: calls, attributes, tuples and type tests here, operators in `operations`."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch_onnx_legacy.capture.libraries import torchvision
from torch_onnx_legacy.capture.recording.recorder import Recorder
from torch_onnx_legacy.capture.script import control_flow, lists, operations
from torch_onnx_legacy.capture.script.boundary import Boundary
from torch_onnx_legacy.capture.script.merging import Maybe
from torch_onnx_legacy.capture.script.nested import Nesting
from torch_onnx_legacy.capture.script.recording import Recording
from torch_onnx_legacy.capture.script.statements import Body, Statement, inlined_call, named_fields
from torch_onnx_legacy.capture.script.values import (
    UNSET,
    Cell,
    Dict,
    List,
    Object,
    Tensor,
    Unmergeable,
    Unreachable,
    Varying,
    example_of,
    is_number,
    of_example,
    with_fixed_numbers,
)
from torch_onnx_legacy.errors import CaptureError, ExportError, ScriptLimitError
from torch_onnx_legacy.source.graph import Scope
from torch_onnx_legacy.source.location import user_location

Frame = dict[int, Any]
_MOST_FORKS = 4  # Within one another. Each doubles what follows it.
_KINDS = {"TensorType": Tensor, "ListType": List, "DictType": Dict, "TupleType": tuple, "StringType": str}
_NUMBER_KINDS = {"BoolType": (bool,), "IntType": (int,), "FloatType": (float,), "NumberType": (int, float)}


class ScriptRaised(Exception):
    """The script's own `raise`."""


class Interpreter:
    """One call from Python into TorchScript."""

    def __init__(self, recorder: Recorder, caller: str) -> None:
        self.rec = Recording(recorder)
        self.rec.stack = self._caller = caller
        self.boundary = Boundary(self.rec)
        self._nesting = Nesting(self.boundary)
        self._memo = recorder.script_memo
        self._forks_left = _MOST_FORKS

    def body(self, key: Any, make: Callable[[], Body]) -> Body:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def method(self, owner: Object, name: str) -> Body:
        graph = owner.module._get_method(name).graph  # Modules of one type share it.
        return self.body(graph, lambda: Body.of(graph))

    def call(self, body: Body, args: Sequence[Any]) -> Any:
        outer, self._caller = self._caller, self.rec.stack
        try:
            results = self._run(body, {}, *args)
        finally:
            self._caller = outer
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, body: Body, frame: Frame, *args: Any) -> list[Any]:
        frame.update(zip(body.inputs, args))
        return self._run_from(0, body, frame)

    def _run_from(self, start: int, body: Body, frame: Frame) -> list[Any]:
        rec, outer = self.rec, (self.rec.stack, self.rec.statement)
        try:
            for index, statement in enumerate(body.statements[start:], start):
                if statement.kind == "prim::Constant":
                    frame[statement.outputs[0]] = self._constant(statement)
                    continue
                rec.stack, rec.statement = statement.stack + self._caller, statement.kind
                try:
                    results = self._execute(statement, frame, insists=not self._forks_left)
                except Unmergeable:
                    if (outputs := self._forked(index, body, frame)) is not None:
                        return outputs
                    results = self._execute(statement, frame, insists=True)
                frame.update(zip(statement.outputs, results))
        except (ExportError, Unreachable):
            raise
        except Exception as error:
            raise _failure(error, rec) from error
        finally:
            rec.stack, rec.statement = outer
        return [frame[key] for key in body.outputs]

    def _forked(self, index: int, body: Body, frame: Frame) -> list[Any] | None:
        """Branches that leave different ranks, dtypes or strings may agree again if each runs the rest of the body."""
        statement, left = body.statements[index], self._forks_left

        def to_the_end(branch: Body) -> list[Any]:
            frame.update(zip(statement.outputs, self._run(branch, frame)))
            return self._run_from(index + 1, body, frame)

        self._forks_left = max(left - 1, 0)
        runs = (functools.partial(to_the_end, branch) for branch in statement.bodies)
        outputs = control_flow.branch_if_exact(self.rec, frame[statement.inputs[0]], *runs)
        self._forks_left = 0 if outputs is None else left  # After a failure, more attempts would only take time.
        return outputs

    def _execute(self, statement: Statement, frame: Frame, insists: bool) -> Sequence[Any]:
        values = [frame[key] for key in statement.inputs]
        if statement.kind == "prim::If":
            return self._if(statement, frame, values[0], insists)
        if statement.kind == "prim::Loop":
            body = functools.partial(self._run, statement.bodies[0], frame)
            return control_flow.Loop(self.rec, values[0], body).run(values[1], values[2:])
        if statement.kind in self._nesting.handlers:
            return [self._nesting.handlers[statement.kind](*values)]
        if (handler := _HANDLERS.get(statement.kind)) is None:
            return operations.run(self.rec, statement, self._nesting.with_mask(statement, values))
        result = handler(self, statement, *values)
        return result if statement.kind.endswith("Unpack") else [result]

    def _if(self, statement: Statement, frame: Frame, condition: Any, insists: bool) -> list[Any]:
        then, otherwise = (functools.partial(self._run, body, frame) for body in statement.bodies)
        raises = [body.always_raises for body in statement.bodies]
        if not any(raises):
            return control_flow.branch(self.rec, condition, then, otherwise, insists=insists)
        # An assertion, which is not in the file. Only the example, or a constant, can make it fail.
        holds = example_of(condition) if self.rec.is_real or isinstance(condition, bool) else raises[1]
        return then() if holds else otherwise()

    def _constant(self, statement: Statement) -> Any:
        if statement not in self._memo:
            is_callee = statement.types[0].kind() == "FunctionType"
            self._memo[statement] = None if is_callee else self.boundary.constant(statement.node.output())
        value = self._memo[statement]
        return type(value)(value.content.copy()) if isinstance(value, (List, Dict)) else value

    def _raise(self, _: Statement, message: Any, *kind: Any) -> None:
        if not self.rec.is_real:
            raise Unreachable
        raise ScriptRaised(f"{kind[0].rpartition('.')[2]}: {message}" if kind and kind[0] else message)

    def _call_function(self, statement: Statement, _: None, *args: Any) -> Any:
        name = statement.node.inputsAt(0).type().annotation_str
        if name.endswith(".get_fastpath_enabled"):
            return self._nesting.takes_fast_path(statement)
        if ".torch.nn.modules.transformer." in name and name.endswith("._detect_is_causal_mask"):
            return False if args[1] is None else args[1]  # Applying a causal mask gives what finding it to be one does.
        body = self.body(statement, lambda: inlined_call(statement.node))
        if torchvision.keeps_first_result(name):
            with self.rec.setting(follows_example=True):
                return with_fixed_numbers(self.call(body, args))
        return self.call(body, args)

    def _call_method(self, statement: Statement, owner: Any, *args: Any) -> Any:
        name = statement.node.s("name")
        if not isinstance(owner, Object):
            return self.boundary.call_python(getattr(example_of(owner), name), args, statement.types)
        if owner.module is None:
            body = self.body(statement, lambda: inlined_call(statement.node))
            if statement.node.inputsAt(0).type().is_interface_type():
                raise TypeError(f"the method {name} is called through an interface, which only modules can be")
            return self.call(body, [owner, *args])
        body = self.method(owner, name)
        reader = self.rec.recorder.reader
        outer = reader.scope
        reader.scope = outer if outer.path == owner.path else Scope(owner.path, outer)
        try:
            return self.call(body, [owner, *args])
        finally:
            reader.scope = outer

    def _get(self, statement: Statement, owner: Object) -> Any:
        return self.boundary.cell(owner, statement.node.s("name")).read()[0]

    def _set(self, statement: Statement, owner: Object, value: Any) -> None:
        name = statement.node.s("name")
        if owner.module is None and name not in owner.cells:
            owner.cells[name] = Cell([value], owner.serial)
        else:
            self.rec.writable(self.boundary.cell(owner, name))[0] = value

    def _tuple(self, statement: Statement, *items: Any) -> tuple[Any, ...]:
        kind = statement.types[0]
        if statement not in self._memo:
            name, fields = kind.annotation_str.rpartition(".")[2], named_fields(kind)
            self._memo[statement] = (
                collections.namedtuple(name if name.isidentifier() else "Result", fields, rename=True)
                if fields
                else tuple
            )
        return tuple.__new__(self._memo[statement], items)

    def _tuple_index(self, _: Statement, items: tuple[Any, ...], index: Any) -> Any:
        return lists.ON_LISTS["aten::__getitem__"](self.rec, List(list(items)), index)

    def _unpack_list(self, statement: Statement, items: List) -> list[Any]:
        content, count = items.read(), len(statement.outputs)
        if len(example_of(content)) != count and (self.rec.is_real or not isinstance(content, Varying)):
            self._raise(statement, f"expected {count} elements in a list but found {len(example_of(content))}")
        return [self.rec.item(content, i) for i in range(count)] if isinstance(content, Varying) else content

    def _is(self, _: Statement, a: Any, b: Any) -> Any:
        if a is None or b is None:
            other = b if a is None else a
            return self.rec.compute("not", other.is_present) if isinstance(other, Maybe) else other is None
        a, b = operations.unwrapped(self.rec, a), operations.unwrapped(self.rec, b)
        return self.rec.compute("eq", a, b) if is_number(a) and is_number(b) else a is b

    def _is_instance(self, statement: Statement, value: Any) -> Any:
        kinds = statement.node.tys("types")
        if not isinstance(value, Maybe):
            return any(_has_type(value, kind) for kind in kinds)
        if_present, if_absent = (any(_has_type(x, kind) for kind in kinds) for x in (value.value, None))
        return if_present if if_present == if_absent else self.rec.compute("eq", value.is_present, if_present)

    def _cast(self, statement: Statement, value: Any) -> Any:
        kind = statement.types[0].kind()
        if isinstance(value, Maybe) and kind not in ("OptionalType", "UnionType", "AnyType"):
            return None if kind == "NoneType" else value.value
        return value

    def _python(self, statement: Statement, *args: Any) -> Any:
        """A method that TorchScript has been told to ignore, which is traced."""
        return self.boundary.call_python(statement.node.pyobj(), args, statement.types)

    def _enter(self, _: Statement, manager: Object) -> None:
        """These only switch gradients off, or name a region for the profiler."""
        if not manager.class_name.endswith((".no_grad", ".record_function")):
            raise TypeError(f"`with {manager.class_name.rpartition('.')[2]}` has no form in the graph")

    def _fork(self, statement: Statement, *args: Any) -> Any:
        return self.call(self.body(statement, lambda: Body.of(statement.node.g("Subgraph"))), args)


def _has_type(value: Any, kind: Any) -> bool:
    name = kind.kind()
    if name in ("OptionalType", "UnionType"):
        return (value is None and name == "OptionalType") or any(_has_type(value, k) for k in kind.containedTypes())
    if name in _NUMBER_KINDS:
        return is_number(value) and type(example_of(value)) in _NUMBER_KINDS[name]
    if name in ("AnyListType", "AnyTupleType"):
        return isinstance(value, List if name == "AnyListType" else tuple)
    if not isinstance(value, _KINDS.get(name, ())):
        is_of_class = isinstance(value, Object) and value.class_name == kind.annotation_str
        return is_of_class or name == "AnyType" or (name == "NoneType" and value is None)
    inner = kind.containedTypes()
    if isinstance(value, tuple):
        return len(value) == len(inner) and all(map(_has_type, value, inner))
    if isinstance(value, List) and isinstance(value.read(), Varying):
        return _has_type(of_example(value.read().sample), inner[0])
    items = value.read() if isinstance(value, List) else value.read().values() if isinstance(value, Dict) else ()
    return all(_has_type(item, inner[-1]) for item in items)


def _failure(error: Exception, rec: Recording) -> CaptureError:
    where = f"\n  {location}" if (location := user_location(rec.stack)) else ""
    what = str(error) if isinstance(error, ScriptRaised) else f"{type(error).__name__}: {error}"
    if isinstance(error, TypeError) or not rec.is_real:
        return ScriptLimitError(f"The script cannot be exported.{where}\n  {what}")
    return CaptureError(f"The model raised an error on the example arguments.{where}\n  {what}")


def _ignore(*_: Any) -> None:
    return None


_HANDLERS: dict[str, Callable[..., Any]] = {
    "prim::CallFunction": Interpreter._call_function,
    "prim::CallMethod": Interpreter._call_method,
    "prim::PythonOp": Interpreter._python,
    "prim::RaiseException": Interpreter._raise,
    "prim::GetAttr": Interpreter._get,
    "prim::SetAttr": Interpreter._set,
    "prim::CreateObject": lambda self, statement: Object(statement.types[0].annotation_str),
    "prim::ModuleContainerIndex": lambda self, _, owner, key: self.boundary.submodule(owner, key),
    "prim::Uninitialized": lambda *_: UNSET,
    "prim::TupleConstruct": Interpreter._tuple,
    "prim::TupleUnpack": lambda self, statement, items: [UNSET] * len(statement.outputs) if items is UNSET else items,
    "prim::TupleIndex": Interpreter._tuple_index,
    "prim::TupleSlice": lambda self, statement, items: items[statement.node.i("beg") : statement.node.i("end")],
    "prim::ListConstruct": lambda self, _, *items: List(list(items)),
    "prim::ListUnpack": Interpreter._unpack_list,
    "prim::DictConstruct": lambda self, _, *flat: lists.new_dict(self.rec, List(list(zip(flat[::2], flat[1::2])))),
    "prim::EnumName": lambda self, _, member: member.name,
    "prim::EnumValue": lambda self, _, member: member.value,
    "prim::isinstance": Interpreter._is_instance,
    "prim::fork": Interpreter._fork,
    "aten::wait": lambda self, _, result: result,
    "aten::__is__": Interpreter._is,
    "aten::__isnot__": lambda self, *args: self.rec.compute("not", self._is(*args)),
    **dict.fromkeys(
        ("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::_unwrap_optional"), Interpreter._cast
    ),
    "prim::Enter": Interpreter._enter,
    **dict.fromkeys(("prim::Exit", "prim::Print", "aten::warn", "aten::set_grad_enabled"), _ignore),
}
