"""Where Python branches on a dynamic size, the file is right on the traced side and stops on the other."""

import json
import warnings

import onnx
import pytest
import torch
from torch import nn

import torch_onnx_legacy
from tests.harness import assert_matches_eager, assert_stops, export, guards_of, randn, run
from torch_onnx_legacy import ExportWarning, FrozenValueError, FrozenValueWarning, RunError
from torch_onnx_legacy.cli.main import main

captures = pytest.mark.parametrize("capture", ["trace", "export"])
LENGTH = {"x": {0: "length"}}


def truncates(x):
    if x.size(0) > 512:
        x = x[:512]
    return x * 2


def pads_to_four(x):
    if x.size(0) % 4:
        x = nn.functional.pad(x, (0, 4 - x.size(0) % 4))
    return x.view(-1, 4)


def two_flags(x):
    is_long, is_even = bool(x.size(0) > 100), bool(x.size(0) % 7 == 0)
    return -x if is_long and is_even else x


def checks_only_long_ones(x):
    if x.size(0) > 100:
        assert x.size(0) % 100 == 0
        x = x * 2
    return x


def recovers(x):
    try:
        assert x.size(0) < 100
    except AssertionError:
        return x * 2
    return x + 1


def halves(x):
    while x.size(0) > 100:
        x = x[::2]
    return x + 1


@captures
@pytest.mark.parametrize("opset", [9, 11, 13, 17])
def test_a_far_threshold_is_guarded(capture, opset):
    proto = assert_matches_eager(truncates, *randn(4, 512, 1, 0), opset=opset, capture=capture)
    assert guards_of(proto) == ["x0_0 <= 512"]
    assert_stops(proto, torch.randn(513))


@captures
@pytest.mark.parametrize(
    ("model", "sizes", "other"),
    [
        (pads_to_four, (8, 12), 9),
        (pads_to_four, (5, 7), 8),
        (two_flags, (4, 5), 700),
        (checks_only_long_ones, (4, 5), 200),
        (recovers, (4, 5), 100),
        (halves, (4, 5), 101),
        (lambda x: x.squeeze(), (4, 5), 1),
        (lambda x: x * x.squeeze().dim(), (4, 5), 1),
        (lambda x: x / len(x.split(100)), (4, 100), 101),
        (lambda x: x.chunk(3), (7, 5), 4),
        (lambda x: torch.ones(2) if x.size(0) / 3 < 2.5 else torch.zeros(2), (4, 7), 8),
        (lambda x: x.size(0) if x.size(0) < 9 else 0, (4, 5), 9),
        (lambda x: (x > 0) if x.numel() else x, (4, 5), 0),
        (lambda x: -x if x.is_same_size(torch.ones(600)) else x, (4, 5), 600),
    ],
)
def test_the_file_stops_where_python_would_go_another_way(model, sizes, other, capture):
    assert_stops(assert_matches_eager(model, *randn(*sizes), capture=capture), torch.randn(other))


def same_on_both_sides(x):
    if x.size(0) > 512:
        print("this will be slow")
        warnings.warn("this will be slow", stacklevel=1)
    factor = 2 if x.size(0) > 8 else 1 + 1
    is_causal = x.size(0) > 2 and x is None
    return -x if is_causal else x * factor


def fail(message):
    raise ValueError(message)


def checks_through_a_helper(x):
    if x.size(0) > 512:
        fail("too long")
    return x + 1


@captures
@pytest.mark.parametrize("model", [same_on_both_sides, checks_through_a_helper])
def test_a_branch_that_makes_no_difference_has_no_guard(model, capture, capsys):
    assert guards_of(assert_matches_eager(model, *randn(4, 1, 20), capture=capture)) == []
    assert capsys.readouterr().out == ""


def test_a_message_about_the_values_needs_no_guard():
    def model(x):
        if (x.abs() > 100).any():
            warnings.warn(f"as large as {x.max().item()}", stacklevel=1)
        return x + 1

    assert guards_of(assert_matches_eager(model, *randn(4, 5))) == []


@captures
def test_static_shapes_need_no_guard(capture):
    assert guards_of(assert_matches_eager(truncates, torch.randn(4), capture=capture)) == []


def test_each_layer_s_branch_shares_one_guard():
    def model(x):
        for _ in range(5):
            x = truncates(x).sin()
        return x

    assert len(guards_of(assert_matches_eager(model, *randn(4, 5)))) == 1


def test_several_guards_each_tell_their_own_cause():
    def model(x, y):
        return (x if x.size(0) > 2 else -x), (y if y.size(0) < 9 else -y)

    proto = assert_matches_eager(model, randn(4, 4), randn(5, 6))
    assert_stops(proto, randn(2, 4), match="x0_0 > 2")
    assert_stops(proto, randn(4, 9), match="x1_0 < 9")


