"""Finds the kernels that each old ONNX Runtime lacks, by running one-node models in it, and writes its profile.

Run it from the repository's root, after `make runtimes`: `python -m tools.probes.kernels [TARGET ...]`.

It rewrites a profile from its marker line on. What is above that line is written by hand.
"""

import itertools
import json
import sys
import textwrap
from collections.abc import Iterator

import numpy
import onnx
from onnx import helper, numpy_helper

from tools.install.runtimes import ONNX_RUNTIMES, installed_python
from tools.probes.example_nodes import Fixed, example_node
from tools.tables.kernels import as_toml
from torch_onnx_legacy.options.settings import MIN_OPSET
from torch_onnx_legacy.options.targets import vocabulary
from torch_onnx_legacy.options.targets.loading import SHIPPED, load_profile
from torch_onnx_legacy.options.targets.profile import ir_version_for
from torch_onnx_legacy.verification.tool_chains import Job, Ran, run_jobs

MARKER = "# From here on, written by tools/probes/kernels.py.\n"
# The dtype that the other type variables have while one is probed.
_USUAL = ("float32", "int64", "uint8", "bool", "int32")


def _allowed(schema: onnx.defs.OpSchema) -> dict[str, list[str]]:
    texts = {parameter.type_str: [parameter.type_str] for parameter in (*schema.inputs, *schema.outputs)}
    texts.update({constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints})
    return {v: [name for name, own in vocabulary.DTYPES.items() if f"tensor({own})" in texts[v]] for v in texts}


def _job(schema: onnx.defs.OpSchema, dtypes: dict[str, str]) -> Job | None:
    if (example := example_node(schema, dtypes)) is None:
        return None
    operands, attributes = example
    names, feed, weights = [], {}, []
    for index, operand in enumerate(operands):
        names.append(name := "" if operand is None else f"x{index}")
        dtype = dtypes[schema.inputs[min(index, len(schema.inputs) - 1)].type_str]
        if isinstance(operand, Fixed):
            weights.append(numpy_helper.from_array(numpy.array(operand.values, dtype), name))
        elif operand is not None:
            feed[name] = numpy.ones(operand, dtype)
    required = sum(output.option != onnx.defs.OpSchema.FormalParameterOption.Optional for output in schema.outputs)
    wanted = schema.outputs[: required or 1] * (2 if schema.name == "Split" else 1)
    outputs = {f"y{index}": numpy.dtype(dtypes[output.type_str]) for index, output in enumerate(wanted)}
    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
        for name, dtype, shape in [
            *((n, x.dtype, x.shape) for n, x in feed.items()),
            *((*o, None) for o in outputs.items()),
        ]
    ]
    node = helper.make_node(schema.name, names, list(outputs), **attributes)
    graph = helper.make_graph([node], "probe", described[: len(feed)], described[len(feed) :], weights)
    opset = max(schema.since_version, MIN_OPSET)
    imports = [helper.make_opsetid("", opset)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=max(4, ir_version_for(opset)))
    return Job(onnx.shape_inference.infer_shapes(model).SerializeToString(), feed, list(outputs), optimize=False)


def _schemas(max_opset: int) -> Iterator[onnx.defs.OpSchema]:
    for name in sorted(vocabulary.operator_versions()):
        opsets = [opset for opset in range(MIN_OPSET, max_opset + 1) if onnx.defs.has(name, opset)]
        versions = {(schema := onnx.defs.get_schema(name, opset)).since_version: schema for opset in opsets}
        yield from (schema for schema in versions.values() if not schema.deprecated and all(_allowed(schema).values()))


def _trials(schema: onnx.defs.OpSchema) -> list[dict[str, str]]:
    """Each dtype of each variable, with the usual ones in the others."""
    allowed = _allowed(schema)
    usual = {v: next((name for name in _USUAL if name in names), names[0]) for v, names in allowed.items()}
    trials = [{**usual, variable: name} for variable, names in allowed.items() for name in names]
    return list({json.dumps(trial): trial for trial in trials}.values())


def probe(target: str) -> str:
    """The generated part of the target's profile."""
    python = installed_python(target) or sys.exit(f"{target} is not installed. Run `make runtimes`.")
    schemas = list(_schemas(load_profile(target).max_opset))
    cases = [(s, trial, job) for s in schemas for trial in _trials(s) if (job := _job(s, trial))]
    results = run_jobs(python, "onnxruntime", [job for _, _, job in cases])
    working, table = set(), {}
    for schema, group in itertools.groupby(zip(cases, results), key=lambda pair: pair[0][0]):
        ran = [trial for (_, trial, _), result in group if _is_right(schema, trial, result)]
        working.update([schema.name] if ran else [])
        variables = [constraint.type_param_str for constraint in schema.type_constraints]
        gaps = {v: [name for name in _allowed(schema)[v] if all(t[v] != name for t in ran)] for v in variables}
        # NumPy cannot hold bfloat16, so it counts as missing.
        table[schema] = {variable: names for variable, names in gaps.items() if names}
    listed = textwrap.fill(
        json.dumps(sorted({schema.name for schema in table} - working)), 110, subsequent_indent="    "
    )
    rows = {f"{s.name}-{s.since_version}": gaps for s, gaps in table.items() if gaps and s.name in working}
    return f"avoid_ops = {listed}\n\n{as_toml(rows)}"


def _is_right(schema: onnx.defs.OpSchema, trial: dict[str, str], result: Ran | str) -> bool:
    return not isinstance(result, str) and result.outputs[0].dtype == trial[schema.outputs[0].type_str]


def main() -> None:
    for target in sys.argv[1:] or ONNX_RUNTIMES:
        path = SHIPPED / f"{target}.toml"
        head = path.read_text(encoding="utf-8").partition(MARKER)[0]
        path.write_text(head + MARKER + probe(target), encoding="utf-8")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
