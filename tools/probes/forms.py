"""Finds the forms of nodes that each tool chain computes rightly, by running examples in it, and writes its profile.

Run it from the repository's root, after `make toolchains`: `python -m tools.probes.forms [TARGET ...] [--only REGEX]`.

A form is listed if it has at least two examples, and all give ONNX Runtime's results. One example of an image comes
from a convolution, since tool chains fuse those with what follows. A profile is rewritten from its marker line on.
"""

import argparse
import collections
import hashlib
import json
import re
import shelve
import sys
import textwrap
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tools.install.runtimes import TOOL_CHAINS, installed_python
from tools.probes import example_forms, example_quantized
from tools.probes.example_contexts import CONTEXTS
from tools.probes.example_forms import Data, Draw, Example
from torch_onnx_legacy.options.settings import supported_opsets
from torch_onnx_legacy.options.targets import forms
from torch_onnx_legacy.options.targets.loading import SHIPPED, load_profile
from torch_onnx_legacy.options.targets.profile import Profile, ir_version_for
from torch_onnx_legacy.verification.tool_chains import Job, run_jobs

MARKER = "# From here on, written by tools/probes/forms.py.\n"
TOLERANCES = {"float32": 2e-4, "float16": 1e-2}
"""Of the largest result."""
_SLOW_TO_START = ("ncnn", "qnn", "rknn")  # They get several examples in one file, and those again singly if it fails.
_TOGETHER = 12
_OLDER_NAMES = {"constant_value": "value", "K": "k"}
_RIGHT, _ON_CPU = "right", "right, on the CPU"


class Trial(NamedTuple):
    use: forms.Use
    model: onnx.ModelProto
    feed: dict[str, numpy.ndarray]
    wanted: list[numpy.ndarray]

    @property
    def key(self) -> str:
        return hashlib.sha1(self.model.SerializeToString() + b"".join(map(bytes, self.feed.values()))).hexdigest()


def _spelled(example: Example, opset: int) -> tuple[list[Any], dict[str, Any]] | None:
    """The inputs and attributes at this opset, if it has the node."""
    if not onnx.defs.has(example.op_type, opset):
        return None
    schema, operands, attributes = onnx.defs.get_schema(example.op_type, opset), list(example.operands), {}
    places = {parameter.name: index for index, parameter in enumerate(schema.inputs)}
    for name, value in example.settings.items():
        if name in places:
            operands += [None] * (places[name] + 1 - len(operands))
            operands[places[name]] = numpy.array(value, "float32" if numpy.array(value).dtype.kind == "f" else "int64")
        elif (older := _OLDER_NAMES.get(name, name)) in schema.attributes:
            attributes[older] = value[0] if name == "K" else value
        else:
            return None
    if example.op_type == "Resize" and opset < 13:
        operands = [numpy.zeros(0, "float32") if x is None else x for x in operands]
    if example.op_type == "GridSample" and opset >= 20:
        attributes["mode"] = attributes["mode"].removeprefix("bi")
    return operands, attributes


def _lead_in(x: numpy.ndarray, profile: Profile, is_fused: bool) -> tuple[str, list[Any], dict] | None:
    """A node that hands the input on unchanged."""
    if x.dtype == "float32" and is_fused and x.ndim == 4 and len(x) == 1 and numpy.isfinite(x).all():
        return "Conv", [numpy.eye(x.shape[1], dtype="float32")[..., None, None]], {"kernel_shape": [1, 1]}
    if x.dtype == "float32" and x.ndim > 1 and "guessed-batch-axis" in profile.faults:  # As the exporter adds it.
        ones = numpy.ones(x.shape[1], "float32")
        return ("MaxPool", [], {"kernel_shape": [1] * (x.ndim - 2)}) if x.ndim > 2 else ("PRelu", [ones], {})
    return None


def _tensor(x: Any) -> forms.Tensor | None:
    if x is None or isinstance(x, Data):
        return x and forms.Tensor(x.array.dtype.name, x.array.shape)
    return forms.Tensor(x.dtype.name, x.shape, True, x.ravel().tolist() if x.size <= forms.MOST_VALUES else None)


def _described(arrays: dict[str, numpy.ndarray]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in arrays.items()
    ]


def _trial(example: Example, opset: int, spelled: Any, profile: Profile, is_fused: bool) -> Trial | None:
    (operands, attributes), nodes, feed, weights = spelled, [], {}, []

    def fixed(array: numpy.ndarray) -> str:
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def entered(array: numpy.ndarray) -> str:
        feed[name := f"x{len(feed)}"] = array
        if (lead := _lead_in(array, profile, is_fused)) is None:
            return name
        nodes.append(helper.make_node(lead[0], [name, *map(fixed, lead[1])], [f"{name}_"], f"{name}_", **lead[2]))
        return f"{name}_"

    names = ["" if x is None else entered(x.array) if isinstance(x, Data) else fixed(x) for x in operands]
    results = [f"y{index}" for index in range(example.outputs)]
    nodes.append(helper.make_node(example.op_type, names, results, "node", **attributes))
    graph = helper.make_graph(
        nodes, "probe", _described(feed), [*map(helper.make_empty_tensor_value_info, results)], weights
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=max(4, ir_version_for(opset))
    )
    try:
        wanted = _results(model, feed)
    except Exception:
        return None  # The opset lacks this dtype.
    outputs = [forms.Tensor(y.dtype.name, y.shape) for y in wanted]
    return Trial(forms.Use(example.op_type, opset, [*map(_tensor, operands)], attributes, outputs), model, feed, wanted)


