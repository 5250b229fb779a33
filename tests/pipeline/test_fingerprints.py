"""A program gives what was exported, or raises, whatever happens to its model afterwards."""

import io

import pytest
import torch
from torch import nn

from torch_onnx_legacy import WeightsChangedError, export


def network():
    model = nn.Sequential(nn.Conv1d(64, 64, 3), nn.BatchNorm1d(64), nn.Linear(3, 2)).eval()
    return model, torch.randn(2, 64, 5)


def saved(program, **options):
    program.save(file := io.BytesIO(), **options)
    return file.getvalue()


def optimizer_step(model):
    model(torch.randn(2, 64, 5)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def swap_neighbours(model):
    flat = model[0].weight.data.view(-1)
    flat[[100, 102]] = flat[[102, 100]]


CHANGES = {
    "in place": lambda model: model[0].weight.detach().mul_(2),
    "data": lambda model: model[0].weight.data.neg_(),
    "numpy": lambda model: model[0].weight.detach().numpy().put(5000, 1.0),
    "swap": swap_neighbours,
    "optimizer": optimizer_step,
    "state dict": lambda model: model.load_state_dict(network()[0].state_dict()),
}
READS = {
    "save": lambda program, x: saved(program),
    "as inputs": lambda program, x: saved(program, keep_initializers_as_inputs=True),
    "call": lambda program, x: program(x),
    "model_proto": lambda program, x: program.model_proto,
    "weights": lambda program, x: dict(program.weights),
}


@pytest.mark.parametrize(("change", "read"), [*((c, "save") for c in CHANGES), *(("data", r) for r in READS)])
def test_changed_weights_raise(change, read):
    model, x = network()
    program = export(model, x)
    CHANGES[change](model)
    with pytest.raises(WeightsChangedError, match=r"(?s)'0\.weight'.*Export the model again"):
        READS[read](program, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_an_inference_tensor_has_no_version_to_go_by(dtype):
    with torch.inference_mode():
        model = nn.Linear(64, 128).to(dtype)
        program = export(model, torch.randn(1, 64, dtype=dtype))
        model.weight.neg_()
    with pytest.raises(WeightsChangedError, match="'weight'"):
        saved(program)


def test_a_tensor_that_a_function_refers_to_is_checked_too():
    table = torch.randn(100)
    program = export(lambda x: x + table, torch.randn(100))
    table += 1
    with pytest.raises(WeightsChangedError, match="'table'"):
        saved(program)


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.half,
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: model.load_state_dict(network()[0].state_dict(), assign=True),
        lambda model: model.train()(torch.randn(2, 64, 5)),
    ],
    ids=["half", "same values", "assign", "running statistics"],
)
def test_what_leaves_the_exported_values_alone_does_not_change_the_file(change):
    model, x = network()
    program, expected = export(model, x), saved(export(model, x))
    change(model)
    assert saved(program) == expected


def test_a_program_that_has_run_keeps_its_results_unless_it_takes_the_weights_as_inputs():
    model, x = network()
    holding, taking = export(model, x), export(model, x, export_params=False)
    expected = holding(x)
    torch.testing.assert_close(taking(x), expected)
    CHANGES["data"](model)
    torch.testing.assert_close(holding(x), expected)
    with pytest.raises(WeightsChangedError):
        taking(x)


def test_the_graph_alone_and_applied_weights_do_not_need_the_old_values():
    model, x = network()
    program = export(model, x)
    graph = saved(program, include_initializers=False)
    optimizer_step(model)
    assert saved(program, include_initializers=False) == graph
    program.apply_weights(model.state_dict())
    torch.testing.assert_close(program(x), model(x))
