"""Profiles: how they are read, what they do to an export, and what they find in a file."""

import subprocess
import sys

import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import torch_onnx_legacy
from tests.harness import assert_matches_eager, assert_refused, op_types, randn
from torch_onnx_legacy import InvalidArgumentError
from torch_onnx_legacy.options.targets.checking import check_model
from torch_onnx_legacy.options.targets.loading import load_profile, shipped_targets

PROFILE = """format_version = 1
max_opset = 12  # Not "Erff".
avoid_ops = [
    "Erf",
    "Neg",
]
missing_dtypes = ["float64"]

[missing_kernels]
Relu = ["float32"]
"""


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "npu.toml").write_bytes(text.encode(encoding))
        return tmp_path / "npu.toml"

    return write


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PROFILE, "utf-8-sig"),
        (PROFILE, "utf-16"),
        (PROFILE.replace("\n", "\r\n"), "utf-8"),
        (PROFILE.upper(), "utf-8"),
        (PROFILE.replace("\n", "\r"), "utf-8"),
        ("\ufeff" + PROFILE, "utf-16-be"),
        ("# Müller\n" + PROFILE, "cp1252"),
    ],
)
def test_a_profile_reads_the_same_however_it_was_saved(write, text, encoding):
    assert vars(load_profile(write(text, encoding))) == vars(load_profile(write(PROFILE)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("avoid_ops", "avoid_op", "3: unknown key 'avoid_op'.*'avoid_ops'"),
        ('"Erf"', '"Erff"', "4: unknown operator 'Erff'.*'Erf'"),
        ("float64", "flaot64", "7: unknown dtype 'flaot64'.*'float64'"),
        ("Relu", "Rellu", "10: unknown operator 'Rellu'.*'Relu'"),
        ("Relu =", "faults =", "10: faults must come before"),
        ("version = 1", "version = 3\nnovelty = 1", "1: .*format version 3.*Upgrade"),
        ("12", '"12"', "2: max_opset must be a whole number"),
        ("max_opset = 12", "", "1: max_opset is missing"),
        ('"Neg"', "Neg", "5: this is not valid TOML"),
    ],
)
def test_a_mistake_gets_its_file_and_line(write, old, new, message):
    with pytest.raises(InvalidArgumentError, match=f"npu.toml:{message}"):
        load_profile(write(PROFILE.replace(old, new)))


def test_an_unknown_target_gets_the_nearest():
    with pytest.raises(InvalidArgumentError, match=r"nearest valid name is 'opencv-4\.5'"):
        load_profile("opencv4.5")
    with pytest.raises(InvalidArgumentError, match=r"Cannot read the profile absent\.toml"):
        load_profile("absent.toml")


def test_profiles_load_without_torch():
    code = "import sys, torch_onnx_legacy.options.targets.loading as t; [*map(t.load_profile, t.shipped_targets())]"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_the_target_picks_the_opset_and_the_ir_version():
    def versions(target, **options):
        proto = torch_onnx_legacy.export(nn.ReLU(), torch.ones(2), target=target, **options).model_proto
        return proto.opset_import[0].version, proto.ir_version

    assert [versions(target) for target in shipped_targets() if "runtime" in target] == [(11, 6), (13, 7), (15, 8)]
    assert versions("onnxruntime-1.10", opset_version=9) == (9, 4)
    with pytest.raises(InvalidArgumentError, match="supports opsets 7 to 11, not opset_version=12"):
        versions("onnxruntime-1.2", opset_version=12)


def test_a_refusal_names_no_opset_that_the_target_lacks(write):
    model = lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)  # noqa: E731
    assert_refused(model, torch.ones(2), opset=9, match="Supported from opset 10")
    error = assert_refused(model, torch.ones(2), opset=9, match="quantized", target=write(PROFILE.replace("12", "9")))
    assert "opset 10" not in str(error)


def test_an_export_keeps_to_the_users_profile(write):
    path = write(PROFILE)
    proto = assert_matches_eager(lambda x: (-x).erf().relu(), *randn(9), opset=12, opset_version=None, target=path)
    assert check_model(proto, load_profile(path)) == []
    assert_refused(lambda x: x.double() * 2, *randn(9), match="npu.toml has no.*float64", target=path)


def test_only_allowed_operators_are_used(write):
    path = write('format_version = 1\nmax_opset = 11\nallowed_ops = ["Conv", "Relu", "Mul", "Add", "Clip"]')
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Hardswish(), nn.LeakyReLU())
    proto = assert_matches_eager(model, *randn((1, 2, 3, 3)), target=path)
    assert {node.op_type for node in proto.graph.node} == {"Conv", "Relu", "Mul", "Add", "Clip"}
    assert_refused(nn.Softplus(), *randn(3), match="Softplus, which npu.toml lacks", target=path)


def test_without_int64_fixed_indices_are_int32(write):
    path = write('format_version = 1\nmax_opset = 11\nmissing_dtypes = ["int64"]')
    proto = assert_matches_eager(lambda x: x[1, 1:].reshape(2, 2), *randn((2, 5)), target=path)
    assert op_types(proto) == ["Gather", "Slice", "Reshape"]
    assert check_model(proto, load_profile(path)) == []


def test_check_looks_into_subgraphs_and_infers_dtypes(write):
    def value(name, dtype=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, dtype, [])

    nodes = [helper.make_node("Erf", ["x"], ["e"], "erf"), helper.make_node("Relu", ["e"], ["r"], "relu")]
    branch = helper.make_graph(nodes, "branch", [], [value("r")])
    choice = helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
    graph = helper.make_graph([choice], "main", [value("x"), value("c", TensorProto.BOOL)], [value("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    assert [str(problem) for problem in check_model(model, load_profile(write(PROFILE)))] == [
        "The model has opset 13, and npu.toml takes at most 12",
        "npu.toml has no Erf operator (2 nodes, first 'erf')",
        "npu.toml has no float32 kernel for Relu (2 nodes, first 'relu')",
    ]
    assert [problem.kind for problem in check_model(model, load_profile("onnxruntime-1.6"))] == ["ir_version"]


def test_a_name_that_is_not_utf_8_loads_with_a_warning(write):
    text = f'\nname = "Müller"\n{PROFILE}'
    assert load_profile(write(text)).name == "Müller"
    with pytest.warns(torch_onnx_legacy.ExportWarning, match=r"npu.toml:2: name has letters that are not UTF-8"):
        assert load_profile(write(text, "cp1252")).avoid_ops == {"Erf", "Neg"}
