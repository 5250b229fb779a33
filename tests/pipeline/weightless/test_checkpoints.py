"""`apply_weights` and `save_model_with_external_data`."""

import io
import json
import os
import pickle

import onnx
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from tests.pipeline.weightless.support import IDS, OTHER, Net, assert_file_matches, trained, weightless
from torch_onnx_legacy import InvalidArgumentError, export, save_model_with_external_data


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def saved(content, path, **options):
    torch.save(content, path, **options)
    return path


def sharded(model, folder):
    places = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(model.state_dict())}
    for shard in set(places.values()):
        save_file({k: v.clone() for k, v in model.state_dict().items() if places[k] == shard}, folder / shard)
    text = json.dumps({"weight_map": places}, indent=1).replace("\n", "\r\n")
    (index := folder / "model.safetensors.index.json").write_bytes(text.encode("utf-8-sig"))
    return index


SOURCES = {
    "dict": lambda m, d: [m.state_dict()],
    "two halves": lambda m, d: [dict([*m.state_dict().items()][start::2]) for start in (0, 1)],
    "zip": lambda m, d: [saved(prefixed("module.", m.state_dict()), d / "w.pt")],
    "nested": lambda m, d: [str(saved({"epoch": 3, "state_dict": m.state_dict()}, d / "w.ckpt"))],
    "buffer": lambda m, d: [saved(m.state_dict(), io.BytesIO())],
    "safetensors": lambda m, d: [save_model(m, d / "w") or d / "w"],
    "index": lambda m, d: [sharded(m, d)],
    "folder": lambda m, d: [sharded(m, d).parent],
    "float64": lambda m, d: [{k: v.double() if v.is_floating_point() else v for k, v in m.state_dict().items()}],
}


@pytest.mark.parametrize("form", SOURCES)
def test_each_form_of_checkpoint(tmp_path, form):
    model, program = trained(), weightless()
    program.apply_weights(*SOURCES[form](model, tmp_path))
    program.save(tmp_path / "m.onnx", external_data=True)
    assert_file_matches(tmp_path / "m.onnx", model)


def test_the_format_from_before_pytorch_1_6_loads_where_that_is_safe(tmp_path):
    model, program = trained(), weightless()
    path = saved(model.state_dict(), tmp_path / "w.bin", _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(InvalidArgumentError, match=r"before PyTorch 1\.6"):
            program.apply_weights(path)
    else:
        program.apply_weights(path)
        torch.testing.assert_close(program(OTHER), model(OTHER))


def test_a_wrapper_s_prefix_is_removed_and_real_weights_are_replaced():
    old, new = nn.Sequential(trained()), trained()
    before = (program := export(old, OTHER))(OTHER)
    program.apply_weights(new.state_dict())
    torch.testing.assert_close(program(OTHER), new(OTHER))
    torch.testing.assert_close(old(OTHER), before)


def test_one_error_lists_all_that_does_not_fit():
    with torch.device("meta"):
        model = Net()
    state = {**trained().state_dict(), "conv.bias": torch.zeros(5), "norm.bias": torch.zeros(4).long()}
    del state["fc.bias"], state["norm.running_var"]
    with pytest.raises(InvalidArgumentError) as caught:
        export(model, IDS).apply_weights(state, {"fc.weight": torch.ones(4, 4)})
    lines = dict(line.strip().split(" (", 1) for line in str(caught.value).splitlines()[1:])
    assert "'fc.bias'" in lines["missing"] and "'norm.running_var'" in lines["missing"]
    assert "'conv.bias' is [5]" in lines["misshapen"] and "'fc.weight'" in lines["ambiguous"]
    assert "'norm.bias'" in lines["of another kind"] and "'frequencies'" in str(caught.value)


def test_real_running_statistics_are_required_too():
    with pytest.raises(InvalidArgumentError, match=r"missing.*norm\.running_mean"):
        weightless().apply_weights(dict(trained().named_parameters()))


def test_two_prefixes_that_fit_alike_are_ambiguous():
    with pytest.raises(InvalidArgumentError, match=r"ambiguous.*'model.fc.bias' or 'ema.fc.bias'"):
        weightless().apply_weights({"model": trained().state_dict(), "ema": trained().state_dict()})
    twins = weightless(lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(3, 2))
    with pytest.raises(InvalidArgumentError, match="ambiguous"):
        twins.apply_weights(nn.Linear(2, 2).state_dict())


def test_a_buffer_that_steered_the_trace_cannot_change():
    class Switched(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("switch", torch.tensor(False))

        def forward(self, x):
            return super().forward(x.relu() if self.switch else x)

    program, state = weightless(Switched, torch.randn(3, 2)), Switched().state_dict()
    program.apply_weights(state)
    with pytest.raises(InvalidArgumentError, match=r"built into the graph.*'switch'"):
        program.apply_weights({**state, "switch": torch.tensor(True)})


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"not a checkpoint", "is no state_dict"),
        (b'{"weight_map": 3}', "no checkpoint's index"),
        (b'{"weight_map": {"a": "../b"}}', "outside its folder"),
        (b'{"weight_map": {"a": "lost"}}', "Could not read"),
        ({"a": Runs()}, "would run code"),
        ({"a": 1}, "holds no tensor"),
    ],
)
def test_bad_checkpoints(tmp_path, monkeypatch, content, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "w")
    with pytest.raises(InvalidArgumentError, match=words):
        weightless().apply_weights("w")
    assert os.listdir() == ["w"]


