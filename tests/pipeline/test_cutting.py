"""`outputs=[...]`: the file gives the named modules' results and values, whatever comes after them."""

import onnx
import pytest
import torch
from torch import nn

import torch_onnx_legacy
from tests import harness
from torch_onnx_legacy import ExportWarning, FrozenValueError, InvalidArgumentError, StateError, export

CAPTURES = ["trace", "export"]
BATCH = {"x": {0: "batch"}}


def unsupported(x):
    return torch.histogram(x, 3)[0]


class Head(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.box, self.score, self.tail = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 1), tail

    def forward(self, x):
        y = torch.cat([self.box(x), self.score(x)], 1)
        y = y.view(x.shape[0], 6, -1) * 2 + 1
        y[:, :2] *= 3
        return self.tail(y)


class Detector(nn.Module):
    def __init__(self, tail=torch.tanh):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(inplace=True))
        self.body[1].running_mean.normal_()
        self.head = Head(tail)
        self.eval()

    def forward(self, x):
        return self.head(self.body(x))

    @torch.no_grad()
    def joined(self, x):
        return torch.cat([self.head.box(self.body(x)), self.head.score(self.body(x))], 1)


def fails(y):
    raise NotImplementedError("only on the device")


TAILS = {
    "unsupported": unsupported,
    "numpy": lambda y: torch.from_numpy(y.detach().numpy().cumsum(1)),
    "branch": lambda y: y.relu() if y.sum() > 0 else -y,
    "loop": lambda y: [y[i][:, y[i, 0] > 0] for i in range(y.shape[0])],
    "error": fails,
}


def image(batch=2):
    return torch.randn(batch, 3, 4, 4)


def names(program):
    return [output.name for output in program.model_proto.graph.output]


@pytest.mark.parametrize(
    ("capture", "tail"), [*(("trace", tail) for tail in TAILS), ("export", "branch"), ("export", "loop")]
)
def test_what_is_cut_off_need_not_be_exportable(capture, tail):
    model, outputs = Detector(TAILS[tail]), ["/head/Concat_output_0", "body"]
    program = export(model, image(), outputs=outputs, dynamic_axes=BATCH, capture=capture, verify=True)
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert program.verification.passed and names(program) == outputs
    assert harness.op_types(program.model_proto) == ["Conv", "Sigmoid", "Mul", "Conv", "Conv", "Concat"]
    torch.testing.assert_close(program(x := image(5)), (model.joined(x), model.body(x)))
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore::torch_onnx_legacy.ExportWarning")
@pytest.mark.parametrize("form", ["trace", "export", "script", "program"])
def test_each_value_of_the_uncut_file_is_what_that_file_computes(form):
    model, x, options = Detector(), image(), {"dynamic_axes": BATCH, "input_names": ["x"]}
    if form == "script":
        model = torch.jit._script.script(model)
    elif form == "program":
        model = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    else:
        options["capture"] = form
    uncut = export(model, x, **options).model_proto
    values = [name for node in uncut.graph.node if node.op_type != "Constant" for name in node.output]
    del uncut.graph.output[:]
    uncut.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values)
    program, x = export(model, x, outputs=values, verify=True, **options), image(3)
    expected = harness.session(uncut.SerializeToString()).run(None, {"x": x.numpy()})
    assert names(program) == values
    torch.testing.assert_close(list(program(x)), [torch.from_numpy(array) for array in expected])
    checked = {check.output for check in program.verification.checks if check.status == "passed"}
    assert {"/body/body.0/Conv_output_0", "/head/Concat_output_0", "/head/Mul_output_0", "output"} <= checked


def test_a_value_within_an_operator_is_cut_and_reported_as_not_verified():
    model, x = Detector(), image()
    with pytest.warns(ExportWarning, match="PyTorch has no such value"):
        program = export(model, x, outputs=["/body/body.2/Sigmoid_output_0"], verify=True)
    torch.testing.assert_close(program(x), model.body[:2](x).sigmoid())


