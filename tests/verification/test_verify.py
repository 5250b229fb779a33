"""`verify=True` and `verify()`."""

import copy
import sys

import onnx
import pytest
import torch
from torch import nn

from tests.symbolics.quantized.support import statically
from tests.verification.support import faulty
from tools.install.runtimes import installed_python
from torch_onnx_legacy import (
    ExportError,
    ExportWarning,
    FrozenValueWarning,
    InvalidArgumentError,
    TrainingMode,
    VerificationError,
    export,
    verify,
)

BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}


def tried(report, status="passed"):
    return {check.inputs for check in report.checks if check.status == status}


def test_a_right_file_passes_at_smaller_larger_and_odd_sizes(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2))
    report = export(model, torch.randn(4, 3, 4, 4), tmp_path / "m.onnx", verify=True, **BATCH).verification
    assert report and report.status == "passed"
    assert tried(report) == {"the example", *(f"batch={n}" for n in (1, 2, 3, 5, 8, 17, 67))}
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_mismatch_leaves_an_existing_file(tmp_path):
    operator, _ = faulty(lambda g, x: x * 2.002)
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    with pytest.raises(VerificationError, match="the example, output 'output': 3 of 3 elements differ") as caught:
        export(lambda x: operator(x), torch.ones(3), path, verify=True)
    assert isinstance(caught.value, ExportError)
    assert caught.value.report.mismatches[0].max_error == pytest.approx(0.002, rel=1e-3)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (lambda x: x / len(range(x.shape[0])), 5),
        (lambda x: x + 1 if x.shape[0] > 1 else x, 1),
        (lambda x: x + 1 if x.shape[0] > 32 else x, 67),
        (lambda x: x + 1 if x.shape[0] % 2 else x, 5),
        (lambda x: x.reshape(len(range(len(x))), 3), 2),
    ],
)
def test_a_frozen_size_or_branch_is_caught(model, size):
    with pytest.warns(FrozenValueWarning), pytest.raises(VerificationError, match=r"test_verify\.py") as caught:
        export(model, torch.randn(4, 3), verify=True, allow_frozen_values=True, **BATCH)
    assert f"batch={size}" in tried(caught.value.report, "failed")
    assert "the example" in tried(caught.value.report)


def test_axes_move_together_and_indices_and_masks_stay_valid():
    table, seen = nn.Embedding(5, 3), []

    def model(ids, mask, weights):
        seen.append((ids, mask, weights))
        return table(ids) * (mask * weights)[..., None]

    mask = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]])
    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "mask", "weights")}
    program = export(model, (torch.randint(5, (2, 4)), mask, mask.float()), dynamic_axes=axes)
    seen.clear()
    report = verify(program, model, (torch.randint(5, (2, 4)), mask, mask.float()))
    assert report.passed and not report.not_verified and "batch=4, length=8" in tried(report)
    for ids, mask, weights in seen:
        assert ids.numel() and torch.equal(mask.float(), weights)
        assert mask[:, 0].all() and (mask.diff() <= 0).all()


def test_axes_that_only_the_model_ties_are_verified():
    axes = {"x": [0], "y": [0]}
    report = export(lambda x, y: torch.cat([x, y], 1), (torch.randn(2, 3),) * 2, dynamic_axes=axes, verify=True)
    assert report.verification.passed and report.verification.not_verified


@pytest.mark.filterwarnings("ignore::torch_onnx_legacy.FrozenValueWarning")
def test_a_mask_that_spans_a_cache_and_new_tokens_follows_both():
    def decoder(past, new, mask):
        keys = torch.cat([past, new])
        if mask.shape[0] != keys.shape[0]:
            mask = torch.ones_like(keys)
        return torch.stack([keys, mask])

    args, axes = (torch.randn(5), torch.randn(3), torch.ones(8)), {x: {0: x} for x in ("past", "new", "mask")}
    report = export(decoder, args, dynamic_axes=axes, verify=True).verification
    assert {"mask=9, past=6", "mask=9, new=4"} <= tried(report) and "new=4" in tried(report, "not verified")
    with pytest.raises(VerificationError):
        export(
            lambda past, new, mask: past.reshape(len(range(len(past))), 1),
            args,
            dynamic_axes=axes,
            verify=True,
            allow_frozen_values=True,
        )


