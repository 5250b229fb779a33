"""Builds ONNX nodes one at a time: checked against the opset, typed, folded where fixed, and never twice."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.lowering import before_opset_9, dims, eager_folding, faults, legalizing, unchecked
from torch_onnx_legacy.lowering.dims import Dim, Size, Symbol
from torch_onnx_legacy.lowering.inference import Call, infer_shapes
from torch_onnx_legacy.lowering.refusal import refuse
from torch_onnx_legacy.lowering.schemas import Binding, Schema, bind, schema_at
from torch_onnx_legacy.lowering.shortcuts import SHORTCUTS
from torch_onnx_legacy.lowering.values import SCALAR_TYPES, Origin, Producer, Value, known_ints
from torch_onnx_legacy.options import MAX_OPSET, Options
from torch_onnx_legacy.source.graph import Scope
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, TO_ONNX, dtype_name
from torch_onnx_legacy.tensors.evaluation import EVALUATORS, SMALL_BYTES, without_repeats
from torch_onnx_legacy.tensors.weights import ModelWeight, Weight, weight_of

FOLD_LIMIT = 1 << 18
"""A folded result has at most this many elements, or as many as its inputs."""
_BFLOAT16_SINCE = 13
_RANDOM = frozenset(
    ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)
_NEVER_REUSED = _RANDOM | {"QuantizeLinear", "DequantizeLinear"}


class Builder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.opset = options.opset
        self.nodes: list[ir.Node] = []
        self.scope = Scope()
        self.doc_string: str | None = None
        self.holders: dict[Dim, tuple[Value, int]] = {}
        """For each dynamic size, the first tensor that has it, and on which axis."""
        self.rewriting: list[Hashable] = []
        """The nodes for which another form is being built, outermost first."""
        self.near_quotients: set[Value] = set()
        """Products with a reciprocal that stand for a quotient, and may miss a whole number by the last bit."""
        self.taken_names: list[tuple[Scope, str]] = []
        """Operator types that count as named although they have no node: see `name_counters.py`."""
        self.model_weights: list[ModelWeight] = []
        self.built_in: set[str] = set()
        """The names of the model's weights whose values have become constants."""
        self.unchecked: list[Value] = []
        """The results of nodes that no schema vouches for: see `unchecked.py`."""
        self.domain_versions = dict(options.custom_opsets)
        """Any other custom domain has the version 1."""
        self.functions: dict[tuple[str, str], ir.Function] = {}
        """Model-local functions that nodes may call, by domain and name."""
        self.pinned: set[Value] = set()
        """The results of detours round a runtime's faults, whose nodes no shortcut may pass over."""
        self._detours = 0
        self._reusable: dict[Hashable, Any] = {}
        self._serials = itertools.count()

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

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """A fixed tensor, from a tensor, a Python number or nested lists of numbers. Floats default to float32."""
        if isinstance(value, torch.Tensor):
            tensor = value.detach().to("cpu", dtype)
            if tensor.numel() > 16:
                return self._new_constant(tensor)
            key: Hashable = (tensor.dtype, tensor.shape, repr(tensor.tolist()))
        elif (key := (dtype, repr(value))) in self._reusable:
            return self._reusable[key]
        else:
            exact = torch.tensor(value, dtype=torch.float64 if _holds_floats(value, dtype) else None)
            self._reusable[key] = self.constant(exact, dtype or (torch.float32 if exact.is_floating_point() else None))
        if key not in self._reusable:
            self._reusable[key] = self._new_constant(tensor)
        return self._reusable[key]

    def tensor(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """Any argument as a tensor."""
        raise NotImplementedError

    def leaf(self, dtype: torch.dtype, shape: Sequence[Size | None], origin: Origin) -> Value:
        """A value that no node produces: an input, or a weight."""
        value = Value(self, dtype, None, origin)
        value.handle = ir.Value()
        return self.assume_shape(value, shape)

    def weight(self, tensor: torch.Tensor, name: str, origin: Origin = Origin.PARAMETER) -> Value:
        """An initializer. Tensors on the same memory, as tied weights are, give the same one."""
        if tensor.dtype not in TO_ONNX:
            self.check_dtype(tensor.dtype)
        key = tensor.device, tensor.data_ptr() or name, tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._reusable:
            self.model_weights.append(weight := ModelWeight(tensor, name))
            self._reusable[key] = self.initializer(weight, name, origin)
        return self._reusable[key]

    def initializer(self, weight: Weight, name: str, origin: Origin) -> Value:
        handle = self.handle(value := self.leaf(weight.torch_dtype, weight.sizes, origin))
        handle.const_value, handle.meta["name"] = weight, name
        return value

    def once(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """What `build` gave when this key was first used, such as a weight in the form that a layer needs."""
        if ("once", key) not in self._reusable:
            self._reusable["once", key] = build()
        return self._reusable["once", key]

    def symbol(self) -> Symbol:
        """A new size, about which nothing is known."""
        return Symbol(f"s{next(self._serials):06}")

    def assume_shape(self, value: Value, shape: Sequence[Size | None]) -> Value:
        """Give `value` the shape that PyTorch guarantees and inference cannot see. None keeps the inferred size."""
        if value.const is not None:
            return value
        known = value.shape if value.has_rank else (None,) * len(shape)
        if len(known) != len(shape):
            raise TypeError(f"a tensor of the shape {list(known)} cannot have the shape {list(shape)}")
        sizes = []
        for axis, (size, inferred) in enumerate(zip(shape, known)):
            if isinstance(size, int) and isinstance(inferred, int) and size != inferred:
                raise TypeError(f"a tensor of the shape {list(known)} cannot have the shape {list(shape)}")
            if size is None or isinstance(inferred, int):
                size = self.symbol().dim() if inferred is None else inferred
            if isinstance(size, Dim) and size not in self.holders:
                dims.assume_at_least(size, 0)
                self.holders[size] = value, axis
            sizes.append(size)
        if value.has_rank:
            dims.set_for_now(value, "_shape", tuple(sizes))
        else:
            value._shape = tuple(sizes)
        return value

    def declare(self, value: Value, dtype: torch.dtype | None, shape: Sequence[Size | None] | None = None) -> Value:
        """Give the result of another domain's operator its dtype and its shape, in which None is an unknown size."""
        if dtype is not None and value.dtype is None:
            self.check_dtype(dtype)
            value.dtype = dtype
        return value if shape is None else self.assume_shape(value, shape)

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

    @contextlib.contextmanager
    def subgraph(self, nodes: list[ir.Node]) -> Iterator[None]:
        """Build into `nodes`. They may use what has been built so far, and nothing built afterwards uses them."""
        outer, self.nodes = self.nodes, nodes
        counts = [(table, len(table)) for table in self._scoped_tables()]
        trail: list[tuple[Any, str, Any]] = []
        token = dims.TRAIL.set(trail)
        try:
            yield
        finally:
            dims.TRAIL.reset(token)
            for change in reversed(trail):
                setattr(*change)
            self.nodes = outer
            for table, count in counts:
                added = [table.popitem() for _ in range(len(table) - count)]
                table.update((key, entry) for key, entry in reversed(added) if _is_stored(entry))

    def _scoped_tables(self) -> list[dict[Any, Any]]:
        return [self._reusable, self.holders]

    def handle(self, value: Value) -> ir.Value:
        """The place of `value` in the graph, which a constant gets on first use."""
        if value.handle is None:
            assert value.const is not None
            if (handle := self._place(value.const)).producer is None:
                value.handle = handle
            else:
                dims.set_for_now(value, "handle", handle)
            return handle
        return value.handle

    def check_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in TO_ONNX:
            refuse(f"ONNX has no tensors of {dtype_name(dtype)} at this opset.")
        if dtype == torch.bfloat16 and self.opset < _BFLOAT16_SINCE:
            refuse("This opset has no bfloat16 operators. Export model.float() with float32 inputs.")

    def _new_constant(self, tensor: torch.Tensor) -> Value:
        value = Value(self, tensor.dtype, tuple(tensor.shape), Origin.CONSTANT)
        value.const = tensor
        return value

    def _place(self, tensor: torch.Tensor) -> ir.Value:
        self.check_dtype(tensor.dtype)
        may_expand = tensor.numel() * tensor.dtype.itemsize > SMALL_BYTES and faults.may_expand_constant(self)
        if may_expand and (compact := without_repeats(tensor)).numel() < tensor.numel():
            return self.handle(self.unfolded("Expand", self.constant(compact), self.constant(list(tensor.shape))))
        weight = Weight.of(tensor, is_constant=True)
        digest = hashlib.blake2b()
        for block in weight.blocks():
            digest.update(block)
        key = (tensor.dtype, tensor.shape, digest.digest())
        if key not in self._reusable:
            self._reusable[key] = ir.Value(const_value=weight)
        return self._reusable[key]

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
        dtypes = [_output_dtype(schema, binding, attributes, inputs, index) for index in range(count)]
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
        results[0].contents = _contents(op_type, inputs, attributes, results[0])
        return results


def _is_stored(entry: Any) -> bool:
    """Whether it is a constant or a weight, which every subgraph sees."""
    if isinstance(entry, Value):
        return entry.const is not None or weight_of(entry.handle) is not None
    return isinstance(entry, ir.Value)


def _rounds_to_whole(op_type: str, attributes: dict[str, Any]) -> bool:
    if op_type == "Cast":
        return not FROM_ONNX[attributes["to"]].is_floating_point
    return op_type in ("Floor", "Ceil", "Round")


def _holds_floats(value: Any, dtype: torch.dtype | None) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_holds_floats(item, dtype) for item in value)
    return isinstance(value, float) or (dtype is not None and dtype.is_floating_point)


def _output_dtype(
    schema: Schema, binding: Binding, attributes: dict[str, Any], inputs: Sequence[Any], index: int
) -> torch.dtype:
    variable = schema.output_variable(index)
    if variable in binding.dtypes:
        return binding.dtypes[variable]
    if len(schema.allowed[variable]) == 1:
        return next(iter(schema.allowed[variable]))
    for name in ("to", "dtype", "output_datatype"):
        if name in attributes:
            return FROM_ONNX[attributes[name]]
    if "value" in attributes:
        return attributes["value"].dtype
    if schema.op_type.endswith("Like") or schema.op_type == "Bernoulli":
        return inputs[0].dtype
    return {"Multinomial": torch.int32, "QuantizeLinear": torch.uint8}.get(schema.op_type, torch.float32)


def _contents(op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], result: Value) -> dims.Shape | None:
    """Follows sizes through the nodes with which symbolics take shapes apart and put them together."""
    if result.dtype != torch.int64 or result.origin is not Origin.SIZE or not result.has_rank or result.rank > 1:
        return None
    if op_type == "Shape":
        return inputs[0].shape[attributes.get("start") : attributes.get("end")] if inputs[0].has_rank else None
    known: list[Any] = [known_ints(x) for x in inputs]
    if None in known:
        return None
    if op_type in ("Unsqueeze", "Squeeze", "Reshape", "Identity"):
        return known[0]
    if op_type == "Concat":
        return sum(known, ())
    if op_type == "Gather" and dims.is_static(known[1]):
        return tuple(known[0][index] for index in known[1])
    if op_type in _ARITHMETIC and len(known[0]) == len(known[1]):
        return tuple(map(_ARITHMETIC[op_type], *known))
    return None


_ARITHMETIC = {"Add": lambda a, b: a + b, "Sub": lambda a, b: a - b, "Mul": lambda a, b: a * b}