@pytest.mark.parametrize("form", ["trace", "export", "script"])
def test_a_result_is_taken_before_it_is_written_in_place(form):
    model, x = Detector(unsupported), image()
    given = torch.jit._trace.trace(model, x) if form == "script" else model
    options = {"capture": form} if form in CAPTURES else {}
    program = export(given, x, outputs=["body.0", "body.1"], verify=True, **options)
    torch.testing.assert_close(program(x), (model.body[0](x), model.body[:2](x)))
    assert torch_onnx_legacy.verify(program, given, x).passed


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.layer, self.idle = nn.LSTM(4, 4), nn.Linear(4, 4), nn.ReLU()

    def forward(self, x):
        y = self.layer(self.layer(x))
        return self.rnn(y)[0], unsupported(y)


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_tuple_gives_each_tensor_and_a_number_picks_a_call(capture):
    model, x = Twice(), torch.randn(3, 2, 4)
    program = export(model, x, outputs=["layer@2", "rnn", "layer@1"], capture=capture)
    assert names(program) == ["layer@2", "rnn_0", "rnn_1_0", "rnn_1_1", "layer@1"]
    y = model.layer(model.layer(x))
    torch.testing.assert_close(program(x), (y, model.rnn(y), model.layer(x)))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"outputs": ["output_0"]}, "output_0"),
        ({"outputs": ["output_0"], "output_names": ["y"]}, "y"),
        ({"outputs": ["y"], "output_names": ["y", "counts"]}, "y"),
    ],
)
def test_the_models_own_outputs_can_be_picked_and_named(options, name):
    model, x = Twice(), torch.randn(3, 2, 4)
    axes = {"x": {0: "time"}, name: {0: "steps"}, "counts" if "y" in options["outputs"] else "output_1": [0]}
    program = export(model, x, dynamic_axes=axes, **options)
    assert names(program) == [name]
    assert program.model_proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "steps"
    torch.testing.assert_close(program(x := torch.randn(5, 2, 4)), model(x)[0])


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["layer"], "calls 'layer' 2 times. Say which call, from 'layer@1' to 'layer@2'"),
        (["layer@3"], "2 times"),
        (["layer@0"], "2 times"),
        (["idle"], "does not call"),
        (["rn"], "nearest names are 'rnn'"),
        (["/layer/Matmul_output_0"], "nearest names are '/layer/MatMul_output_0'"),
        ("rnn", "list of strings"),
        ([], "at least one"),
        (["rnn", "rnn"], "each once"),
    ],
)
def test_a_bad_name_is_explained(outputs, message):
    with pytest.raises(InvalidArgumentError, match=message):
        export(Twice(), torch.randn(3, 2, 4), outputs=outputs)


def test_an_error_before_the_cut_is_shown():
    with pytest.raises(InvalidArgumentError, match="only on the device"):
        export(Detector(fails), image(), outputs=["head"])


@pytest.mark.parametrize("name", ["head", "output"])
def test_a_read_that_decides_an_output_is_still_refused(name):
    with pytest.raises(FrozenValueError):
        export(Detector(TAILS["branch"]), image(), outputs=[name])


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("last", torch.zeros(2, 4))

    def forward(self, x):
        y = self.layer(x + self.last)
        self.last.copy_(y.detach())
        return unsupported(y)


def test_state_that_is_stored_after_the_cut_is_found():
    model, x = Remembers(), torch.randn(2, 4)
    with pytest.raises(StateError):
        export(model, x, outputs=["layer"])
    program = export(model, x, outputs=["layer"], state=True, verify=True)
    torch.testing.assert_close([program(x), program(x)], [model.layer(x), model.layer(x + model.layer(x))])


def test_state_that_only_the_rest_has_is_no_obstacle():
    def tracker(y):
        model.seen += 1
        return TAILS["numpy"](y) * model.seen

    model, x = Detector(tracker), image()
    model.seen = 0
    torch.testing.assert_close(export(model, x, outputs=["body"])(x), model.body(x))
    assert model.seen == 0
