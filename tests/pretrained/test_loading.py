import json

import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers as hf

from tests.pretrained.support import saved
from torch_onnx_legacy import InvalidArgumentError, export_pretrained
from torch_onnx_legacy.cli.main import main


def run(file, **inputs):
    results = onnxruntime.InferenceSession(file).run(["logits"], {name: x.numpy() for name, x in inputs.items()})
    return torch.from_numpy(results[0])


def edit_config(folder, file="config.json", **changes):
    path = folder / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_renamed_weights_stream_into_the_same_file(tmp_path):
    pytest.importorskip("torchvision")  # For the image processor.
    model = saved("vit", tmp_path / "model")
    assert safetensors.torch.load_file(tmp_path / "model/model.safetensors").keys() != model.state_dict().keys()
    hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "model")
    export_pretrained(tmp_path / "model", tmp_path / "streamed")
    assert export_pretrained(tmp_path / "model", tmp_path / "loaded", verify=True).verification.passed
    assert (tmp_path / "streamed/model.onnx").read_bytes() == (tmp_path / "loaded/model.onnx").read_bytes()
    assert {x.name for x in (tmp_path / "streamed").iterdir()} == {
        "model.onnx",
        "config.json",
        "preprocessor_config.json",
    }
    x = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(run(tmp_path / "streamed/model.onnx", pixel_values=x), model(x).logits)


def test_the_command_takes_inputs_from_the_tokenizer_and_saves_it(tmp_path, capsys):
    model = saved("bert", tmp_path / "model")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "of", "is"]
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "model")
    assert main(["export", str(tmp_path / "model"), "-o", f"{tmp_path}/new/out/", "--opset", "13"]) == 0
    assert capsys.readouterr().out.endswith("model.onnx at opset 13.\n")
    assert json.loads((tmp_path / "new/out/tokenizer.json").read_text())["truncation"] is None
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "new/out")
    inputs = tokenizer(["the is", "of " * 20, "is"], ["of", "the", "the"], padding=True, return_tensors="pt")
    torch.testing.assert_close(run(tmp_path / "new/out/model.onnx", **inputs), model(**inputs).logits)


def test_a_timm_model(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet")
    model(torch.randn(2, 3, 32, 32))
    timm.models._hub.save_for_hf(model.eval(), tmp_path / "model", safe_serialization=True)
    export_pretrained(tmp_path / "model", tmp_path / "out")
    x = torch.randn(3, *model.pretrained_cfg["input_size"])
    torch.testing.assert_close(run(tmp_path / "out/model.onnx", pixel_values=x), model(x))
    assert json.loads((tmp_path / "out/config.json").read_text())["pretrained_cfg"]["mean"]


def test_a_repositorys_code_never_runs(tmp_path):
    saved("gpt2", folder := tmp_path / "model")
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    export_pretrained(folder, tmp_path / "out", cache_length=4)
    edit_config(folder, architectures=["Model"], model_type="own")
    with pytest.raises(InvalidArgumentError, match="own code is never run"):
        export_pretrained(folder, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_weights_that_would_be_random_are_refused(tmp_path):
    saved("bert", tmp_path / "model")
    edit_config(tmp_path / "model", architectures=["BertForQuestionAnswering"])
    with pytest.raises(InvalidArgumentError, match=r"lacks 2 of the weights .* qa_outputs\.bias"):
        export_pretrained(tmp_path / "model", tmp_path / "out")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("empty -o out", "has no config.json"),
        ("broken -o out", "no JSON object"),
        ("broken -o broken/", "overwrite the model's own files"),
        ("broken -o broken/config.json", "is a file"),
        ("broken -o out --cache-length 0", "positive integer"),
        ("broken -o out --input x:float32[1]", "leave out --input"),
        ("torch.nn:ReLU -o m.onnx --cache-length 8", "for a model by name"),
    ],
)
def test_bad_input(command, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "broken"):
        (tmp_path / name).mkdir()
    (tmp_path / "broken/config.json").write_text("[")
    assert main(["export", *command.split()]) == 2 and words in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["broken", "config.json", "empty"]