def test_the_program_lists_its_guards_and_names_the_line(tmp_path, capsys):
    path, report = tmp_path / "a.onnx", tmp_path / "a.sarif"
    program = torch_onnx_legacy.export(truncates, torch.randn(4), path, dynamic_axes=LENGTH, report=report, verify=True)
    [guard] = program.guards
    assert (guard.condition, guard.location.line) == ("length <= 512", truncates.__code__.co_firstlineno + 1)
    with pytest.raises(RunError, match=r"length <= 512.*test_guards.py:\d+  if x.size\(0\) > 512:"):
        program(torch.randn(600))
    assert [result["ruleId"] for result in json.loads(report.read_text())["runs"][0]["results"]] == ["guard"]
    assert main(["inspect", str(path)]) == 0
    assert "length <= 512" in capsys.readouterr().out


def test_verification_takes_a_guard_for_no_mismatch():
    model, x = (lambda x: x if x.size(0) > 3 else -x), torch.randn(4)
    report = torch_onnx_legacy.export(model, x, dynamic_axes=LENGTH, verify=True).verification
    assert report.passed and "length > 3" in report.not_verified[0].message


def test_the_patch_follows_the_same_rules(tmp_path):
    class Model(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    options = {"input_names": ["x0"], "dynamic_axes": {"x0": [0]}, "opset_version": 11}
    with torch_onnx_legacy.patch_torch():
        torch.onnx.export(Model(truncates), randn(4), tmp_path / "a.onnx", **options)
        with pytest.raises(FrozenValueError):
            torch.onnx.export(Model(lambda x: x if x.sum() > 0 else -x), randn(4), tmp_path / "b.onnx", **options)
    assert_stops(onnx.load(tmp_path / "a.onnx"), torch.randn(513))


@captures
def test_allowing_frozen_values_gives_a_warning_and_no_guard(capture):
    with pytest.warns(FrozenValueWarning, match=r"(?s)if x.size\(0\) > 512.*branches on axis 0"):
        assert guards_of(export(truncates, *randn(4, 5), allow_frozen_values=True, capture=capture)) == []


def test_many_axes_of_one_name_share_a_guard():
    axes = {f"x{index}": {index % 2: "n"} for index in range(10)}
    example, other = (randn(*[(n, 1), (1, n)] * 5) for n in (2, 3))
    proto = assert_matches_eager(lambda *xs: sum(x.sum() for x in xs), example, other, dynamic_axes=axes)
    assert guards_of(proto) == ["axes of one name have one size"]
    assert_stops(proto, (*other[:9], example[9]), match="axes of one name")


def test_axes_of_one_name_must_be_equal():
    def model(a, b):
        return a.reshape(b.size(0), -1)

    axes = {"x0": {0: "n"}, "x1": {0: "n"}}
    proto = assert_matches_eager(model, randn((4, 6), 4), randn((2, 6), 2), dynamic_axes=axes)
    assert_stops(proto, randn((4, 6), 3), match=r"n of x0\[0\] == n of x1\[0\]")
    with pytest.warns(ExportWarning, match="'n' has different sizes.*called 'n_1'"):
        proto = assert_matches_eager(model, randn((4, 6), 3), randn((2, 6), 2), dynamic_axes=axes)
    assert guards_of(proto) == []


def test_a_guard_fails_before_a_node_that_reads_only_sizes():
    def model(x):
        return x + 1, torch.linspace(0, 1, x.shape[0] % 2).squeeze(0)

    assert_stops(assert_matches_eager(model, torch.randn(3), torch.randn(5)), torch.randn(2))


@captures
@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: (x + y) * (x.size(0) - y.size(0) + 1),
        lambda x, y: (x + y) * (1 if x.size(0) == y.size(0) else -1),
        lambda x, y: (x + y) * int(x.size(0) > 5),
    ],
)
def test_sizes_that_broadcast_together_are_not_taken_for_equal(model, capture):
    proto = assert_matches_eager(model, tuple(randn(4, 4)), tuple(randn(5, 5)), capture=capture)
    other = tuple(randn(7, 1))
    if guards_of(proto):
        assert_stops(proto, other)
    else:
        torch.testing.assert_close(run(proto, other)[0], model(*other))


def keeps_what_it_asserts(x):
    assert (length := len(x)) > 0  # noqa: RUF018
    return x * (length // 100)


@captures
def test_a_size_that_outlives_its_assert_follows_the_input(capture):
    assert_matches_eager(keeps_what_it_asserts, *randn(4, 600), capture=capture)
