"""Models whose weights are absent at export."""

import threading

import onnx
import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn

from tests.harness import op_types
from tests.pipeline.weightless.support import IDS, OTHER, Net, assert_file_matches, trained, weightless
from torch_onnx_legacy import CaptureError, InvalidArgumentError, enable_fake_mode, export, verify


@pytest.mark.parametrize("options", [{}, {"avoid_ops": ["Transpose", "BatchNormalization"], "opset_version": 13}])
def test_the_file_is_that_of_the_real_model(tmp_path, options):
    def layers():
        return nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.Linear(3, 2))

    build, x = (layers, torch.randn(2, 3, 5)) if options else (Net, IDS)
    model = build()
    model(x)
    program = weightless(build, x, **options)
    program.apply_weights(model.state_dict())
    program.save(tmp_path / "m.onnx")
    real = export(model, x, input_names=["x"], dynamic_axes={"x": [0, 1]}, **options)
    assert onnx.load(tmp_path / "m.onnx") == real.model_proto == program.model_proto
    assert "BatchNormalization" not in op_types(real.model_proto)
    assert_file_matches(tmp_path / "m.onnx", model, x)


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_meta_and_fake_models_and_examples(kind):
    with enable_fake_mode() as context:
        pass
    with torch.device("meta") if kind == "meta" else context.fake_mode:
        model, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
        weight = model.weight_ih_l0
        program = export(model, x)
    assert model.weight_ih_l0 is weight and model._flat_weights[0] is weight
    program.apply_weights((real := nn.LSTM(3, 4)).state_dict())
    assert verify(program, real, torch.randn(5, 2, 3)).passed


def test_torch_export_takes_them_too(tmp_path):
    (program := weightless(capture="export")).apply_weights((model := trained()).state_dict())
    program.save(tmp_path / "m.onnx")
    assert_file_matches(tmp_path / "m.onnx", model)
    with torch.device("meta"):
        exported = torch.export.export(nn.Linear(2, 3), (torch.randn(4, 2),))
    (program := export(exported)).apply_weights((model := nn.Linear(2, 3)).state_dict())
    assert verify(program, model, torch.randn(4, 2)).passed


def test_a_model_larger_than_any_memory():
    with enable_fake_mode():
        model = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(500))).to("cpu")
    graph = export(model, torch.randn(1, 16384)).model_proto.graph
    assert len(graph.input) == 1001 and not graph.initializer


@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_checkpoints_loaded_inside_are_noted_and_not_read(tmp_path, form):
    real, path, load = trained(), tmp_path / "weights", torch.load
    torch.save(real.state_dict(), path) if form == "torch" else save_model(real, path)
    with enable_fake_mode() as context:
        state = torch.load(path) if form == "torch" else load_file(path)
        (model := Net()).load_state_dict(state, strict=False)
        program = export(model, IDS)
        program.apply_weights(*context.state_dict_paths)
    assert context.state_dict_paths == (path,) and all(tensor.is_meta for tensor in state.values())
    assert all(p.is_meta for p in model.parameters()) and not any(b.is_meta for b in model.buffers())
    torch.testing.assert_close(program(IDS), real(IDS))
    assert torch.load is load and not nn.Linear(1, 1).weight.is_meta


def test_a_buffer_loaded_inside_is_never_written_with_its_first_values(tmp_path):
    torch.save(nn.BatchNorm1d(2, affine=False).state_dict(), tmp_path / "w.pt")
    with enable_fake_mode():
        (model := nn.BatchNorm1d(2, affine=False)).load_state_dict(torch.load(tmp_path / "w.pt"))
    with pytest.raises(InvalidArgumentError, match="running_mean"):
        export(model, torch.randn(3, 2), tmp_path / "m.onnx")


def test_other_threads_build_real_models():
    made = []
    with enable_fake_mode():
        (thread := threading.Thread(target=lambda: made.append(nn.Linear(2, 2)))).start()
        thread.join()
    assert not made[0].weight.is_meta


