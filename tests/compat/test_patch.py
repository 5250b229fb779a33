"""`patch_torch` and the `run` command."""

import inspect
import io
import sys
import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.onnx import export as imported_earlier

import torch_onnx_legacy
from tests import harness
from tests.foreign.support import assert_runs_like, imports, sizes
from torch_onnx_legacy import ExportWarning, FrozenValueError, FrozenValueWarning, InvalidArgumentError, patch_torch
from torch_onnx_legacy.capture.libraries import builtin_exporter
from torch_onnx_legacy.cli.main import main

X = torch.randn(2, 3)
OURS = "torch_onnx_legacy"


@pytest.fixture
def patched():
    with patch_torch():
        yield


def through_torch(model, args, *positional, call=None, **options):
    file = io.BytesIO()
    (call or torch.onnx.export)(model, args, file, *positional, **options)
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    return proto


def built_in(model, args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return through_torch(model, args, dynamo=False, **options)


def inputs(proto):
    return [(value.name, value.type.tensor_type.elem_type) for value in proto.graph.input]


def test_every_route_leads_here_until_the_last_patch_is_undone():
    before = torch.onnx.export.__code__, inspect.signature(torch.onnx.export), dict(vars(torch.onnx.export))
    first = patch_torch()
    with pytest.raises(KeyError), patch_torch():
        raise KeyError
    try:
        assert inspect.signature(torch.onnx.export) == before[1]
        for call in (torch.onnx.export, imported_earlier, torch.onnx.utils.export):
            proto = through_torch(nn.ReLU(), X, call=call)
            assert (proto.producer_name, imports(proto)) == (OURS, {"": 20})
    finally:
        first.undo()
    first.undo()
    assert (torch.onnx.export.__code__, inspect.signature(torch.onnx.export), vars(torch.onnx.export)) == before
    assert built_in(nn.ReLU(), X).producer_name == "pytorch"


def test_positional_arguments_are_in_the_old_order(patched):
    model, modes = nn.Linear(3, 2), (torch.onnx.TrainingMode.EVAL, torch.onnx.OperatorExportTypes.ONNX)
    proto = through_torch(model, X, True, False, modes[0], ["x0"], ["y"], modes[1], 9, True, {"x0": {0: "rows"}})
    assert (imports(proto), proto.graph.output[0].name, sizes(proto.graph.input[0])) == ({"": 9}, "y", [None, 3])
    assert_runs_like(proto, model, X, torch.randn(4, 3))


def test_every_argument_of_torchs_function_is_accepted(patched):
    parameters = list(inspect.signature(torch.onnx.export).parameters.values())[3:]
    defaults = {parameter.name: parameter.default for parameter in parameters if parameter.name != "dynamo"}
    assert through_torch(nn.ReLU(), X, **defaults, example_outputs=X, enable_onnx_checker=True).producer_name == OURS


@pytest.mark.parametrize(
    ("positional", "options"),
    [((), {"opset": 11}), ((True,), {"export_params": True}), ((), {"custom_translation_table": {abs: abs}})],
)
def test_a_bad_argument_is_named(patched, positional, options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        through_torch(nn.ReLU(), X, *positional, **options)


class Keywords(nn.Module):
    def forward(self, a, unused, scale=2.0, flag=True, b=None, c=None):
        return a * scale + b - c + unused.size(0) if flag else a


@pytest.mark.parametrize("is_trailing", [False, True])
def test_the_inputs_are_the_built_in_exporters(is_trailing):
    keywords = {"c": X + 1, "b": X * 3}
    args, options = ((X, X - 1, keywords), {}) if is_trailing else ((X, X - 1), {"kwargs": keywords})
    options["input_names"] = ["b", "unused", "scale", "flag", "a", "c"]
    with patch_torch():
        proto = through_torch(Keywords(), args, **options)
        program = torch.onnx.export(Keywords(), args, **options)
    assert (
        inputs(proto) == inputs(built_in(Keywords(), args, **options)) == [("b", 1), ("scale", 11), ("a", 1), ("c", 1)]
    )
    torch.testing.assert_close(program(X, X, 3.0, True, **keywords), Keywords()(X, X, 3.0, **keywords))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_names": ["x0", "weight", "bias", "more"]}, "input_names has 4 names"),
        ({"output_names": ["y", "z"]}, "output_names has 2 names"),
        ({"dynamic_axes": {"gone": [0], "x0": [0]}}, "'gone'"),
        ({"dynamic_axes": {"output_3": [0]}}, "'output_3'"),
        ({"profile": True}, "profile"),
    ],
)
def test_what_fits_nothing_only_warns(patched, options, message):
    model = nn.Linear(3, 2)
    with pytest.warns(ExportWarning, match=message) as caught:
        proto = through_torch(model, X, **{"input_names": ["x0"], **options})
    assert [warning.filename for warning in caught] == [__file__]
    assert_runs_like(proto, model, X)


