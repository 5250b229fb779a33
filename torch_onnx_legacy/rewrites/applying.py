"""Applies the rules to a node, or says why none gives a form that the file can have. `Builder` calls this module."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.folding import fold_weights, folds
from torch_onnx_legacy.builder.refusal import Refusal, refuse
from torch_onnx_legacy.builder.schemas import Binding
from torch_onnx_legacy.builder.shape_inference import infer_shapes
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.options.targets.vocabulary import WITHOUT_KERNEL
from torch_onnx_legacy.rewrites import widening
from torch_onnx_legacy.rewrites.table import When, rules_for
from torch_onnx_legacy.tensors.dtypes import dtype_name

_DEEPEST = 10  # Rules within rules. The search for a form would otherwise take exponential time to fail.


class _Circular(Refusal):
    """A rule leads back to the operator that it is for."""


class _RuledOut(Refusal):
    def __init__(self, reason: str, obstacle: str) -> None:
        super().__init__(reason)
        self.obstacle = obstacle


def correct(g: Builder, node: NodeSpec) -> Sequence[Value] | None:
    for rule in rules_for(g, When.ALWAYS, node.op_type):
        # A shortcut could restore the very pattern that a target's optimizer trips on.
        if (results := _without_shortcuts(g, rule.apply, g, node) if rule.fault else rule.apply(g, node)) is not None:
            g.store.pinned.update(results if rule.fault else ())
            return results
    return None


def fit(g: Builder, node: NodeSpec, binding: Binding | None) -> Sequence[Value]:
    from torch_onnx_legacy.rewrites.fitting import search  # Most exports need none of it.

    return search.fit(g, node, binding)


def finish(g: Builder, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[tuple[Any, str]]:
    from torch_onnx_legacy.rewrites.fitting import finishing

    return finishing.finish(g, inputs, outputs)


def replace(g: Builder, node: NodeSpec, binding: Binding | None) -> Sequence[Value]:
    """`binding` is None if the opset lacks the operator."""
    key = node.op_type, tuple(None if x is None else x.dtype for x in node.inputs)
    if key in g.replacing or len(g.replacing) >= _DEEPEST:
        raise _Circular(f"Every other form of {node.op_type} leads back to an operator that the file cannot have.")
    for dtype in filter(None, key[1]):
        g.check_dtype(dtype)
    refusals = []
    g.replacing.append(key)
    try:
        for form in _forms(g, node, binding):
            try:
                results = _without_shortcuts(g, form)
            except Refusal as refusal:
                refusals.append(refusal)
                continue
            if results is not None and len(results) == node.outputs:
                if binding is None or g.has(node.op_type):
                    return results
                shapes = infer_shapes(binding.schema, node)  # It often knows more than the steps of the rule.
                return [x if shape is None else g.assume_shape(x, shape) for x, shape in zip(results, shapes)]
    finally:
        g.replacing.pop()
    _give_up(g, node.op_type, binding, refusals)


def _forms(g: Builder, node: NodeSpec, binding: Binding | None) -> Iterator[Callable[[], Sequence[Value] | None]]:
    """The ways to do without the node, best first."""

    def by_rules(when: When) -> list[Callable[[], Sequence[Value] | None]]:
        return [functools.partial(rule.apply, g, node) for rule in rules_for(g, when, node.op_type)]

    if g.options.is_restricted and folds(g.options, node.inputs):
        yield functools.partial(fold_weights, g.store, node)
    yield from by_rules(When.BEFORE_WIDENING)
    if binding and g.options.permits(node.op_type):
        yield functools.partial(widening.in_other_dtypes, g, node, binding)
    yield from by_rules(When.LACKING)


def _without_shortcuts(g: Builder, build: Callable[..., Sequence[Value] | None], *args: Any) -> Sequence[Value] | None:
    before, g.takes_shortcuts = g.takes_shortcuts, False
    try:
        return build(*args)
    finally:
        g.takes_shortcuts = before


def _give_up(g: Builder, op_type: str, binding: Binding | None, refusals: list[Refusal]) -> NoReturn:
    inner = next((refusal for refusal in refusals if not isinstance(refusal, _Circular)), None)
    runtime = g.options.target.name if g.options.target else "ONNX Runtime"
    if binding and not g.options.permits(op_type):
        obstacle = f"{op_type}, " + (
            "which is in avoid_ops" if op_type in g.options.avoid_ops else f"which {runtime} lacks"
        )
        if not g.options.target and op_type not in g.options.avoid_ops:
            obstacle += f" above opset {WITHOUT_KERNEL[op_type] - 1}"
        if isinstance(inner, _RuledOut):
            raise _RuledOut(f"It needs {obstacle}. Its exact form in other operators needs {inner.obstacle}.", obstacle)
        more = f" Its other form fails too: {inner.reason}" if inner else " No other operators give the same result."
        raise _RuledOut(f"It needs {obstacle}.{more}", obstacle)
    if inner is not None:
        raise inner
    if binding is None:
        refuse(f"ONNX has no {op_type} operator at this opset.")
    variable = min(binding.gaps, key=lambda variable: widening.wider_dtype(binding, variable) is not None)
    if (dtype := binding.dtypes[variable]) in binding.schema.allowed[variable]:
        problem = f"{runtime} has no {dtype_name(dtype)} kernel for {op_type}"
    else:
        problem = f"{op_type} takes no {dtype_name(dtype)} tensors at this opset"
    advice = "Export model.float() with float32 inputs." if dtype.is_floating_point else "Cast to float32 first."
    refuse(f"{problem}, and no other type gives the same result. {advice if dtype != torch.float32 else ''}".strip())
