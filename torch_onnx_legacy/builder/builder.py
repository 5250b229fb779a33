"""`Builder`, the `g` with which symbolics and rules build ONNX nodes.

`g.op` checks a node against the opset, folds it if its inputs are constants, reuses an equal node, and infers the dtype
and shape of its outputs. A node that the file cannot have goes to the rules that the builder was given.
"""

import contextlib
import itertools
import typing
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims, finiteness, reshaping, unchecked
from torch_onnx_legacy.builder.dims import Dim, Size, axis_of
from torch_onnx_legacy.builder.fitting_state import Fitting
from torch_onnx_legacy.builder.folding import fold_constants
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.result_inference import contents_of, output_dtype
from torch_onnx_legacy.builder.schemas import INPUTS_SINCE, Binding, bind, schema_at
from torch_onnx_legacy.builder.shape_inference import END, infer_shapes
from torch_onnx_legacy.builder.shortcuts import SHORTCUTS, joined_piece
from torch_onnx_legacy.builder.sizes import SizeEmitter
from torch_onnx_legacy.builder.store import ValueStore, require_onnx_dtype
from torch_onnx_legacy.builder.values import SCALAR_TYPES, NodeSpec, Number, Origin, Scalar, Value, known_ints
from torch_onnx_legacy.options.settings import MAX_OPSET, Options
from torch_onnx_legacy.source.graph import Scope
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import STORAGE_SINCE, TO_ONNX, dtype_name, limits
from torch_onnx_legacy.tensors.evaluation import SMALL_BYTES, without_repeats

_RANDOM = frozenset(
    ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)
_NEVER_REUSED = _RANDOM | {"QuantizeLinear", "DequantizeLinear"}
_REARRANGING = frozenset("Expand Flatten Gather Reshape Slice Squeeze Transpose Unsqueeze".split())
_PLAIN_INPUTS = frozenset((Value, type(None)))
BFLOAT16_SINCE = 13


class Rules(Protocol):
    """Other ways to write a node: see `rewrites/`."""

    def correct(self, g: "Builder", node: NodeSpec) -> Sequence[Value] | None:
        """The outputs of another form, if the node as it is would be misread."""

    def fit(self, g: "Builder", node: NodeSpec, binding: Binding | None) -> Sequence[Value]:
        """The outputs of the node, or of other ones, for a target that has only some forms of its operators."""

    def finish(self, g: "Builder", inputs: Sequence[Value], outputs: Sequence[Value]) -> list[tuple[Any, str]]:
        """See `Builder.finish`."""

    def replace(self, g: "Builder", node: NodeSpec, binding: Binding | None) -> Sequence[Value]:
        """The outputs of another form for a node that the file cannot have, or a refusal."""


