import re
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

from tests.pretrained.support import saved
from tests.rewrites.support import python_of
from torch_onnx_legacy import InvalidArgumentError, RunError, VerificationError, export_pretrained


def edges(file):
    graph = onnx.load(file).graph
    return {
        value.name: [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def assert_generates(result):
    checks = result.verification.checks
    assert result.verification.passed and all(check.inputs.startswith("32 greedy tokens") for check in checks)
    for file in result.programs:
        onnx.checker.check_model(proto := onnx.load(result.folder / file), full_check=True)
        assert [entry.version for entry in proto.opset_import] == [11]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2", "mixtral", "bloom", "t5", "whisper"])
def test_the_files_generate_the_models_tokens(architecture, tmp_path):
    saved(architecture, tmp_path / "model")
    assert_generates(result := export_pretrained(tmp_path / "model", tmp_path / "out", verify=True))
    assert len(result.verification.checks) == 2


@pytest.mark.parametrize("architecture", ["gemma2", "t5"])
def test_a_fixed_cache_gives_static_shapes(architecture, tmp_path):
    saved(architecture, tmp_path / "model")
    result = export_pretrained(tmp_path / "model", tmp_path / "out", cache_length=40, batch_size=2, verify=True)
    assert_generates(result)
    for file, program in result.programs.items():
        assert all(type(size) is int for shape in edges(result.folder / file).values() for size in shape)
        assert not {"Shape", "Range", "ScatterND", "Sin"} & {node.op_type for node in program.model_proto.graph.node}
    shapes = edges(result.folder / file)
    inputs = {
        name: torch.zeros(shapes[name], dtype=torch.int64 if len(shapes[name]) < 3 else None)
        for name in (x.name for x in program.model_proto.graph.input)
    }
    program(**inputs)
    with pytest.raises(RunError, match="out of data bounds"):
        program(**inputs | {"cache_position": torch.tensor([40])})


def test_the_manuals_loop_on_a_streamed_bfloat16_checkpoint(tmp_path):
    model = saved("llama", tmp_path / "model", torch.bfloat16)
    model = type(model).from_pretrained(tmp_path / "model", dtype=torch.float32)
    export_pretrained(tmp_path / "model", tmp_path / "out")
    shapes = edges(tmp_path / "out/model.onnx")
    cache = [f"{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in cache)]
    assert list(shapes) == [*inputs, "logits", *(f"present.{name}" for name in cache)]
    assert shapes["past_key_values.1.key"] == ["batch_size", 2, "past_sequence_length", 4]

    page = (Path(__file__).parents[2] / "docs/pretrained.md").read_text(encoding="utf-8")
    exec(re.search(r"```py\n(import numpy.*?)```", page, re.DOTALL)[1], namespace := {})
    ids, mask = torch.randint(3, 100, (2, 6)), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    tokens = namespace["generate"](session, ids.numpy(), mask.numpy(), 32)
    expected = model.generate(ids, attention_mask=mask, max_new_tokens=32, eos_token_id=None)[:, 6:]
    assert tokens.tolist() == expected.tolist() and len(expected.unique()) > 4


def test_onnx_runtime_1_2_generates(tmp_path):
    saved("qwen3", tmp_path / "model")
    verify = {"runtime": python_of(target := "onnxruntime-1.2")}
    assert_generates(result := export_pretrained(tmp_path / "model", tmp_path / "out", target=target, verify=verify))
    assert result.verification.runtime == "ONNX Runtime 1.2.0"


def test_prompts_calibrate_both_files(tmp_path):
    saved("t5", tmp_path / "model")
    prompts = (torch.randint(3, 100, (1, length)) for length in (5, 9))
    result = export_pretrained(tmp_path / "model", tmp_path / "out", precision="int8", calibration=prompts, verify=True)
    assert str(result.verification).startswith("The float model matches") and len(result.verification.notes) == 2
    for file in result.programs:
        assert "QuantizeLinear" in {node.op_type for node in onnx.load(result.folder / file).graph.node}


def test_a_wrong_file_is_not_written(tmp_path, register):
    saved("qwen3", tmp_path / "model")
    register("aten::neg", lambda g, x: x)
    with pytest.raises(VerificationError, match=r"of 32 greedy tokens are those of model\.generate"):
        export_pretrained(tmp_path / "model", tmp_path / "out", cache_length=40, verify=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("architecture", "options", "words"),
    [
        ("gpt-neo", {"cache_length": 8}, "no fixed cache for a GPTNeoForCausalLM"),
        ("qwen3", {"cache_length": 65}, "positions for 64 tokens"),
        ("qwen3", {"sequence_length": 8}, "Use cache_length"),
        ("qwen3", {"target": "qnn-2.7"}, "only static shapes. Pass cache_length"),
        ("vit", {"cache_length": 8}, "has no cache"),
    ],
)
def test_sizes_that_the_model_cannot_have(architecture, options, words, tmp_path):
    saved(architecture, tmp_path / "model")
    with pytest.raises(InvalidArgumentError, match=words):
        export_pretrained(tmp_path / "model", tmp_path / "out", **options)
