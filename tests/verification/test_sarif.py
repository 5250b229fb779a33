"""`report=`, against the format's own schema."""

import contextlib
import json
import linecache
import warnings
from pathlib import Path

import jsonschema
import pytest
import torch
from torch import nn

from tests.custom_operators import define
from tests.verification.support import faulty
from torch_onnx_legacy import (
    CaptureError,
    FrozenValueError,
    FrozenValueWarning,
    InvalidArgumentError,
    UnsupportedOperatorError,
    VerificationError,
    export,
)

SCHEMA = json.loads(Path(__file__).with_name("sarif-schema-2.1.0.json").read_text(encoding="utf-8"))


@pytest.fixture
def results(tmp_path, monkeypatch):
    """Exports a model, and gives each result's rule, level and line of source."""
    monkeypatch.chdir(Path(__file__).parent)

    def run(model, raises=None, **options):
        with pytest.raises(raises) if raises else contextlib.nullcontext():
            export(model, torch.ones(4, 3), report=tmp_path / "x.sarif", **options)
        assert [path.name for path in tmp_path.iterdir()] == ["x.sarif"]
        log = json.loads((tmp_path / "x.sarif").read_text())
        jsonschema.Draft4Validator(SCHEMA).validate(log)
        (only,) = log["runs"]
        assert only["invocations"] == [{"executionSuccessful": raises is None}]
        assert {r["ruleId"] for r in only["results"]} <= {rule["id"] for rule in only["tool"]["driver"]["rules"]}
        return [(r["ruleId"], r["level"], source(r["locations"][0]["physicalLocation"])) for r in only["results"]]

    return run


def source(place):
    return linecache.getline(place["artifactLocation"]["uri"], place["region"]["startLine"]).strip()


def test_a_clean_export_has_no_results(results):
    assert results(nn.ReLU(), verify=True) == []


def test_each_unsupported_operator_has_its_line(results):
    (first, _), (second, _) = (define("(Tensor x) -> Tensor", torch.sin) for _ in range(2))

    def model(x):
        x = first(x)
        return second(x)

    assert results(model, UnsupportedOperatorError) == [
        ("unsupported-operator", "error", "x = first(x)"),
        ("unsupported-operator", "error", "return second(x)"),
    ]


def test_warnings_are_listed_whatever_the_filters_say(results):
    def model(x):
        return x / len(range(len(x)))

    frozen = [("frozen-size", "warning", "return x / len(range(len(x)))")]
    assert results(model, FrozenValueWarning, dynamic_axes={"x": [0]}, allow_frozen_values=True) == frozen
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert results(model, dynamic_axes={"x": [0]}, allow_frozen_values=True) == frozen
        assert results(lambda x: x + 1, dynamic_axes={"x": {0: "n", 1: "n"}})[0][:2] == ("export-warning", "warning")
        assert results(torch.rand_like, verify=True)[-1][:2] == ("not-verified", "warning")


def test_a_mismatch_has_the_operators_line(results):
    operator, _ = faulty(lambda g, x: x)

    def model(x):
        return operator(x)

    assert results(model, VerificationError, op_level_debug=True) == [
        ("operator-mismatch", "error", "return operator(x)"),
        ("mismatch", "error", "return operator(x)"),
    ]


def test_other_failures_are_reported(results):
    def broken(x):
        return x @ x

    def branching(x):
        return x if x.sum() > 0 else -x

    assert results(broken, CaptureError) == [("export-error", "error", "return x @ x")]
    assert results(branching, FrozenValueError) == [("frozen-value", "error", "return x if x.sum() > 0 else -x")]
    assert results(nn.ReLU(), InvalidArgumentError, opset_version=99)[0][0] == "export-error"


def test_nothing_is_written_unasked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(VerificationError):
        export(faulty(lambda g, x: x)[0], torch.ones(3), op_level_debug=True)
    for report in (True, "m.onnx", "missing/x.sarif", "."):
        with pytest.raises(InvalidArgumentError, match=r"^report|does not exist"):
            export(nn.ReLU(), torch.ones(3), "m.onnx", report=report)
    assert not list(tmp_path.iterdir())
