"""Reads a whole model into a builder, or raises one error that lists every node at fault."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import Refusal
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.errors import Finding, InvalidArgumentError, UnsupportedOperatorError
from torch_onnx_legacy.importing import edges
from torch_onnx_legacy.importing.stored_tensors import StoredTensors
from torch_onnx_legacy.importing.walk import Fault, Scope, Walk, opsets_of
from torch_onnx_legacy.options.settings import Options, supported_opsets
from torch_onnx_legacy.rewrites import applying


class Original:
    """The model to convert."""

    def __init__(self, model: onnx.ModelProto, path: Path | None, input_shapes: Any, keeps_defaults: bool) -> None:
        self.model, self.path, self.tensors = model, path, StoredTensors(path)
        self.opsets = opsets_of(model) or {"": 1}  # Before IR version 3 a file names none.
        if (opset := self.opsets.get("", 1)) > (newest := onnx.defs.onnx_opset_version()):
            raise InvalidArgumentError(
                f"The model has opset {opset}, and onnx knows up to {newest}: pip install -U onnx."
            )
        self.inputs, self.outputs = edges.fed_inputs(model, keeps_defaults), list(model.graph.output)
        for side, values in (("inputs", self.inputs), ("outputs", self.outputs)):
            if len({x.name for x in values}) < len(values) or not all(
                isinstance(x.name, str) and x.name for x in values
            ):
                raise InvalidArgumentError(f"The model is not valid: its {side} do not have distinct names in UTF-8.")
        self.input_sizes = edges.input_sizes(self.inputs, input_shapes)
        self.has_new_shapes = bool(input_shapes)


class Read(NamedTuple):
    g: Builder
    inputs: list[Value]
    outputs: list[Value]
    faults: list[Fault]


def read(original: Original, options: Options) -> Read:
    if options.target and options.target.static_shapes:
        edges.require_static(original.input_sizes, options.target.name)
    if (result := _read(original, options, stops_at_first=False)).faults:
        raise _error(result.faults, options.opset, _lowest_opset(original, options))
    return result


def _read(original: Original, options: Options, stops_at_first: bool) -> Read:
    g = Builder(options, applying)
    walk, inputs, outputs = Walk(g, original.model, original.tensors, stops_at_first), {}, []
    faults: list[Fault] = []

    @contextlib.contextmanager
    def at(place: str, name: str) -> Iterator[None]:
        g.source = Fault(repr(name), place, "")
        try:
            yield
        except Refusal as refusal:
            faults.append(Fault(repr(name), place, refusal.reason))

    for declared in original.inputs:
        with at("input", declared.name):
            inputs[declared.name] = edges.enter(g, declared, original.input_sizes[declared.name])
    if faults:
        return Read(g, [], [], faults)
    with at("graph", original.model.graph.name):
        results = walk.graph(original.model.graph, Scope(collections.ChainMap(), original.opsets), inputs)
    taken: set[ir.Value] = set()
    for index, declared in enumerate(() if faults or walk.faults else original.outputs):
        with at("output", declared.name):
            is_input = declared.name in inputs  # Then no node may give it its name.
            outputs.append(results[index] if is_input else edges.leave(g, results[index], declared, taken))
    if not faults and not walk.faults:
        faults += [source._replace(reason=reason) for source, reason in g.finish([*inputs.values()], outputs)]
    return Read(g, list(inputs.values()), outputs, [*walk.faults.values(), *faults])


def _lowest_opset(original: Original, options: Options) -> int | None:
    """Found by converting the whole model, so that it is certain."""
    for opset in range(options.opset + 1, supported_opsets(options.target).stop):
        with contextlib.suppress(Exception):
            if not _read(original, dataclasses.replace(options, opset=opset), stops_at_first=True).faults:
                return opset
    return None


def _error(faults: Sequence[Fault], opset: int, lowest: int | None) -> UnsupportedOperatorError:
    alike = collections.defaultdict(list)
    for fault in faults:
        alike[fault.operator, fault.reason].append(fault.node)
    lines = [f"{len(faults)} {'node' if len(faults) == 1 else 'nodes'} cannot be converted to opset {opset}."]
    for (operator, reason), names in alike.items():
        lines += [f"  {operator}: {', '.join(names)}", f"    {reason.partition(' Export model.')[0]}"]
    if any("Make that static" in fault.reason for fault in faults):
        lines.append("input_shapes makes an axis static.")
    if lowest is None:
        lines.append("No later opset that may be written takes the whole model.")
    else:
        lines.append(f"The whole model converts from opset {lowest}: pass opset_version={lowest}.")
    error = UnsupportedOperatorError("\n".join(lines), tuple(dict.fromkeys(operator for operator, _ in alike)))
    error._findings = tuple(
        Finding("unsupported-operator", "error", f"{x.operator} {x.node}: {x.reason}") for x in faults
    )
    return error