def test_larger_inputs_have_no_ties():
    assert export(lambda x: x.sort(0)[1], torch.randn(3, 40), verify=True, **BATCH).verification.passed


def test_number_inputs_get_other_values():
    program = export(lambda x, n, scale: x[:n] * scale, (torch.randn(9), 3, 0.5), verify=True)
    assert {"n=2", "n=7", "scale=0.25"} <= tried(program.verification)
    report = verify(program, lambda x, n, scale: x[:n] * 0.5, (torch.randn(9), 3, 0.5))
    assert tried(report, "failed") == {"scale=0.25", "scale=1.25"}


def test_sizes_that_eager_rejects_are_not_verified():
    def model(x):
        return x.reshape(-1, 4)

    report = export(model, torch.randn(8), verify=True, **BATCH).verification
    assert tried(report) == {"the example", "batch=4", "batch=16"} and "batch=9" in tried(report, "not verified")
    with pytest.warns(ExportWarning, match="'batch' is not verified at any other size"):
        program = export(lambda x: x.reshape(7, 1), torch.randn(7), verify=True, **BATCH)
    assert not program.verification.passed and program.verification.status == "not verified"


def test_a_random_output_is_not_verified_and_its_neighbour_is():
    with pytest.warns(ExportWarning, match="it is random"):
        program = export(lambda x: (x + (torch.rand_like(x) > 2), x.sin()), torch.randn(5), verify=True)
    assert [check.status for check in program.verification.checks] == ["not verified", "passed"]
    assert not program.verification


def test_a_vendor_operator_is_not_verified(tmp_path):
    proto = export(nn.ReLU(), x := torch.randn(3)).model_proto
    proto.graph.node[0].domain = "acme"
    proto.opset_import.add(domain="acme", version=1)
    onnx.save(proto, tmp_path / "m.onnx")
    report = verify(tmp_path / "m.onnx", nn.ReLU(), x)
    assert report.status == "not verified" and "acme::Relu" in str(report)


def test_the_model_its_inputs_and_the_generator_stay_as_they_were():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(3), []
            self.register_buffer("count", torch.zeros(3))

        def forward(self, x):
            self.calls.append(torch.rand(1))
            return self.norm(x.add_(1)) + self.count.add_(1), self.count

    model, x = Model(), torch.randn(4, 3)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    for training in (TrainingMode.EVAL, TrainingMode.TRAINING):
        assert export(model, x, training=training, op_level_debug=True, state=True, **BATCH).verification.passed
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.training and model.norm.training and model.calls == []


@pytest.mark.parametrize("options", [{}, {"export_params": False}, {"external_data": True}, {"opset_version": 8}])
def test_a_file_is_verified_against_the_model(tmp_path, options):
    model, x, path = nn.Linear(30, 20), torch.randn(2, 30), tmp_path / "m.onnx"
    export(model, x, path, **BATCH, **options)
    assert "batch=3" in tried(report := verify(path, model, x)) and report.passed
    model.register_forward_hook(lambda module, args, result: result + 0.01)
    assert verify(path, model, x).status == "failed"


def test_further_inputs_and_tolerances():
    operator, _ = faulty(lambda g, x: g.op("Abs", x) * 2.0)
    model, x = lambda x: operator(x), torch.ones(3)
    program = export(model, x, verify=True)
    assert tried(verify(program, model, x, inputs=[x * 2, -x]), "failed") == {"inputs[1]"}
    assert verify(program, model, x, inputs=[-x], atol=4.1).passed
    assert not verify(program, model, x, inputs=[-x], atol=3.9).passed
    with pytest.raises(VerificationError):
        export(model, x, verify={"inputs": [-x]})


