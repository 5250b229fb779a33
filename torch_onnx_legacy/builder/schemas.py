"""What each opset's specification allows for a node, and what the runtime has kernels for."""

import functools
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
import torch

from torch_onnx_legacy.options.targets.profile import Profile
from torch_onnx_legacy.tensors.dtypes import STORAGE_SINCE, TO_ONNX, dtype_name

INPUTS_SINCE = {
    "Slice": 10,
    "TopK": 10,
    "Clip": 11,
    "Pad": 11,
    "Squeeze": 13,
    "Unsqueeze": 13,
    "Split": 13,
    "ReduceSum": 13,
}
"""The opset at which an operator's attributes became inputs. The other reductions followed at 18."""
_BY_TYPE_STRING = {f"tensor({code.name.lower()})": dtype for dtype, code in TO_ONNX.items()}
_Option = onnx.defs.OpSchema.FormalParameterOption


class Schema(NamedTuple):
    """One version of an operator. Inputs and outputs are given by their type variables."""

    op_type: str
    onnx_schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[torch.dtype]]
    runnable: dict[str, frozenset[torch.dtype]]
    """The allowed dtypes for which the runtime has a kernel."""
    ruled_out: dict[str, frozenset[torch.dtype]]
    """The allowed dtypes that the target lacks."""

    def input_variable(self, index: int) -> str:
        return self.inputs[index if index < len(self.inputs) else -1]

    def output_variable(self, index: int) -> str:
        return self.outputs[index if index < len(self.outputs) else -1]


class Binding(NamedTuple):
    """A schema's type variables, as one node's inputs settle them."""

    schema: Schema
    dtypes: dict[str, torch.dtype]
    gaps: tuple[str, ...]
    """The variables whose dtype is forbidden or has no kernel."""
    usual_dtype: torch.dtype | None = None
    """That of all outputs, if the inputs settle it, and every opset and the target have it."""


@functools.cache
def _without_kernels() -> dict[str, dict[str, list[str]]]:
    """The gaps of ONNX Runtime 1.32, from `tools/tables/kernels.py`. Every file avoids them, so it can be verified."""
    return json.loads(Path(__file__).with_name("kernels.json").read_bytes())


@functools.lru_cache(maxsize=4096)
def schema_at(op_type: str, opset: int, target: Profile | None = None) -> Schema | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset, "")
    except onnx.defs.SchemaError:
        return None
    if schema.deprecated:
        return None
    kinds: dict[str, Sequence[str]] = {
        parameter.type_str: [parameter.type_str] for parameter in (*schema.inputs, *schema.outputs)
    }
    kinds.update({constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints})
    allowed = {name: _dtypes(strings) for name, strings in kinds.items()}
    gaps = _without_kernels().get(f"{op_type}-{schema.since_version}", {})
    ruled_out = {name: _named(target.lacking(op_type, schema.since_version, name) if target else ()) for name in kinds}
    runnable = {name: allowed[name] - ruled_out[name] - _named(gaps.get(name, ())) for name in kinds}
    inputs, outputs = (tuple(parameter.type_str for parameter in side) for side in (schema.inputs, schema.outputs))
    return Schema(op_type, schema, inputs, outputs, allowed, runnable, ruled_out)


def _named(names: Collection[str]) -> frozenset[torch.dtype]:
    return frozenset(dtype for dtype in TO_ONNX if names and dtype_name(dtype) in names)


def _dtypes(type_strings: Sequence[str]) -> frozenset[torch.dtype]:
    return frozenset(_BY_TYPE_STRING[text] for text in type_strings if text in _BY_TYPE_STRING)


@functools.lru_cache(maxsize=4096)
def bind(
    op_type: str,
    opset: int,
    target: Profile | None,
    dtypes: tuple[torch.dtype | None, ...],
    attributes: tuple[str, ...],
) -> Binding | None:
    """Check a node against its schema, if the opset has one. A TypeError is a fault in the symbolic, not the model."""
    if (schema := schema_at(op_type, opset, target)) is None:
        return None
    spec, node = schema.onnx_schema, f"{op_type} at opset {opset}"
    if not spec.min_input <= len(dtypes) <= spec.max_input:
        raise TypeError(f"{node} does not take {len(dtypes)} inputs")
    if unknown := set(attributes) - set(spec.attributes):
        raise TypeError(f"{node} has no attribute {min(unknown)!r}")
    if absent := {name for name, attribute in spec.attributes.items() if attribute.required} - set(attributes):
        raise TypeError(f"{node} needs the attribute {min(absent)!r}")
    bound: dict[str, torch.dtype] = {}
    for index, dtype in enumerate(dtypes):
        if dtype is None:
            if spec.inputs[min(index, len(spec.inputs) - 1)].option != _Option.Optional:
                raise TypeError(f"{node} needs input {index}")
        elif bound.setdefault(variable := schema.input_variable(index), dtype) != dtype:
            raise TypeError(f"{node} needs inputs of one dtype, not {bound[variable]} and {dtype}")
    gaps = tuple(name for name, dtype in bound.items() if dtype not in schema.runnable[name])
    result = bound.get(schema.outputs[0]) if len(set(schema.outputs)) == 1 and not gaps else None
    return Binding(schema, bound, gaps, None if result == torch.bfloat16 or result in STORAGE_SINCE else result)