def test_an_output_keeps_a_name_that_an_input_has_too(patched):
    with pytest.warns(ExportWarning, match="duplicate"):
        proto = through_torch(nn.ReLU(), X, input_names=["h"], output_names=["h"], dynamic_axes={"h": [0]})
    assert [(v.name, sizes(v)) for v in (*proto.graph.input, *proto.graph.output)] == [
        ("h.1", [None, 3]),
        ("h", [None, 3]),
    ]


def test_a_read_of_data_is_refused_unless_allowed(patched):
    with pytest.raises(FrozenValueError):
        through_torch(lambda x: x + 1 if x.sum() > 0 else x - 1, X)
    with pytest.warns(FrozenValueWarning):
        through_torch(lambda x: x + 1 if x.sum() > 0 else x - 1, X, allow_frozen_values=True)
    with torch_onnx_legacy.patch_torch(allow_frozen_values=True), pytest.warns(FrozenValueWarning):
        through_torch(lambda x: x + 1 if x.sum() > 0 else x - 1, X)
    with pytest.raises(FrozenValueError):
        through_torch(lambda x: x + 1 if x.sum() > 0 else x - 1, X)


def test_dynamo_true_captures_with_torch_export_at_the_opset_asked_for(patched):
    class Model(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    shapes = {"x": {0: torch.export.Dim("rows")}}
    proto = through_torch(Model(), (X,), dynamo=True, opset_version=11, dynamic_shapes=shapes, input_names=["x0"])
    assert imports(proto) == {"": 11} and "If" in harness.op_types(proto)
    assert_runs_like(proto, Model(), torch.ones(4, 3), -torch.ones(5, 3))


def test_a_translation_table_of_onnx_functions_is_used(patched):
    class Doubling:
        def to_function_proto(self):
            return onnx.parser.parse_function('<domain: "d", opset_import: ["": 18]> F (x) => (y) {y = Add(x, x)}')

    table = {torch.ops.aten.relu.default: Doubling()}
    proto = through_torch(nn.ReLU(), X, dynamo=True, opset_version=11, custom_translation_table=table)
    assert (harness.op_types(proto), imports(proto)) == (["Add"], {"": 11})


def test_nodes_that_the_model_asks_for_are_built(patched):
    def model(x):
        ask, like = torch.onnx.ops.symbolic, {"dtype": x.dtype, "shape": x.shape}
        y = ask("com.microsoft::Gelu", (ask("LeakyRelu", (x,), {"alpha": 0.5}, **like),), version=1, **like)
        parts = {"dtypes": [x.dtype] * 2, "shapes": [(x.size(0), 1), (x.size(0), 2)]}
        pieces = torch.onnx.ops.symbolic_multi_out("Split", (y,), {"axis": 1, "split": [1, 2]}, **parts)
        return *pieces, ask("Softmax", (x,), {"axis": 0}, version=13, **like)

    proto = through_torch(model, (X,), dynamo=True, opset_version=11, input_names=["x0"], dynamic_axes={"x0": [0]})
    assert imports(proto) == {"": 11, "com.microsoft": 1}
    assert_runs_like(proto, lambda x: (*F.gelu(F.leaky_relu(x, 0.5)).split([1, 2], 1), x.softmax(0)), torch.randn(4, 3))


def test_symbolics_registered_through_torch_are_honoured_under_the_patch_only():
    domains = lambda: [node.domain for node in through_torch(lambda x: F.silu(x.relu()), X).graph.node]  # noqa: E731
    torch.onnx.register_custom_op_symbolic("::relu", lambda g, x: g.op("before::Relu", x), 1)
    try:
        with patch_torch():
            torch.onnx.register_custom_op_symbolic("aten::silu", lambda g, x: g.op("after::Silu", x), 11)
            assert domains() == ["before", "after"]
            torch.onnx.unregister_custom_op_symbolic("aten::silu", 11)
            assert domains() == ["before", "", ""]
        assert harness.op_types(harness.export(nn.ReLU(), X)) == ["Relu"]
    finally:
        torch.onnx.unregister_custom_op_symbolic("::relu", 1)


def test_onnx_runtimes_own_registrations_run(patched):
    from onnxruntime.tools import pytorch_export_contrib_ops as contrib

    def model(x):
        grid = F.grid_sample(x, x[..., :2].tanh(), align_corners=False)
        return F.gelu(x), F.gelu(x, approximate="tanh"), (x + 9 * torch.eye(3)).inverse(), x.triu(1), grid * 2

    x = torch.randn(1, 2, 3, 3)
    contrib.register()
    try:
        proto = through_torch(model, x, opset_version=12, input_names=["x0"])
    finally:
        contrib.unregister()
    assert [node.op_type for node in proto.graph.node if node.domain] == ["GridSample", "Gelu", "Inverse", "Trilu"]
    assert_runs_like(proto, model, x)


def test_torchvisions_symbolics_run_but_its_registrations_yield_to_our_exact_ones(patched, register):
    ops = pytest.importorskip("torchvision.ops")
    args = torch.randn(1, 2, 8, 8), torch.tensor([[0, 1.0, 1, 6, 5], [0, 1, 1, 6, 6], [0, 0, 5, 2, 7]])
    aligned = lambda x, rois: ops.roi_align(x, rois, 2, sampling_ratio=2, aligned=True)  # noqa: E731
    options = {"opset_version": 11, "input_names": ["x0", "x1"], "dynamic_axes": {"x1": [0]}}
    assert_runs_like(through_torch(aligned, args, **options), aligned, args)

    def model(x, rois):
        kept = rois[ops.nms(rois[:, 1:], rois[:, 4], 0.5)]
        return ops.roi_align(x, kept, 2, sampling_ratio=2), ops.roi_pool(x, kept, 2)

    theirs = ops._register_onnx_ops
    register("torchvision::nms", theirs.symbolic_multi_label_nms)
    register("torchvision::roi_align", theirs.roi_align_opset11)
    register("torchvision::roi_pool", theirs.roi_pool)
    assert_runs_like(through_torch(model, args, **options), model, args, (args[0], args[1][1:]))


def test_libraries_see_our_opset_in_torchs_globals(patched):
    state, seen = builtin_exporter.torch_module("_globals").GLOBALS, []
    before = dict(vars(state))
    through_torch(lambda x: seen.append(state.export_onnx_opset_version) or x + 1, X, opset_version=13)
    assert set(seen) == {13} and vars(state) == before


def test_a_replaced_hook_warns(patched, monkeypatch):
    monkeypatch.setattr(torch.onnx.utils, "_model_to_graph", lambda *args, **kwargs: pytest.fail("called"))
    with pytest.warns(ExportWarning, match="_model_to_graph"):
        through_torch(nn.ReLU(), X)


def test_the_patch_stands_in_for_an_exporter_that_torch_has_dropped(monkeypatch):
    monkeypatch.setattr(builtin_exporter, "_PACKAGES", ("torch.onnx.dropped",))
    for name in ("export", "register_custom_op_symbolic", "symbolic_helper", "symbolic_opset9"):
        monkeypatch.delattr(torch.onnx, name)
    for name in [name for name in sys.modules if name.startswith("torch.onnx.symbolic_")]:
        monkeypatch.delitem(sys.modules, name)
    with patch_torch():
        from torch.onnx.symbolic_helper import _unsqueeze_helper, parse_args
        from torch.onnx.symbolic_opset9 import squeeze, tanh

        symbolic = parse_args("v")(lambda g, x: squeeze(g, tanh(g, _unsqueeze_helper(g, x, [0])), 0))
        torch.onnx.register_custom_op_symbolic("::tanh", symbolic, 9)
        assert harness.op_types(through_torch(nn.Tanh(), X)) == ["Unsqueeze", "Tanh", "Squeeze"]
    assert not hasattr(torch.onnx, "export") and "torch.onnx.symbolic_helper" not in sys.modules


SCRIPT = """
import sys, torch, beside
if __name__ == "__main__":
    torch.onnx.export(torch.nn.ReLU(), torch.ones(2), beside.NAME, opset_version=11)
    print(sys.argv[1:])
    sys.exit(3) if "--exit" in sys.argv else 1 / len(sys.argv[1:])
"""


def test_run_patches_a_whole_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "beside", raising=False)
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("NAME = 'model.onnx'")
    assert main(["run", "script.py", "--help", "-m", "x"]) == main(["run", "-m", "script", "y"]) == 0
    assert capsys.readouterr().out == "['--help', '-m', 'x']\n['y']\n"
    assert onnx.load("model.onnx").producer_name == OURS
    with pytest.raises(SystemExit, match="3"):
        main(["run", "script.py", "--exit"])
    assert main(["run", "script.py"]) == 1
    assert 'script.py", line 6' in capsys.readouterr().err
    assert main(["run", "absent.py"]) == main(["run"]) == 2
    assert not hasattr(torch.onnx.export, "__wrapped__")


