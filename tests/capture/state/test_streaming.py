"""A model that keeps state is refused, or its file follows it from call to call."""

import io

import onnx
import pytest
import torch
from torch import nn

from tests.capture.state.models import FORMLESS, STATEFUL, STATELESS, Keeping
from tests.harness import session
from torch_onnx_legacy import InvalidArgumentError, StateError, TrainingMode, export, patch_torch, verify

AXES = {"x": {0: "batch", 1: "time"}}
CAPTURES = pytest.mark.parametrize("capture", ["trace", "export"])


def example():
    return torch.randn(2, 3, 4)


def assert_follows(program, model, calls):
    with torch.no_grad():
        for x in calls:
            torch.testing.assert_close(program(x), model(x.clone()), rtol=1e-4, atol=1e-5)


def twins(build):
    """Two equal models."""
    with torch.random.fork_rng():
        first = build()
    return first, build()


@CAPTURES
@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_refused_by_default(name, capture):
    build, names = STATEFUL[name]
    with pytest.raises(StateError, match=rf"(?s)'{names[0].split('.')[0]}[.'].*state=True.*state=False"):
        export(build(), example(), capture=capture)


@CAPTURES
@pytest.mark.parametrize("axes", [None, AXES], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", STATEFUL)
def test_the_program_carries_the_state(name, axes, capture):
    build, names = STATEFUL[name]
    model, fresh = twins(build)
    program = export(model, example(), capture=capture, dynamic_axes=axes, state=True)
    onnx.checker.check_model(program.model_proto, full_check=True)
    graph = program.model_proto.graph
    assert sorted(value.name for value in graph.input[1:]) == sorted(f"state.{name}" for name in names)
    assert [value.name for value in graph.output] == ["output", *(f"next_{value.name}" for value in graph.input[1:])]
    assert_follows(program, model, [example() for _ in range(5)])
    program.reset_state()
    assert_follows(program, fresh, [torch.randn(5, time, 4) for time in (2, 1, 6)] if axes else [example()])


@pytest.mark.parametrize("name", [*STATEFUL, *FORMLESS])
def test_state_false_exports_the_first_call(name):
    model, x = {**STATEFUL, **FORMLESS}[name][0](), example()
    program = export(model, x, state=False, verify=True)
    expected = model(x).detach().clone()
    for _ in range(2):
        torch.testing.assert_close(program(x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("capture", "axes", "state"),
    [("trace", None, None), ("trace", AXES, None), ("export", AXES, None), ("trace", AXES, True)],
)
@pytest.mark.parametrize("name", STATELESS)
def test_what_does_not_change_results_is_no_state(name, capture, axes, state):
    model = STATELESS[name][0]()
    program = export(model, example(), capture=capture, dynamic_axes=axes, state=state)
    assert not program.state
    assert_follows(program, model, [example(), torch.randn(5, 2, 4) if axes else example()])


@CAPTURES
@pytest.mark.parametrize("name", FORMLESS)
def test_state_without_an_exact_form_is_refused(name, capture):
    build, message = FORMLESS[name]
    with pytest.raises(StateError, match=f"keeps state in .*{message.split('.')[0]}, so"):
        export(build(), example(), capture=capture)
    with pytest.raises(StateError, match=f"(?s){message}"):
        export(build(), example(), capture=capture, state=True)


class Scripted(nn.Module):
    hidden: torch.Tensor | None
    taps: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.hidden, self.taps, self.step, self.calls = None, [torch.zeros(4), torch.ones(4)], 0, 0

    def forward(self, x):
        self.step += 2
        self.calls += 1
        self.total += x[0, 0]
        hidden = self.hidden
        if hidden is None:
            hidden = torch.zeros_like(x)
        hidden = (hidden + x).tanh()
        self.hidden = hidden
        self.taps.append(x[0, 1])
        return hidden * self.step + self.total + self.taps.pop(0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrap", [lambda x: x, nn.Sequential, lambda x: x.forward], ids=["whole", "part", "method"])
def test_a_scripted_module_keeps_state_too(wrap):
    model = wrap(torch.jit._script.script(Scripted().eval()))
    with pytest.raises(StateError, match=r"total'"):
        export(model, example())
    program = export(model, example(), state=True, verify=True)
    names = {name.removeprefix("state.").removeprefix("0.") for name in program.state}
    assert names == {"total", "hidden", "taps.0", "taps.1", "step"}
    assert_follows(program, model, [example() for _ in range(4)])


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_exported_program_that_writes_a_buffer(is_functional):
    model, shapes = STATEFUL["buffer_written_in_place"][0](), ({0: torch.export.Dim("batch")},)
    given = torch.export.export(model, (example(),), dynamic_shapes=shapes)
    given = given.run_decompositions({}) if is_functional else given
    with pytest.raises(StateError, match="'total'"):
        export(given)
    assert_follows(export(given, state=True), model, [example(), torch.randn(5, 3, 4), example()])


def test_a_function_keeps_state_in_its_closure_or_in_a_module_that_it_calls():
    total, modules = torch.zeros(4), [STATEFUL["counter"][0]()]

    def function(x):
        nonlocal total
        total = total + x[0, 0]
        return modules[0](x) + total

    with pytest.raises(StateError, match=r"'total', 'Keeping\.step'"):
        export(function, example())
    assert_follows(export(function, example(), state=True), function, [example() for _ in range(3)])


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_the_file_runs_by_itself_from_the_programs_first_state(opset):
    model = STATEFUL["submodules"][0]()
    model(example())  # The state starts where the model is.
    program = export(model, example(), file := io.BytesIO(), opset_version=opset, state=True, output_names=["y"])
    runner, state = session(file.getvalue()), {name: tensor.numpy() for name, tensor in program.state.items()}
    for x in (example(), example()):
        y, *nexts = runner.run(["y", *(f"next_{name}" for name in state)], {"x": x.numpy(), **state})
        state = dict(zip(state, nexts))
        torch.testing.assert_close(torch.from_numpy(y), model(x))


def test_axes_of_the_state_follow_the_batch_and_can_be_named():
    axes = {**AXES, "state.keys": {1: "past"}}
    graph = export(STATEFUL["cache_from_none"][0](), example(), dynamic_axes=axes, state=True).model_proto.graph
    assert [size.dim_param or size.dim_value for size in graph.input[1].type.tensor_type.shape.dim] == [
        "batch",
        "past",
        4,
    ]


def test_a_buffer_that_an_argument_indexes_is_state_although_the_example_reads_none_of_it():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(8, 4))

        def forward(self, x, position):
            self.rows[position] = x
            return self.rows[: position + 1].sum(0)

    with pytest.raises(StateError, match="'rows'"):
        export(model := Cache(), (torch.randn(4), 0))
    program = export(model, (torch.randn(4), 0), state=True)
    for position, x in enumerate(torch.randn(3, 4)):
        torch.testing.assert_close(program(x, position), model(x, position))


def test_a_size_that_the_first_call_fixes_is_state_only_on_a_dynamic_axis():
    def forward(self, x):
        self.length = self.length or x.size(1)
        return x / self.length

    assert_follows(export(model := Keeping(forward, length=None), example()), model, [example(), example()])
    with pytest.raises(StateError, match="'length'"):
        export(Keeping(forward, length=None), example(), dynamic_axes=AXES)


def test_a_counter_that_only_decides_when_to_print_is_no_state():
    def forward(self, x):
        self.calls += 1
        if self.calls % 100 == 0:
            print("still running")
        return x * 2

    assert not export(Keeping(forward, calls=0), example(), state=True).state


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_are_state_only_if_the_result_reads_them(momentum):
    norm = nn.BatchNorm1d(3, momentum=momentum)
    assert_follows(export(norm, example(), training=TrainingMode.TRAINING), norm, [example(), example()])
    model = Keeping(lambda self, x: self.norm.running_var[:, None] * x + self.norm(x), norm=norm)
    with pytest.raises(StateError, match=r"norm\.running_var"):
        export(model, example(), training=TrainingMode.TRAINING)


@pytest.mark.parametrize("name", ["table_computed_once", "stashed_once", "counters_that_nothing_reads", "submodules"])
def test_absent_weights_need_not_be_loaded_to_tell_state(name):
    stashing = Keeping(lambda self, x: setattr(self, "last", x) or x, last=None)
    inner = stashing if name == "stashed_once" else {**STATEFUL, **STATELESS}[name][0]()
    model = nn.Sequential(nn.Linear(4, 4, device="meta"), inner)
    if name in STATEFUL:
        with pytest.raises(StateError, match="total"):
            export(model, example())
    program = export(model, example(), state=name in STATEFUL or None)
    program.apply_weights((real := nn.Sequential(nn.Linear(4, 4), inner)).state_dict())
    assert_follows(program, real, [example(), example()])


def test_a_model_that_changes_nothing_runs_as_often_as_with_state_false():
    calls = []
    model = nn.Sequential(nn.LSTM(4, 4))
    model.register_forward_hook(lambda *_: calls.append(None))
    export(model, example(), state=False)
    count = len(calls)
    export(model, example())
    assert len(calls) == 2 * count


@pytest.mark.parametrize("name", ["cache_from_none", "lstm_from_none", "submodules"])
def test_verification_runs_calls_in_a_row(name, tmp_path):
    model, x, path = STATEFUL[name][0](), example(), tmp_path / "model.onnx"
    program = export(model, x, path, dynamic_axes=AXES, state=True, op_level_debug=True)
    for report in (program.verification, verify(program, model, x), verify(path, model, x)):
        assert report.passed
        assert "call 4 in a row" in {check.inputs for check in report.checks if check.status == "passed"}
    assert_follows(program, model, [x])  # Neither has moved on.


def test_verification_finds_a_state_that_moves_on_wrongly():
    def forward(self, x):
        y, self.total = x + self.total, self.total * self.rate + x
        return y

    program = export(Keeping(forward, total=torch.zeros(2, 3, 4), rate=0.5), example(), state=True)
    report = verify(program, Keeping(forward, total=torch.zeros(2, 3, 4), rate=0.9), example())
    assert [check.inputs for check in report.mismatches] == ["call 3 in a row", "call 4 in a row"]


def test_a_file_of_the_first_call_passes_only_with_state_false(tmp_path):
    model, x, path = STATEFUL["delay_that_shows_in_the_third_call"][0](), example(), tmp_path / "model.onnx"
    program = export(model, x, path, state=False)
    assert verify(program, model, x).passed
    assert verify(path, model, x, state=False).passed
    assert [check.inputs for check in verify(path, model, x).mismatches] == ["call 4 in a row"]


def test_the_patch_refuses_state_and_takes_the_option():
    model = STATEFUL["counter"][0]()
    with patch_torch():
        with pytest.raises(StateError, match="'step'"):
            torch.onnx.export(model, (example(),), io.BytesIO())
        assert list(torch.onnx.export(model, (example(),), io.BytesIO(), state=True).state) == ["state.step"]
    with patch_torch(state=True):
        assert_follows(torch.onnx.export(model, (example(),), io.BytesIO()), model, [example(), example()])


def test_the_option_is_checked():
    with pytest.raises(InvalidArgumentError, match="state must be True, False or None"):
        export(nn.ReLU(), example(), state="yes")
