"""Builds ONNX nodes one at a time: checked against the opset, typed, folded where fixed, and never twice."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims, unchecked
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.result_inference import contents_of, output_dtype
from torch_onnx_legacy.builder.schemas import Binding, Schema, bind, schema_at
from torch_onnx_legacy.builder.shape_inference import Call, infer_shapes
from torch_onnx_legacy.builder.shortcuts import SHORTCUTS
from torch_onnx_legacy.builder.store import ValueStore
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Origin, Producer, Value
from torch_onnx_legacy.lowering import before_opset_9, eager_folding, faults, legalizing
from torch_onnx_legacy.options.settings import MAX_OPSET, Options
from torch_onnx_legacy.source.graph import Scope
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, dtype_name
from torch_onnx_legacy.tensors.evaluation import EVALUATORS, SMALL_BYTES, without_repeats

FOLD_LIMIT = 1 << 18
"""A folded result has at most this many elements, or as many as its inputs."""
_RANDOM = frozenset(
    ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)
_NEVER_REUSED = _RANDOM | {"QuantizeLinear", "DequantizeLinear"}


class Builder(ValueStore):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.scope = Scope()
        self.doc_string: str | None = None
        self.rewriting: list[Hashable] = []
        """The nodes for which another form is being built, outermost first."""
        self.near_quotients: set[Value] = set()
        """Products with a reciprocal that stand for a quotient, and may miss a whole number by the last bit."""
        self.taken_names: list[tuple[Scope, str]] = []
        """Operator types that count as named although they have no node: see `name_counters.py`."""
        self.unchecked: list[Value] = []
        """The results of nodes that no schema vouches for: see `unchecked.py`."""
        self.domain_versions = dict(options.custom_opsets)
        """Any other custom domain has the version 1."""
        self.functions: dict[tuple[str, str], ir.Function] = {}
        """Model-local functions that nodes may call, by domain and name."""
        self.pinned: set[Value] = set()
        """The results of detours round a runtime's faults, whose nodes no shortcut may pass over."""
        self._detours = 0

    def has(self, op_type: str) -> bool:
        """Whether the opset has this operator, and the target and `avoid_ops` allow it."""
        return schema_at(op_type, self.opset) is not None and self.options.permits(op_type)

    @property
    def takes_shortcuts(self) -> bool:
        """False inside a form that is built round a gap or a fault, whose every node is meant."""
        return not self.rewriting and not self._detours

    def require_operator(self, op_type: str, cause: str) -> None:
        """Refuse if an operator that has no other form is ruled out."""
        if not self.has(op_type):
            why = "is in avoid_ops" if op_type in self.options.avoid_ops else "the target lacks"
            refuse(f"{cause}, so it needs {op_type}, which {why}.")

    def folds(self, values: Sequence[Value | None]) -> bool:
        """Whether what is computed from these values becomes a weight."""
        is_wanted = self.options.do_constant_folding and not self.options.weights_are_inputs
        return is_wanted and all(map(eager_folding.is_foldable, values))

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node and return its output, or a tuple of them if `outputs` is more than one.

        An input is a value, None, a Python number, a size, or a list of numbers; numbers take the dtype that the
        operator needs. Attributes end in their type: `axis_i`, `alpha_f`, `mode_s`, `value_t`. An operator
        of another domain is `domain::Operator`; `declare` gives its results their types.
        """
        results = self.node(op_type.removeprefix("onnx::"), inputs, attrs.parse(attributes), outputs)
        return results[0] if outputs == 1 else tuple(results)

    def node(self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int) -> Sequence[Value]:
        if op_type == "Constant":
            return [self.constant(attributes["value"])]
        if "::" in op_type:
            values = tuple(x if x is None else self.tensor(x) for x in inputs)
            return unchecked.emit(self, op_type, values, attributes, count)
        schema = schema_at(op_type, self.opset, self.options.target)
        values = self._as_values(schema or schema_at(op_type, MAX_OPSET), inputs)
        if self.unchecked and any(map(unchecked.is_untyped, values)):
            return unchecked.after_untyped(self, op_type, values, attributes, count)
        key = (op_type, values, attrs.identity(attributes), count)
        if (results := self._reusable.get(key)) is None:
            results = (
                self._simplified(op_type, values, attributes, count)
                or self._shortened(op_type, schema, values, attributes)
                or self._legal(op_type, schema, values, attributes, count)
            )
            if op_type not in _NEVER_REUSED:
                self._reusable[key] = results
        return results

    def tensor(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """Any argument as a tensor."""
        raise NotImplementedError

    def define(self, function: ir.Function) -> None:
        """Let nodes call a model-local function, as `domain::name`. The file holds it if one does."""
        unchecked.require_opset_of(function, self.opset)
        self.functions.setdefault((function.domain, function.name), function)

    def append(self, node: ir.Node) -> None:
        node.meta["scope"], node.doc_string = self.scope, self.doc_string
        node.meta["taken_names"] = len(self.taken_names)
        self.nodes.append(node)

    def unfolded(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """A node that is neither folded nor shared."""
        return self._legal(op_type, schema_at(op_type, self.opset, self.options.target), inputs, attributes, 1)[0]

    def plain(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """A node that takes no detour round a runtime's faults."""
        return self._runnable(op_type, schema_at(op_type, self.opset, self.options.target), inputs, attributes, 1)[0]

    @contextlib.contextmanager
    def trial(self, opset: int) -> Iterator[None]:
        """Build at another opset, to see whether that works. The graph is of no use afterwards."""
        saved = self.opset, self._reusable
        self.opset, self._reusable = opset, {}
        try:
            yield
        finally:
            self.opset, self._reusable = saved

    def _place(self, tensor: torch.Tensor) -> ir.Value:
        """A large constant that repeats along an axis is stored once, and expanded."""
        self.check_dtype(tensor.dtype)
        may_expand = tensor.numel() * tensor.dtype.itemsize > SMALL_BYTES and faults.may_expand_constant(self)
        if may_expand and (compact := without_repeats(tensor)).numel() < tensor.numel():
            return self.handle(self.unfolded("Expand", self.constant(compact), self.constant(list(tensor.shape))))
        return super()._place(tensor)

    def _as_values(self, schema: Schema | None, inputs: Sequence[Any]) -> tuple[Value | None, ...]:
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        if all(x is None or type(x) is Value for x in inputs):
            return tuple(inputs)
        variables = [schema.input_variable(index) if schema else "T" for index in range(len(inputs))]
        dtypes = {variable: x.dtype for variable, x in zip(variables[::-1], inputs[::-1]) if isinstance(x, Value)}
        values = []
        for variable, x in zip(variables, inputs):
            if isinstance(x, (*SCALAR_TYPES, list, tuple, torch.Tensor)):
                only = schema.allowed[variable] if schema else ()
                is_exponent = schema is not None and schema.op_type == "Pow"
                x = self.tensor(x, next(iter(only)) if len(only) == 1 else dtypes.get("T" if is_exponent else variable))
            elif x is not None and not isinstance(x, Value):
                refuse(f"It does not support arguments of the kind {type(x).__name__}.")
            values.append(x)
        return tuple(values)

    def _simplified(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int
    ) -> Sequence[Value] | None:
        """The outputs, if they need no node."""
        if op_type == "Cast" and FROM_ONNX.get(attributes["to"]) == inputs[0].dtype:
            return inputs
        if op_type == "Shape" and not attributes and inputs[0].has_rank and dims.is_static(inputs[0].shape):
            return [self.constant(list(inputs[0].shape), torch.int64)]
        if op_type not in EVALUATORS or any(x is not None and x.const is None for x in inputs):
            return None
        if op_type == "Split" and "split" not in attributes and len(inputs) == 1:
            return None
        if (schema := schema_at(op_type, MAX_OPSET)) is not None:
            shape = infer_shapes(schema, Call(inputs, attributes, count), lambda: attrs.to_ir(attributes))[0]
            limit = max(FOLD_LIMIT, sum(x.const.numel() for x in inputs if x is not None))
            if shape is not None and None not in shape and dims.product(shape) > limit:  # type: ignore[arg-type]
                return None
        try:
            result = EVALUATORS[op_type](*(x if x is None else x.const for x in inputs), **attributes)
        except (RuntimeError, IndexError, TypeError):
            return None  # PyTorch has no kernel for this dtype or form, so the node stays.
        return [self.constant(tensor) for tensor in ([result] if isinstance(result, torch.Tensor) else result)]

    def _shortened(
        self, op_type: str, schema: Schema | None, inputs: Sequence[Any], attributes: dict[str, Any]
    ) -> Sequence[Value] | None:
        if op_type not in SHORTCUTS or schema is None or not self.takes_shortcuts:
            return None
        dtypes = tuple(None if x is None else x.dtype for x in inputs)
        bind(op_type, self.opset, self.options.target, dtypes, tuple(attributes))  # A faulty node is still an error.
        result = SHORTCUTS[op_type](self, *inputs, **attributes)
        return None if result is None else [result]

    def _legal(
        self, op_type: str, schema: Schema | None, inputs: Sequence[Any], attributes: dict[str, Any], count: int
    ) -> Sequence[Value]:
        """The node itself, or an exact equivalent that this opset allows and the runtime can run."""
        if self.opset < 9 and (adapted := before_opset_9.adapt(self, op_type, inputs, attributes)) is not None:
            return [adapted]
        self._detours += 1
        try:
            respelled = faults.avoid(self, op_type, inputs, attributes)
        finally:
            self._detours -= 1
        if respelled is not None:
            self.pinned.add(respelled)
            return [respelled]
        return self._runnable(op_type, schema, inputs, attributes, count)

    def _runnable(
        self, op_type: str, schema: Schema | None, inputs: Sequence[Any], attributes: dict[str, Any], count: int
    ) -> Sequence[Value]:
        if self.near_quotients and _rounds_to_whole(op_type, attributes) and inputs[0] in self.near_quotients:
            refuse("It rounds a quotient, which without Div can fall on the wrong side of a whole number. Allow Div.")
        dtypes = tuple(None if x is None else x.dtype for x in inputs)
        binding = bind(op_type, self.opset, self.options.target, dtypes, tuple(attributes)) if schema else None
        if schema and binding and not binding.gaps and self.options.permits(op_type):
            return self._emit(schema, binding, inputs, attributes, count)
        return legalizing.rewrite(self, op_type, schema, binding, Call(inputs, attributes, count))

    def _emit(
        self, schema: Schema, binding: Binding, inputs: Sequence[Any], attributes: dict[str, Any], count: int
    ) -> list[Value]:
        op_type, ir_attributes = schema.op_type, attrs.to_ir(attributes)
        dtypes = [output_dtype(schema, binding, attributes, inputs, index) for index in range(count)]
        for index, dtype in enumerate(dtypes):
            self.check_dtype(dtype)
            if dtype in schema.ruled_out[schema.output_variable(index)] and self.options.target:
                refuse(f"{self.options.target.name} has no {op_type} kernel that gives {dtype_name(dtype)}.")
        shapes = infer_shapes(schema, Call(inputs, attributes, count), lambda: ir_attributes)
        node = ir.Node("", op_type, [x if x is None else self.handle(x) for x in inputs], ir_attributes, count)
        self.append(node)
        origin = max((x.origin for x in inputs if x is not None), default=Origin.CONSTANT)
        origin = Origin.DATA if op_type in _RANDOM else Origin.SIZE if op_type in ("Shape", "Size") else origin
        results = []
        for handle, dtype, shape in zip(node.outputs, dtypes, shapes):
            results.append(value := Value(self, dtype, None, origin))
            value.handle, value.producer = handle, Producer(op_type, tuple(inputs), attributes)
            if shape is not None:
                self.assume_shape(value, shape)
                if origin <= Origin.PARAMETER and dims.is_static(value.shape):  # A pass may fold it into a weight.
                    handle.meta["type"] = dtype, value.shape
        if self.near_quotients and op_type in ("Abs", "Neg") and inputs[0] in self.near_quotients:
            self.near_quotients.add(results[0])
        results[0].contents = contents_of(op_type, inputs, attributes, results[0])
        return results


def _rounds_to_whole(op_type: str, attributes: dict[str, Any]) -> bool:
    if op_type == "Cast":
        return not FROM_ONNX[attributes["to"]].is_floating_point
    return op_type in ("Floor", "Ceil", "Round")