class Builder:
    def __init__(self, options: Options, rules: Rules) -> None:
        self.options, self.opset, self._rules = options, options.opset, rules
        self.store = ValueStore(self)
        self.sizes = SizeEmitter(self)
        self.nodes: list[ir.Node] = []
        self.scope = Scope()
        self.doc_string: str | None = None
        """With `scope`, where in the model the next nodes come from."""
        self.taken_names: list[tuple[Scope, str]] = []
        self.domain_versions = dict(options.custom_opsets)
        """Any other custom domain has the version 1."""
        self.functions: dict[tuple[str, str], ir.Function] = {}
        """Model-local functions that nodes may call, by domain and name."""
        self.takes_shortcuts = True
        """False while a rule builds a form whose every node is meant."""
        self.replacing: list[Hashable] = []
        """The nodes that rules are replacing just now, outermost first."""
        self.fitting = Fitting()
        self.source: Any = None
        """The node of the front end's graph that the next nodes come from."""
        self.near_quotients: set[Value] = set()
        """Products with a reciprocal that stand for a quotient, and may miss a whole number by the last bit."""
        self.seven_bits: set[Value] = set()
        """Quantized integers that keep to 0..127 or to -64..63, so that no sum of two products overflows int16."""

    # Nodes.

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node and return its output, or a tuple of them if `outputs` is more than one.

        An input is a value, None, a Python number, a size, or a list of numbers; numbers take the dtype that the
        operator needs. Attributes end in their type: `axis_i`, `alpha_f`, `mode_s`, `value_t`. An operator
        of another domain is `domain::Operator`; `declare` gives its results their types.
        """
        results = self.node(op_type.removeprefix("onnx::"), inputs, attrs.parse(attributes), outputs)
        return results[0] if outputs == 1 else tuple(results)

    def node(self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int) -> Sequence[Value]:
        """As `op`, with the attributes under their ONNX names, and always a sequence of outputs."""
        if op_type == "Constant":
            return [self.constant(attributes["value"])]
        if "::" in op_type:
            return unchecked.emit(
                self, op_type, [x if x is None else self.tensor(x) for x in inputs], attributes, count
            )
        values = self._as_values(op_type, inputs)
        if self.store.unchecked and any(map(unchecked.is_untyped, values)):
            return unchecked.after_untyped(self, op_type, values, attributes, count)
        key = (op_type, values, attrs.identity(attributes), count)
        if (results := self.store.reusable.get(key)) is None:
            node = NodeSpec(op_type, values, attributes, count)
            results = (
                fold_constants(self.store, node)
                or self._shortened(node)
                or self._rules.correct(self, node)
                or self.write(node)
            )
            if op_type not in _NEVER_REUSED:
                self.store.reusable[key] = results
        return results

    def unfolded(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """A node that is neither folded nor shared."""
        node = NodeSpec(op_type, inputs, attributes)
        return (self._rules.correct(self, node) or self.write(node))[0]

    def plain(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """The same, and not corrected for a runtime's faults either."""
        return self.write(NodeSpec(op_type, inputs, attributes))[0]

    def write(self, node: NodeSpec) -> Sequence[Value]:
        """The node itself if the opset, the target and `avoid_ops` allow it, or else what a rule makes of it."""
        binding = self.bind(node)
        if self.options.is_narrow:
            return self._rules.fit(self, node, binding)
        if binding and not binding.gaps and self.options.permits(node.op_type):
            return self.emit(node, binding)
        return self._rules.replace(self, node, binding)

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[tuple[Any, str]]:
        """A front end's last call. Returns each `source` whose nodes the target cannot have, with the reason."""
        return self._rules.finish(self, inputs, outputs) if self.options.is_narrow else []

    def has(self, op_type: str) -> bool:
        """Whether the opset has this operator, and the target and `avoid_ops` allow it."""
        return schema_at(op_type, self.opset) is not None and self.options.permits(op_type)

    def require_operator(self, op_type: str, cause: str) -> None:
        """Refuse if an operator that has no other form is ruled out."""
        if not self.has(op_type):
            why = "is in avoid_ops" if op_type in self.options.avoid_ops else "the target lacks"
            refuse(f"{cause}, so it needs {op_type}, which {why}.")

    def check_dtype(self, dtype: torch.dtype) -> None:
        if self.opset < STORAGE_SINCE.get(dtype, self.opset + 1):
            require_onnx_dtype(dtype)
        if dtype == torch.bfloat16 and self.opset < BFLOAT16_SINCE:
            refuse("This opset has no bfloat16 operators. Export model.float() with float32 inputs.")

    def define(self, function: ir.Function) -> None:
        """Let nodes call a model-local function, as `domain::name`. The file holds it if one does."""
        unchecked.require_opset_of(function, self.opset)
        self.functions.setdefault((function.domain, function.name), function)

    def append(self, node: ir.Node) -> None:
        node.meta["scope"], node.doc_string = self.scope, self.doc_string
        node.meta["taken_names"], node.meta["source"] = len(self.taken_names), self.source
        self.nodes.append(node)

    def take_name(self, op_type: str) -> None:
        """Count a node that is left out, so that the next one of its type gets the name that it would have had."""
        self.taken_names.append((self.scope, op_type))

    @contextlib.contextmanager
    def subgraph(self, nodes: list[ir.Node]) -> Iterator[None]:
        """Build into `nodes`. They may use what has been built so far, and nothing built afterwards uses them."""
        outer, self.nodes = self.nodes, nodes
        try:
            with self.store.subgraph():
                yield
        finally:
            self.nodes = outer

    @contextlib.contextmanager
    def trial(self, opset: int) -> Iterator[None]:
        """Build at another opset, to see whether that works. The graph is of no use afterwards."""
        saved = self.opset, self.store.reusable
        self.opset, self.store.reusable = opset, {}
        try:
            yield
        finally:
            self.opset, self.store.reusable = saved

    def _as_values(self, op_type: str, inputs: Sequence[Any]) -> tuple[Value | None, ...]:
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        if _PLAIN_INPUTS.issuperset(map(type, inputs)):
            return tuple(inputs)
        schema = schema_at(op_type, self.opset) or schema_at(op_type, MAX_OPSET)
        variables = [schema.input_variable(index) if schema else "T" for index in range(len(inputs))]
        dtypes = {variable: x.dtype for variable, x in zip(variables[::-1], inputs[::-1]) if isinstance(x, Value)}
        values = []
        for variable, x in zip(variables, inputs):
            if isinstance(x, (*SCALAR_TYPES, list, tuple, torch.Tensor)):
                only = schema.allowed[variable] if schema else ()
                like = dtypes.get("T" if op_type == "Pow" else variable)
                x = self.tensor(x, next(iter(only)) if len(only) == 1 else like)
            elif x is not None and not isinstance(x, Value):
                refuse(f"It does not support arguments of the kind {type(x).__name__}.")
            values.append(x)
        return tuple(values)

    def bind(self, node: NodeSpec) -> Binding | None:
        dtypes = tuple([None if x is None else x.dtype for x in node.inputs])
        return bind(node.op_type, self.opset, self.options.target, dtypes, tuple(node.attributes))

    def _shortened(self, node: NodeSpec) -> Sequence[Value] | None:
        if node.op_type not in SHORTCUTS or not self.takes_shortcuts or self.bind(node) is None:
            return None
        result = SHORTCUTS[node.op_type](self, *node.inputs, **node.attributes)
        return None if result is None else [result]

    def emit(self, node: NodeSpec, binding: Binding) -> list[Value]:
        """Add the node as it is."""
        schema, op_type, inputs, target = binding.schema, node.op_type, node.inputs, self.options.target
        dtypes = [output_dtype(binding, node, index) for index in range(node.outputs)]
        for index, dtype in enumerate(dtypes):
            self.check_dtype(dtype)
            if dtype in schema.ruled_out[schema.output_variable(index)] and target and not target.is_narrow:
                refuse(f"{target.name} has no {op_type} kernel that gives {dtype_name(dtype)}.")
        shapes, handles = infer_shapes(schema, node), [x if x is None else self.handle(x) for x in inputs]
        self.append(written := ir.Node("", op_type, handles, attrs.to_ir(node.attributes), node.outputs))
        origin = max([Origin.CONSTANT] + [x.origin for x in inputs if x is not None])
        origin = Origin.DATA if op_type in _RANDOM else Origin.SIZE if op_type in ("Shape", "Size") else origin
        results = []
        for handle, dtype, shape in zip(written.outputs, dtypes, shapes):
            results.append(value := Value(self, dtype, None, origin))
            value.handle, value.producer = handle, node
            if shape is not None:
                self.store.assume_shape(value, shape)
                if origin <= Origin.PARAMETER and dims.is_static(value.shape) and not _is_stored(node, dtypes[0]):
                    handle.meta["type"] = dtype, value.shape  # A pass may fold it into a weight.
        for x in (*(x for x in inputs if x is not None), *results) if self.options.precision else ():
            self.handle(x).meta["value"] = x  # The finished graph has no types of its own.
        results[0].contents = contents_of(node, results[0])
        return results

    # Values.

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """A fixed tensor, from a tensor, a Python number or nested lists of numbers. Floats default to float32."""
        return self.store.constant(value, dtype)

    def tensor(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """Any argument as a tensor: a number as a 0-d one, a list as a vector. Floats default to float32."""
        if isinstance(value, Number):
            value, dtype = value.value, dtype or (torch.float32 if value.value.is_floating else None)
        elif isinstance(value, Dim):
            value = self.sizes.compute(value, 0)
        elif isinstance(value, (list, tuple)) and any(isinstance(item, (Dim, Number, Value)) for item in value):
            value = self.sizes.vector(value, dtype)
        elif not isinstance(value, Value):
            return self.constant(
                value, dtype or (torch.int64 if isinstance(value, (list, tuple)) and not value else None)
            )
        if dtype is None or dtype == value.dtype:
            return value
        require_onnx_dtype(dtype)
        return self.op("Cast", value, to_i=TO_ONNX[dtype])

    def cast(self, value: Any, dtype: torch.dtype | None) -> Value:
        """`value` as a tensor of `dtype`. None keeps its dtype."""
        return self.tensor(value, dtype)

    def as_size(self, value: Value) -> Size:
        """The one element of an integer tensor, as a Python int that can be a size or an index."""
        return self.sizes.read(value)

    def as_scalar(self, value: Value) -> Scalar:
        """The one element of a tensor, as `Tensor.item()` gives it."""
        if value.const is not None:
            return value.const.item()
        if not value.is_floating and value.dtype != torch.bool:
            return self.as_size(value)
        return Number(self.cast(self.sizes.with_rank(value, 0), torch.float64 if value.is_floating else None))

    def may_be_nan(self, x: Value) -> bool:
        """Whether the file needs the nodes that only treat a NaN in `x` as PyTorch does."""
        if x.const is not None:
            return bool(x.const.isnan().any())
        return x.is_floating and not self.options.assume_finite

    def may_be_infinite(self, x: Value) -> bool:
        """The same for an infinity. Under `assume_finite` that is one which the model writes itself, as a mask."""
        if x.const is not None:
            return bool(x.const.isinf().any())
        return x.is_floating and (not self.options.assume_finite or finiteness.may_be_infinite(self.store, x))

    def require_constant(self, value: Any) -> Any:
        """An argument as plain Python numbers and lists, or a refusal if it is known only at run time."""
        if isinstance(value, (list, tuple)):
            return [self.require_constant(item) for item in value]
        if isinstance(value, Dim):
            dims.refuse_dynamic(value)
        if isinstance(value, Value) and value.const is not None:
            return value.const.tolist()
        if isinstance(value, (Value, Number)):
            refuse("It needs a number that is fixed at export, but this one is known only at run time.")
        return value

    def assume_shape(self, value: Value, shape: Sequence[Size | None]) -> Value:
        """Give `value` the shape that PyTorch guarantees and inference cannot see. None keeps the inferred size."""
        return self.store.assume_shape(value, shape)

    def declare(self, value: Value, dtype: torch.dtype | None, shape: Sequence[Size | None] | None = None) -> Value:
        """Give the result of another domain's operator its dtype and its shape, in which None is an unknown size."""
        if dtype is not None and value.dtype is None:
            self.check_dtype(dtype)
            value.dtype = dtype
        return value if shape is None else self.assume_shape(value, shape)

    def handle(self, value: Value) -> ir.Value:
        """The place of `value` in the graph, which a constant gets on first use."""
        if value.handle is None and (tensor := value.const) is not None:
            self.check_dtype(tensor.dtype)
            if (expanded := self._expanded(tensor)) is None:
                value.handle = self.store.place(tensor)
            else:
                dims.set_for_now(value, "handle", self.handle(expanded))
        assert value.handle is not None
        return value.handle

    def _expanded(self, tensor: torch.Tensor) -> Value | None:
        """A large constant that repeats along an axis is stored once, and expanded in the file."""
        if tensor.numel() * tensor.dtype.itemsize <= SMALL_BYTES or "limited-broadcasting" in self.options.faults:
            return None
        if self.options.is_narrow or not self.options.permits("Expand" if self.opset >= 8 else "Tile"):
            return None
        if (compact := without_repeats(tensor)).numel() == tensor.numel():
            return None
        return self.unfolded("Expand", self.constant(compact), self.constant(list(tensor.shape)))

    # Operators whose form changed between opsets.

    def versioned(self, op_type: str, x: Value, operands: dict[str, Any], **attributes: Any) -> Any:
        """`operands` maps the old attributes' keywords to their values, in the order of the newer inputs."""
        if self.opset >= INPUTS_SINCE.get(op_type, 18):
            return self.op(op_type, x, *operands.values(), **attributes)
        return self.op(op_type, x, **{key: self.require_constant(v) for key, v in operands.items()}, **attributes)

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        """`axes` are the new axes' places in the result."""
        if not axes:
            return x
        added = sorted(axis_of(x.rank + len(axes), axis) for axis in axes)
        if x.producer and x.producer.op_type == "Unsqueeze" and (inner := x.producer.inputs[0]) is not None:
            kept = [axis for axis in range(x.rank + len(added)) if axis not in added]
            earlier = x.producer.attributes.get("axes") or self.require_constant(x.producer.inputs[1])
            x, added = inner, sorted(added + [kept[axis] for axis in earlier])
        if len(added) > 1 and x.origin is Origin.DATA and self._prefers_reshape(x):
            sizes = iter(x.shape)  # OpenCV refuses several axes at once, and ncnn misplaces them.
            return self.op("Reshape", x, [1 if axis in added else next(sizes) for axis in range(x.rank + len(added))])
        return self.versioned("Unsqueeze", x, {"axes_i": added})

    def _prefers_reshape(self, x: Value) -> bool:
        return self.takes_shortcuts and self.has("Reshape") and dims.is_static(x.shape) and 0 not in x.shape

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        """Each of `axes` must have the size 1."""
        return self.versioned("Squeeze", x, {"axes_i": sorted(axis_of(x.rank, a) for a in axes)}) if axes else x

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis_of(x.rank, axis) for axis in order]
        if x.producer and x.producer.op_type == "Transpose" and (inner := x.producer.inputs[0]) is not None:
            earlier = x.producer.attributes.get("perm") or range(x.rank)[::-1]
            x, order = inner, [earlier[axis] for axis in order]
        return x if order == sorted(order) else self.op("Transpose", x, perm_i=order)

    def swap_axes(self, x: Value, first: int, second: int) -> Value:
        order = list(range(x.rank))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.transpose(x, order)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        if order:
            order.insert(axis_of(x.rank, destination), order.pop(source))
        return self.transpose(x, order)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """PyTorch's reshape: one size may be -1, and a 0 is an empty axis."""
        return reshaping.reshape(self, x, shape)

    def flatten(self, x: Value, start: int = 0, end: int = -1) -> Value:
        """Merge the axes from `start` to `end`, both included."""
        start, end = axis_of(x.rank, start), axis_of(x.rank, end)
        if x.rank > 2 and (start, end) in ((1, x.rank - 1), (0, x.rank - 2)):
            return self.op("Flatten", x, axis_i=start or x.rank - 1)
        return self.reshape(x, [*x.shape[:start], dims.product(x.shape[start : end + 1]), *x.shape[end + 1 :]])

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x` broadcast to exactly `shape`."""
        shape = tuple(shape)
        for size in shape:
            dims.assume_at_least(size, 0)
        have = (1,) * (len(shape) - x.rank) + x.shape
        if have == shape:
            return self.unsqueeze(x, range(len(shape) - x.rank))
        if 0 in shape:  # ONNX Runtime's optimizer drops an Expand from 1 to 0.
            return self.full(shape, 0, x.dtype)
        if x.const is not None and x.const.numel() == 1 and not dims.is_static(shape):
            return self.full(shape, x.const.item(), x.dtype)
        spelled = [1 if isinstance(size, Dim) and size == own else size for size, own in zip(shape, have)]
        return self.assume_shape(self.op("Expand", x, spelled), shape)

    def broadcast(self, *values: Value) -> list[Value]:
        shape = dims.broadcast_shapes(*(value.shape for value in values))
        return [self.expand(value, shape) for value in values]

    def full(self, shape: Sequence[Size], fill: Any, dtype: torch.dtype) -> Value:
        """`fill` is a number or a 0-d tensor."""
        element = self.tensor(fill, dtype)
        if element.const is None:
            return self.expand(element, shape)
        if dims.is_static(shape):
            return self.constant(element.const.expand([int(size) for size in shape]))
        if dtype == torch.bfloat16:
            return self.cast(self.full(shape, self.cast(element, torch.float32), torch.float32), dtype)
        return self.op("ConstantOfShape", list(shape), value_t=element.const.reshape(1))

    def arange(self, count: Size) -> Value:
        """The int64 vector from 0 to `count` - 1."""
        if isinstance(count, int):
            return self.constant(torch.arange(max(count, 0)))
        if self.has("Range") or (self.has("CumSum") and self.has("ConstantOfShape")):
            result = self.op("Range", 0, count, 1)
        else:
            result = self.reshape(self.op("NonZero", self.full([dims.maximum(count, 0)], True, torch.bool)), [-1])
        return self.assume_shape(result, [count if count in self.store.holders else dims.maximum(count, 0)])

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        axis = axis_of(values[0].rank, axis)
        values = [value for value in values if value.shape[axis] != 0] or values[:1]
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis_i=axis)

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(value, [axis]) for value in values], axis)

    def split(self, x: Value, sizes: Sequence[Size], axis: int) -> list[Value]:
        """`sizes` must add up to the size of `axis`."""
        axis = axis_of(x.rank, axis)
        if len(sizes) == 1:
            return [x]
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        if None not in (pieces := [joined_piece(self, x, axis, *ends) for ends in bounds]):
            return typing.cast(list[Value], pieces)
        if 0 not in sizes and (dims.is_static(sizes) or self.opset >= INPUTS_SINCE["Split"]):
            return list(self.versioned("Split", x, {"split_i": list(sizes)}, axis_i=axis, outputs=len(sizes)))
        return [self.narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    def narrow(self, x: Value, axis: int, start: Size, length: Size) -> Value:
        """`length` elements from `start`, which must all exist."""
        axis = axis_of(x.rank, axis)
        if start == 0 and length == x.shape[axis]:
            return x
        dims.assume_at_least(start, 0)
        piece = self.slice(x, axis, start, None if start + length == x.shape[axis] else start + length)
        return piece if piece is x else self.assume_shape(piece, [length if i == axis else None for i in range(x.rank)])

    def slice(self, x: Value, axis: int, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Value:
        """Python's `start:end:step` along one axis. A dynamic step must be positive."""
        axis = axis_of(x.rank, axis)
        size, backward = x.shape[axis], isinstance(step, int) and step < 0
        start = (-1 if backward else 0) if start is None else start
        if end is None or (not backward and dims.at_least(end, size)):
            end = -END if backward else END
        if (start, end, step) == (0, END, 1):
            return x
        if step == 1 and (piece := joined_piece(self, x, axis, start, size if end == END else end)) is not None:
            return piece
        if self.opset >= INPUTS_SINCE["Slice"]:
            ends = self.tensor([end])
            return self.op("Slice", x, [start], ends, [axis], None if step == 1 else [step])
        if step == 1 and dims.is_static((start, end)):
            return self.op("Slice", x, starts_i=[start], ends_i=[end], axes_i=[axis])
        return self.op("Gather", x, self.slice_positions(size, start, end, step), axis_i=axis)

    def slice_positions(self, size: Size, start: Size, end: Size, step: Size) -> Value:
        backward = isinstance(step, int) and step < 0
        low, high = (-1, size - 1) if backward else (0, size)

        def clamped(bound: Size) -> Size:
            if isinstance(bound, int) and abs(bound) >= END // 2:
                return high if bound > 0 else low
            return dims.minimum(dims.maximum(self.wrap_index(bound, size), low), high)

        first, last = clamped(start), clamped(end)
        count = dims.ceil_divide(first - last, -step) if backward else dims.ceil_divide(last - first, step)
        positions = self.scale(self.arange(dims.maximum(count, 0)), step)
        return positions if first == 0 else positions + first

    def wrap_index(self, index: Any, size: Size) -> Any:
        """A number or a tensor of indices, with the negative ones counted from the end."""
        if isinstance(index, Value):
            index = self.cast(index, torch.int64)
            return index if _is_never_negative(index) else self.op("Where", index < 0, index + size, index)
        if dims.at_least(index, 0):
            return index
        return index + size if dims.at_least(-1, index) else self.as_size(self.wrap_index(self.tensor(index), size))

    def gather(self, x: Value, axis: int, index: Any) -> Value:
        """`x` indexed along one axis by a number or a tensor, negative ones included."""
        axis = axis_of(x.rank, axis)
        # Tool chains were not shown to take negative indices.
        if self.opset < 11 or self.options.is_narrow or (isinstance(index, int) and isinstance(x.shape[axis], int)):
            index = self.wrap_index(self.tensor(index) if isinstance(index, list) else index, x.shape[axis])
        index = self.tensor(index)
        return self.op("Gather", x, index if index.dtype == torch.int32 else self.cast(index, torch.int64), axis_i=axis)

    def reduce(self, op_type: str, x: Value, axes: Sequence[int] | None = None, keepdim: bool = False) -> Value:
        """A `Reduce*` node. None stands for all axes, and an empty list for none."""
        chosen = sorted({axis_of(x.rank, axis) for axis in (range(x.rank) if axes is None else axes)}) if x.rank else []
        if not chosen:
            return (
                self.reduce(op_type, self.unsqueeze(x, [0]), [0])
                if op_type.startswith("ReduceL") or op_type == "ReduceSumSquare"
                else x
            )
        return self.versioned(op_type, x, {"axes_i": chosen}, keepdims_i=keepdim)

    def clip(self, x: Value, low: Any = None, high: Any = None) -> Value:
        """The bounds are numbers or 0-d tensors."""
        bounds = [None if bound is None else self.tensor(bound, x.dtype) for bound in (low, high)]
        if x.is_floating and all(bound is None or bound.const is not None for bound in bounds):
            if None in bounds and self.may_be_infinite(x):  # Without a bound, Clip stops at the largest finite number.
                bounds = [self.constant(end, x.dtype) if b is None else b for b, end in zip(bounds, limits(x.dtype))]
            return self.versioned("Clip", x, dict(zip(("min_f", "max_f"), bounds)))
        x = x if bounds[0] is None else self.op("Max", x, bounds[0])
        return x if bounds[1] is None else self.op("Min", x, bounds[1])

    def pad(
        self, x: Value, before: Sequence[Size], after: Sequence[Size], mode: str = "constant", fill: Any = 0
    ) -> Value:
        """`before` and `after` have an amount, not negative, for each axis. `mode` is constant, reflect or edge."""
        pads = [*before, *after]
        if all(amount == 0 for amount in pads):
            return x
        element = self.tensor(fill, x.dtype)
        fits_attributes = dims.is_static(pads) and x.is_floating and _fits_float32(element)
        if self.opset < INPUTS_SINCE["Pad"] and not fits_attributes:
            for axis, amounts in enumerate(zip(before, after)):
                x = x if amounts == (0, 0) else self.pad_axis(x, axis, *amounts, mode, element)
            return x
        is_zero = element.const is not None and element.const.item() == 0
        return self.versioned("Pad", x, {"pads_i": pads, "value_f": None if is_zero else element}, mode_s=mode)

    def pad_axis(self, x: Value, axis: int, before: Size, after: Size, mode: str, element: Value) -> Value:
        if mode == "constant":
            shapes = ([*x.shape[:axis], amount, *x.shape[axis + 1 :]] for amount in (before, after))
            head, tail = (self.full(shape, element, x.dtype) for shape in shapes)
            return self.concat([head, x, tail], axis)
        last = x.shape[axis] - 1
        reads = self.arange(x.shape[axis] + before + after) - before
        reads = last - self.op("Abs", last - self.op("Abs", reads)) if mode == "reflect" else self.clip(reads, 0, last)
        return self.op("Gather", x, reads, axis_i=axis)

    def top_k(self, x: Value, k: Size, axis: int, largest: bool = True) -> tuple[Value, Value]:
        """Sorted values and their indices. Of equal values, the one with the lower index comes first.

        Below opset 11, `x` must be floating, and NaN comes first in either direction.
        """
        axis = axis_of(x.rank, axis)
        if self.opset >= 11:
            return self.op("TopK", x, [k], axis_i=axis, largest_i=largest, outputs=2)
        if not largest:
            values, indices = self.top_k(-x, k, axis)
            return -values, indices
        return self.versioned("TopK", x, {"k_i": [k] if self.opset >= 10 else k}, axis_i=axis, outputs=2)

    def softmax(self, op_type: str, x: Value, axis: int) -> Value:
        """`Softmax` or `LogSoftmax` along one axis. Until opset 13 they flatten from their axis onward."""
        if self.opset >= 13:
            return self.op(op_type, x, axis_i=axis_of(x.rank, axis))
        return self.swap_axes(self.op(op_type, self.swap_axes(x, axis, -1), axis_i=x.rank - 1), axis, -1)

    def floor_divide(self, a: Value, b: Any) -> Value:
        """Python's `//` on integer tensors. ONNX's `Div` truncates."""
        b = self.tensor(b, a.dtype)
        quotient = a / b
        if not a.dtype.is_signed:
            return quotient
        rest = a - quotient * b
        inexact = (
            rest < 0
            if b.const is not None and bool((b.const > 0).all())
            else ((rest < 0) ^ (b < 0)) & self.tensor(rest, torch.bool)
        )
        return quotient - self.cast(inexact, a.dtype)

    def along(self, vector: Value, axis: int | None, rank: int) -> Value:
        """A vector shaped to broadcast along `axis` of a tensor of this rank."""
        return vector if axis is None else self.unsqueeze(vector, range(1, rank - axis))

    def scale(self, x: Value, factor: Any) -> Value:
        """`x * factor`, without a node for a factor of 1."""
        return x if isinstance(factor, (int, float)) and factor == 1 else x * self.tensor(factor, x.dtype)


def _is_stored(node: NodeSpec, dtype: torch.dtype) -> bool:
    return dtype in STORAGE_SINCE or any(x is not None and x.dtype in STORAGE_SINCE for x in node.inputs)


def _is_never_negative(index: Value, depth: int = 4) -> bool:
    """It looks through `depth` sums and products, but not those of data, which may overflow."""
    while index.producer and index.producer.op_type in _REARRANGING and index.producer.inputs[0] is not None:
        index = index.producer.inputs[0]
    if index.const is not None:
        return not bool((index.const < 0).any())
    if index.contents is not None:
        return all(dims.at_least(size, 0) for size in index.contents)
    if (node := index.producer) is None:
        return False
    if node.op_type == "Range":
        return [known_ints(value) for value in node.inputs[::2]] == [(0,), (1,)]
    if node.op_type in ("Add", "Cast", "Mul") and index.origin <= Origin.SIZE and index.dtype == torch.int64:
        return depth > 0 and all(_is_never_negative(value, depth - 1) for value in node.inputs)
    return node.op_type in ("NonZero", "ArgMax", "ArgMin")


def _fits_float32(element: Value) -> bool:
    return element.const is not None and (
        element.dtype != torch.float64 or bool(element.const.float() == element.const)
    )