def test_attaching_writes_a_file_for_each_tensor(tmp_path):
    model, graph = trained(), weightless().model_proto
    before = graph.SerializeToString()
    save_model(model, tmp_path / "w")  # It keeps only the tied weight's other name.
    save_model_with_external_data(tmp_path / "out", "m.onnx", "weights", (tmp_path / "w",), graph)
    onnx.checker.check_model(tmp_path / "out/m.onnx", full_check=True)
    assert sorted(os.listdir(tmp_path / "out/weights")) == sorted(value.name for value in graph.graph.input[1:])
    assert graph.SerializeToString() == before
    assert_file_matches(tmp_path / "out/m.onnx", model)


def test_attaching_writes_nothing_if_a_weight_is_missing(tmp_path):
    graph = export(nn.Linear(2, 2), torch.randn(3, 2), export_params=False).model_proto
    with pytest.raises(InvalidArgumentError, match=r"missing.*'bias'"):
        save_model_with_external_data(tmp_path / "out", "m.onnx", "weights", [{"weight": torch.ones(2, 2)}], graph)
    with pytest.raises(InvalidArgumentError, match="below the model's own folder"):
        save_model_with_external_data(tmp_path / "out", "m.onnx", "../weights", [], graph)
    assert not os.listdir(tmp_path)


def test_no_name_leads_outside_the_folder(tmp_path):
    names = [str(tmp_path / "escaped").replace(".", ""), "a/b", "a_b", "A_B", "nul", "ü" * 300]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(2, 2, bias=False))
    model._modules["../../up"] = nn.Linear(2, 2, bias=False)
    graph = export(model, x := torch.randn(3, 2), input_names=["x"], export_params=False).model_proto
    save_model_with_external_data(tmp_path / "a/b", "m.onnx", "w", [model.state_dict()], graph)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "m.onnx"]
    assert {path.parent for path in files} == {tmp_path / "a/b/w"} and len({f.name.lower() for f in files}) == 7
    assert_file_matches(tmp_path / "a/b/m.onnx", model, x)


@pytest.mark.parametrize("text", ['{"weight_map": {},\n}', '// A comment\n{"weight_map": {}}'])
def test_an_index_that_is_not_json_is_refused_with_its_line(tmp_path, text):
    (index := tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(InvalidArgumentError, match=r"not valid JSON.*line \d"):
        weightless().apply_weights(index)


def test_sources_may_come_as_one_tuple(tmp_path):
    model, program = trained(), weightless()
    program.apply_weights((model.state_dict(),))
    program.optimize()
    program.save(tmp_path / "model.onnx")
    assert_file_matches(tmp_path / "model.onnx", model)


def test_a_checkpoint_of_a_model_with_a_compiled_submodule():
    model, program = trained(), weightless()
    program.apply_weights({name.replace("fc.", "fc._orig_mod."): x for name, x in model.state_dict().items()})
    torch.testing.assert_close(program(OTHER), model(OTHER))