@pytest.mark.parametrize(
    ("exported", "model", "passes"),
    [
        (lambda x: x * 1e-9, lambda x: x * 1.01e-9, False),
        (lambda x: x * 1e9, lambda x: x * 1.000001e9, True),
        (lambda x: x.masked_fill(x < 1, -1e9), lambda x: (x * 1.01).masked_fill(x < 1, -1e9), False),
        (lambda x: x.half() * 1.002, lambda x: x.half(), True),
        (lambda x: x * 1.002, lambda x: x, False),
        (lambda x: (x - x.mean()).sum(), lambda x: (x - x.mean()).sum(), True),
        (lambda x: x.log(), lambda x: x.log(), True),
        (lambda x: x.log(), lambda x: x.abs().log(), False),
        (lambda x: x.abs().log(), lambda x: x.log(), False),
        (lambda x: x.abs(), lambda x: x.abs() / 0, False),
        (lambda x: x.long() + 2**60, lambda x: x.long() + 2**60 + 1, False),
        (lambda x: x.long(), lambda x: x.int(), False),
        (lambda x: x[None], lambda x: x, False),
        (lambda x: x, lambda x: (x, x), False),
        (lambda x: (x.shape[0], 0.1, True), lambda x: (x.shape[0], 0.1, True), True),
    ],
)
def test_tolerances_follow_dtype_and_scale(exported, model, passes):
    x = torch.randn(200)
    assert verify(export(exported, x), model, x).status == ("passed" if passes else "failed")


def test_complex_edges():
    program = export(lambda x: x * x, x := torch.randn(3, 2, dtype=torch.complex64), op_level_debug=True, **BATCH)
    assert program.verification.passed
    assert verify(program, lambda x: (x * x).conj(), x).status == "failed"


def test_quantized_models_are_judged_in_steps():
    x = torch.randn(4, 3, 8, 8)
    model = statically(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 20)), [x])
    step = model(x).q_scale()
    assert export(model[1], model[0](x), op_level_debug=True, **BATCH).verification.passed
    program = export(lambda x: model(x).dequantize(), x)
    one = torch.eye(4, 20) * step
    for offset, passes in ((one, True), (5 * one, False), (step, False)):
        assert verify(program, lambda x, offset=offset: model(x).dequantize() + offset, x).passed == passes


def test_padded_positions_of_a_transformer_are_compared_with_its_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    padding = {"src_key_padding_mask": torch.tensor([[False, False, True], [False] * 3])}
    assert export(model, torch.randn(2, 3, 8), kwargs=padding, op_level_debug=True).verification.passed


def test_another_python_runs_the_file():
    operator, _ = faulty(lambda g, x: x)
    assert export(lambda x, n: x * n, (torch.randn(3), True), verify={"runtime": sys.executable}).verification.passed
    with pytest.raises(VerificationError, match="elements differ"):
        export(lambda x: operator(x), torch.randn(3), verify={"runtime": sys.executable})


@pytest.mark.parametrize("target", ["onnxruntime-1.2", "onnxruntime-1.6", "onnxruntime-1.10"])
def test_an_old_runtime_runs_the_file(target):
    if (python := installed_python(target)) is None:
        pytest.skip(f"{target} is not installed: run `make runtimes`")
    model, args = lambda x, scale: (x.relu() * scale, x.sum()), (torch.randn(2, 3), 0.5)
    report = export(model, args, target=target, verify={"runtime": python}, op_level_debug=True).verification
    assert report.passed and report.runtime.startswith(target.replace("onnxruntime-", "ONNX Runtime ") + ".")
    assert verify(export(model, args, opset_version=20), model, args, runtime=python).status == "failed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtol": -1}, "rtol must be"),
        ({"atol": float("nan")}, "atol must be"),
        ({"inputs": torch.ones(1)}, "list of examples"),
        ({"runtime": "no-such-python"}, "is no Python with onnxruntime"),
        ({"tolerance": 1}, "Its keys are"),
        ("yes", "True, False or a dict"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        export(nn.ReLU(), torch.ones(1), verify=options)
