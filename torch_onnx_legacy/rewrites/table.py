"""The table of rules. A rule says "this ONNX node, written otherwise", and `When` says for which reason.

    @rule("HardSwish")
    def _hard_swish(g, x):
        return x * g.op("HardSigmoid", x, alpha_f=1 / 6, beta_f=0.5)

A rule takes the builder, the node's inputs, and its attributes by name. With a parameter called `node` it also gets the
whole `NodeSpec`. It returns the outputs, or None if it does not apply. The nodes that it builds are rewritten in turn.
"""

import bisect
import enum
import functools
import importlib
import json
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.options.targets.vocabulary import FAULTS
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION

F = TypeVar("F", bound=Callable[..., Any])
_PACKAGE = "torch_onnx_legacy.rewrites.rules"
INDEX = Path(__file__).with_name("rule_files.json")
"""What `files_by_need` gives, so that an export imports only the files of rules that it needs."""


class When(enum.IntEnum):
    """When a rule is tried, in order of precedence. Among rules of one kind, it goes by file and then by line."""

    OTHER_VERSION = enum.auto()
    """The node comes from a file or a function, and is written for `node.opset`: see `versions.py`."""
    ALWAYS = enum.auto()
    """For every node, since the runtime or this opset's version of the operator would get some of them wrong."""
    FITTING = enum.auto()
    """The target has not this form of the operator, or leaves it to the CPU: see `fitting/`."""
    BEFORE_WIDENING = enum.auto()
    """As `LACKING`, and better than the same operator between casts to a wider dtype."""
    LACKING = enum.auto()
    """The file cannot have the node: the opset or the target lacks it or its dtype, or it is in `avoid_ops`."""


class Rule(NamedTuple):
    build: Callable[..., Any]
    fault: str | None
    opsets: Collection[int] | None
    rounds: bool
    error: float
    file: str
    """In `rules/`. One of `fitting/`, which imports its own, has "~" and so comes last."""

    def is_for(self, g: Builder) -> bool:
        if (self.fault and self.fault not in g.options.faults) or (self.error and not g.options.is_restricted):
            return False
        return self.opsets is None or g.opset in self.opsets

    def apply(self, g: Builder, node: NodeSpec) -> Sequence[Value] | None:
        inputs, narrow = node.inputs, None
        if self.rounds and inputs[0].dtype in HALF_PRECISION:
            narrow = inputs[0].dtype
            inputs = tuple(g.cast(x, torch.float32) if x is not None and x.is_floating else x for x in inputs)
        code = self.build.__code__
        whole = {"node": node} if "node" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] else {}
        if (result := self.build(g, *inputs, **node.attributes, **whole)) is None:
            return None
        return [g.cast(result, narrow)] if isinstance(result, Value) else result


RULES: dict[When, dict[str, list[Rule]]] = {when: {} for when in When}


def rule(
    op_types: str,
    when: When = When.LACKING,
    *,
    fault: str | None = None,
    opsets: Collection[int] | None = None,
    rounds: bool = False,
    error: float = 0,
) -> Callable[[F], F]:
    """Register a rule for one operator, or for several with spaces between.

    Args:
        fault: The rule is tried always, but only for a target whose profile names this fault.
        opsets: It is only for exports at these opsets.
        rounds: It rounds several times, so it computes half precision in float32.
        error: It is an approximation within this relative error, so it needs a `target` or `avoid_ops`.
    """
    assert fault is None or fault in FAULTS

    def register(build: F) -> F:
        caller = sys._getframe(1).f_globals["__name__"]
        file = caller.removeprefix(f"{_PACKAGE}.") if caller.startswith(_PACKAGE) else "~"
        for op_type in op_types.split():
            rules = RULES[When.ALWAYS if fault else when].setdefault(op_type, [])
            bisect.insort(rules, Rule(build, fault, opsets, rounds, error, file), key=lambda rule: rule.file)
        return build

    return register


def rules_for(g: Builder, when: When, op_type: str) -> Sequence[Rule]:
    """Those that apply to this export, in order of precedence."""
    _load(when, op_type, g.opset, g.options.faults)
    return [rule for rule in RULES[when][op_type] if rule.is_for(g)] if op_type in RULES[when] else ()


def has_rule(when: When, op_type: str) -> bool:
    return when.name in _index().get(op_type, {})


@functools.lru_cache(maxsize=4096)
def _load(when: When, op_type: str, opset: int, faults: frozenset[str]) -> None:
    for need, files in _index().get(op_type, {}).items():
        kind, *opsets = need.split()
        if (kind == when.name or (when is When.ALWAYS and kind in faults)) and (not opsets or str(opset) in opsets):
            for file in files.split():
                importlib.import_module(f"{_PACKAGE}.{file}")


@functools.cache
def _index() -> dict[str, dict[str, str]]:
    return json.loads(INDEX.read_bytes())


def files_by_need() -> dict[str, dict[str, str]]:
    """By operator, and then by fault or `When` with any opsets: `{"Add": {"ALWAYS 10": "layers", ...}, ...}`."""
    for path in Path(__file__).with_name("rules").glob("[!_]*.py"):
        importlib.import_module(f"{_PACKAGE}.{path.stem}")
    found: dict[str, dict[str, dict[str, None]]] = {}
    for when, table in RULES.items():
        for op_type, rule in ((op_type, x) for op_type, rules in table.items() for x in rules if x.file != "~"):
            opsets = rule.opsets if when is When.ALWAYS and rule.opsets else ()
            need = " ".join(map(str, (rule.fault or when.name, *opsets)))
            found.setdefault(op_type, {}).setdefault(need, {})[rule.file] = None
    return {op_type: {need: " ".join(files) for need, files in found[op_type].items()} for op_type in sorted(found)}
