"""`Builder`, the `g` with which symbolics and rules build ONNX nodes.

`g.op` checks a node against the opset, folds it if its inputs are constants, reuses an equal node, and infers the dtype
and shape of its outputs. A node that the file cannot have goes to the rules that the builder was given.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import arranging, computing, dims, finiteness, reshaping, slicing, unchecked
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.fitting_state import Fitting
from torch_onnx_legacy.builder.folding import fold_constants
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.result_inference import contents_of, output_dtype
from torch_onnx_legacy.builder.schemas import INPUTS_SINCE, Binding, bind, schema_at
from torch_onnx_legacy.builder.shape_inference import infer_shapes
from torch_onnx_legacy.builder.shortcuts import SHORTCUTS
from torch_onnx_legacy.builder.sizes import SizeEmitter
from torch_onnx_legacy.builder.store import ValueStore, require_onnx_dtype
from torch_onnx_legacy.builder.values import SCALAR_TYPES, NodeSpec, Number, Origin, Scalar, Value
from torch_onnx_legacy.options.settings import MAX_OPSET, Options
from torch_onnx_legacy.source.graph import Scope
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import STORAGE_SINCE, TO_ONNX, dtype_name
from torch_onnx_legacy.tensors.evaluation import SMALL_BYTES, without_repeats

_RANDOM = frozenset(
    ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)
_NEVER_REUSED = _RANDOM | {"QuantizeLinear", "DequantizeLinear"}
_ONLY_VALUES = frozenset((Value,))
_ORIGINS = {"Shape": Origin.SIZE, "Size": Origin.SIZE, **dict.fromkeys(_RANDOM, Origin.DATA)}
_CONSTANT, _PARAMETER, _SIZE = Origin.CONSTANT, Origin.PARAMETER, Origin.SIZE  # An enum is slow to give a member.
_TENSOR_LIKE = (*SCALAR_TYPES, list, tuple, torch.Tensor)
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
        results = self.node(op_type.removeprefix("onnx::"), inputs, attributes and attrs.parse(attributes), outputs)
        return results[0] if outputs == 1 else tuple(results)

    def node(self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int) -> Sequence[Value]:
        """As `op`, with the attributes under their ONNX names, and always a sequence of outputs."""
        if op_type == "Constant":
            return [self.constant(attributes["value"])]
        if "::" in op_type:
            return unchecked.emit(
                self, op_type, [x if x is None else self.tensor(x) for x in inputs], attributes, count
            )
        values = tuple(inputs) if _ONLY_VALUES.issuperset(map(type, inputs)) else self._as_values(op_type, inputs)
        store = self.store
        if store.unchecked and any(map(unchecked.is_untyped, values)):
            return unchecked.after_untyped(self, op_type, values, attributes, count)
        key = (op_type, values, attrs.identity(attributes) if attributes else (), count)
        if (results := store.reusable.get(key)) is None:
            node = NodeSpec(op_type, values, attributes, count)
            results = (
                fold_constants(store, node)
                or (op_type in SHORTCUTS and self._shortened(node))
                or self._rules.correct(self, node)
                or self.write(node)
            )
            if op_type not in _NEVER_REUSED:
                store.reusable[key] = results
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
        node.meta.update(scope=self.scope, taken_names=len(self.taken_names), source=self.source)
        node.doc_string = self.doc_string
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
        values = list(inputs)
        for index, x in enumerate(inputs):
            if x is None or isinstance(x, Value):
                continue
            if not isinstance(x, _TENSOR_LIKE):
                refuse(f"It does not support arguments of the kind {type(x).__name__}.")
            values[index] = self.tensor(x, self._dtype_for(op_type, inputs, index))
        return tuple(values)

    def _dtype_for(self, op_type: str, inputs: Sequence[Any], index: int) -> torch.dtype | None:
        """That of an input which is given as numbers: the only one allowed, or that of a value which must match it."""
        schema = schema_at(op_type, self.opset) or schema_at(op_type, MAX_OPSET)
        variable = schema.input_variable(index) if schema else "T"
        if schema and len(only := schema.allowed[variable]) == 1:
            return next(iter(only))
        variable = "T" if op_type == "Pow" else variable
        for place, x in enumerate(inputs):
            if isinstance(x, Value) and (not schema or schema.input_variable(place) == variable):
                return x.dtype
        return None

    def bind(self, node: NodeSpec) -> Binding | None:
        dtypes = tuple([None if x is None else x.dtype for x in node.inputs])
        return bind(node.op_type, self.opset, self.options.target, dtypes, tuple(node.attributes))

    def _shortened(self, node: NodeSpec) -> Sequence[Value] | None:
        if not self.takes_shortcuts or self.bind(node) is None:
            return None
        result = SHORTCUTS[node.op_type](self, *node.inputs, **node.attributes)
        return None if result is None else [result]

    def emit(self, node: NodeSpec, binding: Binding) -> list[Value]:
        """Add the node as it is."""
        op_type, inputs, attributes, count, _ = node
        dtypes = [binding.usual_dtype] * count if binding.usual_dtype else self._output_dtypes(node, binding)
        shapes, handles, origin = infer_shapes(binding.schema, node), [], _CONSTANT
        for x in inputs:
            handles.append(None if x is None else x.handle or self.handle(x))
            origin = origin if x is None or x.origin <= origin else x.origin
        self.append(written := ir.Node("", op_type, handles, attrs.to_ir(attributes) if attributes else (), count))
        origin, results = _ORIGINS.get(op_type, origin), []
        for handle, dtype, shape in zip(written.outputs, dtypes, shapes):
            results.append(value := Value(self, dtype, None, origin))
            value.handle, value.producer = handle, node
            if shape is not None:
                self.store.assume_shape(value, shape)
                if origin <= _PARAMETER and dims.is_static(value.shape) and not _is_stored(node, dtypes[0]):
                    handle.meta["type"] = dtype, value.shape  # A pass may fold it into a weight.
        for x in (*(x for x in inputs if x is not None), *results) if self.options.precision else ():
            self.handle(x).meta["value"] = x  # The finished graph has no types of its own.
        if origin is _SIZE:
            results[0].contents = contents_of(node, results[0])
        return results

    def _output_dtypes(self, node: NodeSpec, binding: Binding) -> list[torch.dtype]:
        schema, target = binding.schema, self.options.target
        dtypes = [output_dtype(binding, node, index) for index in range(node.outputs)]
        for index, dtype in enumerate(dtypes):
            self.check_dtype(dtype)
            if dtype in schema.ruled_out[schema.output_variable(index)] and target and not target.is_narrow:
                refuse(f"{target.name} has no {node.op_type} kernel that gives {dtype_name(dtype)}.")
        return dtypes

    # Values.

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """A fixed tensor, from a tensor, a Python number or nested lists of numbers. Floats default to float32."""
        return self.store.constant(value, dtype)

    def tensor(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """Any argument as a tensor: a number as a 0-d one, a list as a vector. Floats default to float32."""
        if type(value) is Value and dtype in (None, value.dtype):
            return value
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
            return [item if type(item) is int else self.require_constant(item) for item in value]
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

    reshape = reshaping.reshape
    unsqueeze = arranging.unsqueeze
    squeeze = arranging.squeeze
    transpose = arranging.transpose
    swap_axes = arranging.swap_axes
    move_axis = arranging.move_axis
    flatten = arranging.flatten
    expand = arranging.expand
    broadcast = arranging.broadcast
    full = arranging.full
    concat = arranging.concat
    stack = arranging.stack
    along = arranging.along
    arange = computing.arange
    reduce = computing.reduce
    clip = computing.clip
    top_k = computing.top_k
    softmax = computing.softmax
    floor_divide = computing.floor_divide
    scale = computing.scale
    split = slicing.split
    narrow = slicing.narrow
    slice = slicing.slice
    slice_positions = slicing.slice_positions
    wrap_index = slicing.wrap_index
    gather = slicing.gather
    pad = slicing.pad
    pad_axis = slicing.pad_axis


def _is_stored(node: NodeSpec, dtype: torch.dtype) -> bool:
    return dtype in STORAGE_SINCE or any(x is not None and x.dtype in STORAGE_SINCE for x in node.inputs)