def _results(model: onnx.ModelProto, feed: dict[str, numpy.ndarray]) -> list[numpy.ndarray]:
    """ONNX Runtime's. The model's outputs get their types."""
    options, names = onnxruntime.SessionOptions(), [output.name for output in model.graph.output]
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    wanted = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    model.graph.ClearField("output")
    model.graph.output.extend(_described(dict(zip(names, wanted))))
    return wanted


def _quantized_trials(profile: Profile) -> Iterator[Trial]:
    imports = [helper.make_opsetid("", opset := supported_opsets(profile)[-1])]
    for uses, graph, feed in example_quantized.examples(opset):
        model = helper.make_model(graph, opset_imports=imports, ir_version=ir_version_for(opset))
        wanted = _results(model, feed)
        yield from (Trial(use, model, feed, wanted) for use in uses)


def _spoilt(names: Sequence[tuple[str, str]], profile: Profile, known: MutableMapping[str, str]) -> Iterator[Any]:
    """The operators and forms among `names` that fail in a context."""
    opset = supported_opsets(profile)[-1]
    for context in CONTEXTS:
        if opset >= context.opset and (own := [name for name in names if re.match(context.forms, " ".join(name))]):
            model, feed = context.build(opset)
            model.ir_version = ir_version_for(opset)
            _run(
                [trial := Trial(forms.Use("", opset, [], {}, []), model, feed, _results(model, feed))],
                profile,
                known,
                1,
            )
            yield from () if known[trial.key] in (_RIGHT, _ON_CPU) else own


def _trials(examples: Sequence[Example], profile: Profile) -> Iterator[Trial]:
    """Each example at the highest opset, and at each lower one where it is spelled otherwise."""
    for index, example in enumerate(examples):
        seen = set()
        for opset in reversed(supported_opsets(profile)):
            if (spelled := _spelled(example, opset)) is None:
                continue
            if (key := (len(spelled[0]), *spelled[1], "Softmax" in example.op_type and opset < 13)) not in seen:
                seen.add(key)
                yield from filter(None, [_trial(example, opset, spelled, profile, is_fused=index % 3 == 1)])


def _job(trials: Sequence[Trial]) -> Job:
    """One file for them all. The names of each begin with its position: "e0_"."""
    model, feed = onnx.compose.add_prefix(trials[0].model, "e0_"), {}
    for index, trial in enumerate(trials):
        if index:
            model.graph.MergeFrom(onnx.compose.add_prefix_graph(trial.model.graph, f"e{index}_"))
        feed |= {f"e{index}_{name}": x for name, x in trial.feed.items()}
    return Job(
        model.SerializeToString(), feed, [value.name for value in model.graph.output], seconds=15 + 4 * len(trials)
    )


def difference(got: numpy.ndarray, wanted: numpy.ndarray, profile: Profile) -> str:
    """What is wrong with a tool chain's result. It may give floats for integers, but the shape must be right."""
    is_batchless = "guessed-batch-axis" in profile.faults and (1, *got.shape) == wanted.shape
    if got.shape != wanted.shape and not is_batchless:
        return f"shape {got.shape} for {wanted.shape}"
    error = numpy.abs(got.astype("float64") - wanted).max()
    allowed = TOLERANCES[profile.precision] * numpy.abs(wanted).max() if wanted.dtype.kind == "f" else 0
    return "" if error <= allowed else f"off by {error:.1e}"


def _has_run(trials: Sequence[Trial], result: Any) -> bool:
    return not isinstance(result, str) and len(result.outputs) == sum(len(trial.wanted) for trial in trials)


def _verdicts(trials: Sequence[Trial], result: Any, profile: Profile) -> list[str]:
    if not _has_run(trials, result):
        return [f"fails: {result}"[:300]] * len(trials)
    # RKNN reshapes a file's inputs and outputs on the CPU, unless they are images.
    outputs, on_cpu = iter(result.outputs), " ".join(name for name in result.on_cpu if not name.startswith("Reshape:"))
    problems = [" ".join(filter(None, [difference(next(outputs), y, profile) for y in t.wanted])) for t in trials]
    return [problem or (_ON_CPU if f"e{index}_" in on_cpu else _RIGHT) for index, problem in enumerate(problems)]