def test_nothing_is_written_or_run_without_the_weights(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    for action in (lambda: weightless(f=path), lambda: weightless().save(path), lambda: weightless()(IDS)):
        with pytest.raises(InvalidArgumentError, match=r"(?s)'fc\.bias'.*apply_weights"):
            action()
    with pytest.raises(InvalidArgumentError, match="Verification"):
        weightless(verify=True)
    assert path.read_bytes() == b"old" and [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize("is_real", [False, True])
def test_the_graph_alone_takes_the_state_dict(tmp_path, is_real):
    model = trained()
    program = export(model, IDS, input_names=["x"], dynamic_axes={"x": [0, 1]}) if is_real else weightless()
    program.save(path := tmp_path / "m.onnx", include_initializers=False, keep_initializers_as_inputs=True)
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    assert not proto.graph.initializer
    assert_file_matches(path, model, **{v.name: model.state_dict()[v.name].numpy() for v in proto.graph.input[1:]})


def test_applied_weights_can_also_be_inputs(tmp_path):
    (program := weightless()).apply_weights((model := trained()).state_dict())
    program.save(tmp_path / "m.onnx", keep_initializers_as_inputs=True)
    assert "fc.weight" in [value.name for value in onnx.load(tmp_path / "m.onnx").graph.input]
    assert_file_matches(tmp_path / "m.onnx", model, OTHER)


class Reads(nn.Linear):
    def forward(self, x):
        return x + 1 if super().forward(torch.ones(2)).sum() > 0 else x


class Merges(nn.Linear):
    def train(self, mode=True):
        self.weight.data += 1
        return super().train(mode)


class Caches(nn.Linear):
    def train(self, mode=True):
        self.merged = self.weight + 1
        return super().train(mode)

    def forward(self, x):
        return x @ self.merged


@pytest.mark.parametrize(("layer", "words"), [(Reads, "x \\+ 1 if"), (Merges, "data \\+= 1"), (Caches, "new tensor")])
def test_code_that_needs_the_values_is_refused(layer, words):
    with pytest.raises(CaptureError, match=words):
        weightless(lambda: layer(2, 2), torch.randn(3, 2))


def test_a_number_that_steers_the_model_is_not_an_input():
    class Steered(nn.Linear):
        def forward(self, x, n):
            y = super().forward(x) * n
            return y.relu() if type(n) is int else y

    program = export(Steered(2, 2, device="meta"), (torch.randn(3, 2), 2))
    assert "Relu" in op_types(program.model_proto)


def test_from_pretrained_notes_its_shards(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    real = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, use_cache=False, **sizes)).eval()
    real.save_pretrained(tmp_path, max_shard_size="1KB")
    with enable_fake_mode() as context:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert len(context.state_dict_paths) > 1 and all(parameter.is_meta for parameter in model.parameters())
    program = export(model, IDS, input_names=["x"], dynamic_axes={"x": [0, 1]})
    program.apply_weights(*context.state_dict_paths)
    program.save(tmp_path / "model.onnx")
    assert_file_matches(tmp_path / "model.onnx", real)


def test_what_a_loader_does_to_a_checkpoint_is_repeated(tmp_path):
    def build():
        model, saved = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval(), torch.load(tmp_path / "old.pt")
        bias, mean = saved["both"].chunk(2)
        weight = torch.cat([saved["0.weight"], saved["rest"] * 2], 1).T
        model.load_state_dict({**model.state_dict(), "0.weight": weight, "0.bias": bias, "1.running_mean": mean})
        return model

    saved = {"0.weight": torch.randn(3, 1), "rest": torch.randn(3, 3).half(), "both": torch.randn(8)}
    torch.save(
        {**saved, "1.weight": torch.ones(4), "1.bias": torch.zeros(4), "1.running_var": torch.ones(4)},
        tmp_path / "old.pt",
    )
    with enable_fake_mode() as context:
        model = build()
    program = export(model, x := torch.randn(2, 3))
    program.apply_weights(*context.state_dict_paths)
    torch.testing.assert_close(program(x), build()(x))


@pytest.mark.parametrize("capture", ["trace", "export"])
def test_a_merge_into_absent_weights_by_train_is_refused(capture):
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 1
            return super().train(mode)

    with pytest.raises(CaptureError, match="absent"):
        weightless(lambda: Merging(3, 3), torch.randn(2, 4, 3), capture=capture)