def test_run_can_allow_frozen_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("import torch; torch.onnx.export(lambda x: x * x.tolist()[0], torch.ones(2))")
    assert main(["run", "script.py"]) == 1
    with pytest.warns(FrozenValueWarning):
        assert main(["run", "--allow-frozen-values", "script.py"]) == 0


def test_the_patch_takes_a_target_and_assume_finite(tmp_path, monkeypatch):
    def written(proto):
        return proto.opset_import[0].version, "IsNaN" in {node.op_type for node in proto.graph.node}

    with patch_torch(target="onnxruntime-1.2"):
        assert written(through_torch(torch.amax, X)) == (11, True)
        with patch_torch(target="onnxruntime-1.6", assume_finite=True):
            assert written(through_torch(torch.amax, X)) == (13, False)
            assert written(through_torch(torch.amax, X, assume_finite=False, opset_version=9)) == (9, True)
    with pytest.raises(InvalidArgumentError, match="unknown target"):
        patch_torch(target="onnxruntime-0")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("import torch; torch.onnx.export(lambda x: x.amax(), torch.ones(2), 'a.onnx')")
    assert main(["run", "--target", "onnxruntime-1.2", "--assume-finite", "script.py"]) == 0
    assert written(onnx.load("a.onnx")) == (11, False)
    assert main(["run", "--target", "onnxruntime-0", "script.py"]) == 2


def test_our_own_export_keeps_its_strict_names_under_the_patch(patched):
    with pytest.raises(InvalidArgumentError, match="would name nothing"):
        torch_onnx_legacy.export(nn.ReLU(), X, input_names=["a", "b"])