def _run(trials: Sequence[Trial], profile: Profile, known: MutableMapping[str, str], together: int) -> None:
    """Adds each trial's verdict to `known`."""
    python = installed_python(profile.name) or sys.exit(f"{profile.name} is not installed. Run `make toolchains`.")
    alike = collections.defaultdict(list)
    for trial in trials:
        alike[trial.use.op_type, trial.use.opset] += [] if trial.key in known else [trial]
    groups = [own[start : start + together] for own in alike.values() for start in range(0, len(own), together)]
    for group, result in zip(groups, run_jobs(python, profile.tool_chain, [*map(_job, groups)])):
        if len(group) == 1 or _has_run(group, result):
            known.update(zip((trial.key for trial in group), _verdicts(group, result, profile)))


def _measure(trials: Sequence[Trial], profile: Profile, known: MutableMapping[str, str]) -> dict[Any, list[str]]:
    """The verdicts by operator and form. A form's first failure settles it."""
    by_form = collections.defaultdict(list)
    for trial in trials:
        by_form[trial.use.op_type, trial.use.form].append(trial)

    def is_open(own: list[Trial]) -> bool:
        return len(own) > 1 and all(known.get(trial.key, _RIGHT) in (_RIGHT, _ON_CPU) for trial in own)

    for part in (slice(1), slice(1, None)):
        for together in (_TOGETHER, 3, 1) if profile.tool_chain in _SLOW_TO_START else (1,):
            _run([trial for own in by_form.values() if is_open(own) for trial in own[part]], profile, known, together)
    return {key: [known.get(trial.key, "untried") for trial in own] for key, own in by_form.items() if len(own) > 1}


def probe(target: str, only: str = "", known: MutableMapping[str, str] | None = None) -> tuple[list[str], dict]:
    """The layouts that the target computes with, and the verdicts on the examples of each operator and form."""
    profile, known = load_profile(target), {} if known is None else known
    draws = [(Draw(style, layout), layout) for layout in example_forms.LAYOUTS for style in example_forms.STYLES]
    sums = [Example("Add", [draw.data(shape := draw.shape(layout)), draw.data(shape)], {}) for draw, layout in draws]
    _run(tried := [*_trials(sums, profile)], profile, known, 1)
    failing = {t.use.outputs[0].layout for t in tried if known[t.key] not in (_RIGHT, _ON_CPU)}
    layouts = [layout for layout in example_forms.LAYOUTS if layout not in failing]
    examples = [
        example
        for example in example_forms.examples()
        if re.search(only, example.op_type)
        and all(_tensor(x).layout in layouts for x in example.operands if isinstance(x, Data))
    ]
    quantized = [*_quantized_trials(profile)] if re.search(only, "QuantizeLinear DequantizeLinear") else []
    _run(quantized, profile, known, 1)
    known.update({t.key: _RIGHT for t in quantized if known[t.key] == _ON_CPU})  # It quantizes a file's inputs there.
    verdicts = _measure([*_trials(examples, profile), *quantized], profile, known)
    return layouts, verdicts | {key: ["fails in a context"] for key in _spoilt([*verdicts], profile, known)}


def tables(verdicts: dict[tuple[str, str], list[str]]) -> dict[str, dict[str, list[str]]]:
    found: dict[str, dict[str, list[str]]] = {"forms": {}, "cpu_forms": {}}
    for (op_type, form), own in sorted(verdicts.items()):
        is_slow = 2 * own.count(_ON_CPU) >= len(own)  # Else it is some rare size that goes there.
        for name in ["forms", "cpu_forms"][: 1 + is_slow] if set(own) <= {_RIGHT, _ON_CPU} else ():
            found[name].setdefault(op_type, []).append(form)
    return found


def _as_toml(key: str, items: list[str]) -> str:
    unbroken = ", ".join(json.dumps(item).replace(" ", "\0") for item in items)
    lines = textwrap.fill(f"{key} = [{unbroken}]", 120, subsequent_indent="    ", break_on_hyphens=False)
    return lines.replace("\0", " ") + "\n"


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("targets", nargs="*", default=TOOL_CHAINS)
    cli.add_argument("--only", help="print the verdicts on these operators, and write nothing")
    cli.add_argument("--cache", help="the start of a path at which to keep verdicts, so that only new examples are run")
    flags = cli.parse_args()
    for target in flags.targets:
        with shelve.open(f"{flags.cache}{target}") if flags.cache else shelve.Shelf({}) as known:
            layouts, verdicts = probe(target, flags.only or "", known)
        if flags.only:
            for (op_type, form), own in verdicts.items():
                print(target, op_type, form, "; ".join(dict.fromkeys(own)), sep="\t")
            continue
        text = _as_toml("layouts", layouts)
        for name, table in tables(verdicts).items():
            text += f"\n[{name}]\n" * bool(table) + "".join(_as_toml(*entry) for entry in table.items())
        path = SHIPPED / f"{target}.toml"
        path.write_text(path.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + text, encoding="utf-8")
        print(f"Wrote {path}: {sum(map(len, tables(verdicts)['forms'].values()))} of {len(verdicts)} forms work")


if __name__ == "__main__":
    main()
