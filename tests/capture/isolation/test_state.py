"""After any export the model, its inputs and torch are as they were."""

import _thread
import copy
import gc
import importlib
import inspect
import signal
import threading
import time
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.onnx import is_in_onnx_export

from tests.harness import assert_matches_eager, op_types
from torch_onnx_legacy import CaptureError, ExportError, StateError, TrainingMode, export


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("steps", torch.zeros(()))
        self.total, self.history, self.cache = torch.ones(3), [], types.SimpleNamespace(last=None)
        self.norm.eval()

    def forward(self, x, fail=None):
        self.steps += 1
        self.total.add_(x[0])
        self.linear.weight.data.clamp_(-0.1, 0.1)
        self.linear.bias.data = self.linear.bias.data * 2
        self.register_buffer("late", x + 1)
        self.history.append(x)
        self.cache.last = self.newest = x.mul_(2)
        y = self.norm(self.linear(x)) + self.total + self.steps
        if fail == "in Python":
            raise KeyError("on purpose")
        return y.view(x.shape[0], 7) if fail == "in torch" else torch.linalg.eigvals(y[:3]) if fail else y


def torch_state():
    owners = (torch, torch.Tensor, nn.Module, torch.autograd.Function, torch.autograd.function.InplaceFunction)
    functions = (F.interpolate, is_in_onnx_export, torch.backends.mha.get_fastpath_enabled)
    return (
        [{name: id(value) for name, value in vars(owner).items() if inspect.isroutine(value)} for owner in owners],
        [(function.__code__, function.__defaults__, dict(vars(function))) for function in functions],
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        gc.get_threshold(),
        "data" in vars(torch.Tensor),
    )


@pytest.mark.parametrize("training", [TrainingMode.EVAL, TrainingMode.TRAINING])
@pytest.mark.parametrize("fail", [None, "in Python", "in torch", "in lowering"])
def test_nothing_is_changed(fail, training):
    model, x = Restless(), torch.randn(4, 3)
    importlib.import_module("torch._dynamo")  # A decomposition would, and it adds functions to torch.
    before, weights, x_before, torch_before = (
        dict(vars(model)),
        copy.deepcopy(model.state_dict()),
        x.clone(),
        torch_state(),
    )
    if fail:
        with pytest.raises(ExportError):
            export(model, (x, fail), training=training, state=False)
    else:
        with pytest.raises(StateError):
            export(model, x, training=training)
        export(model, x, training=training, state=True)
    assert torch_state() == torch_before
    assert vars(model).keys() == before.keys() and all(vars(model)[name] is before[name] for name in before)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (model.training, model.linear.training, model.norm.training) == (True, True, False)
    assert (model.history, model.cache.last, model.total.tolist()) == ([], None, [1, 1, 1])
    assert torch.equal(x, x_before)
    assert_matches_eager(model, x, torch.randn(2, 3), state=False)


def test_the_models_own_error_is_the_cause_and_its_line_is_named():
    with pytest.raises(CaptureError, match=r"(?s)test_state.py:\d+  raise KeyError.*on purpose") as caught:
        export(Restless(), (torch.randn(4, 3), "in Python"))
    assert isinstance(caught.value.__cause__, KeyError)


def test_an_interrupt_stops_the_trace_and_restores_the_model(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    class Endless(nn.Linear):
        def forward(self, x):
            self.bias.data.zero_()
            _thread.interrupt_main()
            for _ in range(3000):
                x = x + 1
                time.sleep(0.01)
            finished.append(x)

    model, finished = Endless(2, 2), []
    bias = model.bias.clone()
    with pytest.raises(KeyboardInterrupt):
        export(model, torch.ones(2))
    assert not finished and torch.equal(model.bias, bias)
    assert_matches_eager(nn.ReLU(), torch.randn(2))


def test_weights_that_eval_merges_are_exported_merged_and_then_restored():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if self.training and not mode:
                self.weight.data += 1
            return super().train(mode)

    model = Merging(2, 2)
    weight = model.weight.clone()
    assert_matches_eager(model, torch.randn(3, 2))
    assert torch.equal(model.weight, weight) and model.training


def test_a_tensor_made_and_written_in_forward_starts_from_its_first_value():
    def model(x):
        total = torch.tensor([1.0, 2.0])
        total += x
        return total

    assert_matches_eager(model, torch.randn(2), torch.randn(2))


@pytest.mark.parametrize("when", ["at another size", "untraced"])
def test_what_only_a_later_run_changes_is_put_back(when):
    class Late(nn.Linear):
        def forward(self, x):
            if x.numel() > 6 if when == "at another size" else not torch.jit.is_tracing():
                self.notes.append(self.bias)
                self.last = x
            return super().forward(x)

    model = Late(3, 2).eval()
    model.notes = []
    export(model, torch.randn(2, 3), dynamic_axes={"x": [0]})
    assert model.notes == [] and not hasattr(model, "last")


def test_only_the_tracing_thread_is_in_an_export():
    seen = []

    def model(x):
        other = threading.Thread(target=lambda: seen.append((is_in_onnx_export(), int(torch.tensor(3)))))
        other.start()
        other.join()
        return x + 1 if is_in_onnx_export() else x

    assert export(model, torch.zeros(1))(torch.zeros(1)).item() == 1
    assert set(seen) == {(False, 3)} and not is_in_onnx_export()


def test_exports_from_several_threads_are_all_right():
    x, layers, programs = torch.randn(2, 3), [nn.Linear(3, size) for size in (1, 2, 3, 4)], {}
    threads = [threading.Thread(target=lambda m=m: programs.update({m: export(m, x)})) for m in layers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for layer in layers:
        torch.testing.assert_close(programs[layer](x), layer(x))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, lambda: torch.device("meta")])
def test_the_callers_modes_do_not_matter(mode):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.GELU()).eval(), torch.randn(1, 2, 3)
    with mode():
        proto = export(model, x).model_proto
    assert proto == export(model, x).model_proto


def test_a_clean_export_prints_nothing(capfd):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        export(model, (torch.randn(2, 3, 8), torch.randn(2, 4, 8)), dynamic_axes={"src": [0, 1], "tgt": [0, 1]})
    assert capfd.readouterr() == ("", "")


def test_training_modes():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.0)), torch.randn(5, 3) + 4
    frozen = copy.deepcopy(model).eval()
    torch.testing.assert_close(export(model, x)(x), frozen(x))
    torch.testing.assert_close(export(frozen, x, training=TrainingMode.PRESERVE)(x), frozen(x))
    for source, mode in ((frozen, torch.onnx.TrainingMode.TRAINING), (model, TrainingMode.PRESERVE)):
        torch.testing.assert_close(export(source, x, training=mode)(x), copy.deepcopy(model)(x))
    assert "Dropout" in op_types(export(nn.Dropout(), x, training=TrainingMode.TRAINING, opset_version=12).model_proto)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.LazyLinear(2), "Call the model once"),
        (lambda: lambda x: torch._foreach_mul_([x], 2) and x, "out-of-place form"),
        (lambda: lambda x: None, "returned no tensor"),
        (lambda: lambda x, hidden=[nn.Parameter(torch.ones(2))]: x * hidden[0], "Register it as a parameter"),  # noqa: B008
        (lambda: lambda x: export(torch.relu, x), "itself being exported"),
    ],
)
def test_models_that_cannot_be_traced_say_why(build, message):
    with pytest.raises(CaptureError, match=message):
        export(build(), torch.ones(2))
