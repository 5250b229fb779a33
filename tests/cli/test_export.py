"""The command `export`."""

import argparse
import json
import os
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file, save_model

from tests.harness import op_types
from torch_onnx_legacy import verify

X = "--input x:float32[batch=2,3] -o m.onnx"


def build(name):
    torch.manual_seed(7)
    return runpy.run_path("nets.py")[name]()


@pytest.mark.parametrize("model", ["zoo.small:make", "nets.py:Net", "nets.py:instance", "zoo/small.py:instance.fc"])
def test_each_way_to_name_a_model(cli, model):
    result = cli(f"export {model} {X} --opset 10 --verify")
    assert result.status == 0 and "matches eager PyTorch" in result.out and "batch=3" in result.out
    proto = onnx.load("m.onnx")
    assert proto.opset_import[0].version == 10
    assert [d.dim_param or d.dim_value for d in proto.graph.input[0].type.tensor_type.shape.dim] == ["batch", 3]


@pytest.mark.parametrize("command", [f"export nets.py:Counting {X} --verify {{}}", "run {} script.py"])
def test_state_is_refused_carried_or_left_out(cli, command):
    script = "import nets, torch\ntorch.onnx.export(nets.Counting(), (torch.ones(3),), 'm.onnx')"
    Path("script.py").write_text(script)
    result = cli(command.format(""))
    assert result.status and "keeps state in 'step'" in result.err
    for flag, inputs in (("--state", ["x", "state.step"]), ("--no-state", ["x"])):
        assert cli(command.format(flag)).status == 0
        assert [value.name for value in onnx.load("m.onnx").graph.input] == inputs


def test_options_reach_the_file(cli):
    flags = "--target onnxruntime-1.6 --avoid Softplus,Erf --output-name y --metadata a=b=c --report r.sarif"
    assert cli(f"export nets.py:Net {X} {flags} --op-level-debug --rtol 1e-3").status == 0
    proto = onnx.load("m.onnx")
    assert proto.opset_import[0].version == 13 and "Softplus" not in op_types(proto)
    assert (proto.graph.output[0].name, proto.metadata_props[0].value) == ("y", "b=c")
    assert json.loads(Path("r.sarif").read_text())["runs"][0]["results"] == []


def test_inputs_go_by_name_and_tied_weights_load(cli):
    save_model(model := build("Text"), "w.safetensors")
    inputs = "--input mask:bool[b=2,n=5] --input ids:int64[b=2,n=5]=0..49 --input scale:float=0.5"
    assert cli(f"export nets.py:Text --weights w.safetensors {inputs} --verify -o m.onnx").status == 0
    kwargs = {"mask": torch.ones(2, 5, dtype=torch.bool), "scale": 2.0}
    assert verify("m.onnx", model, torch.randint(50, (2, 5)), kwargs=kwargs).passed


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("form", ["safetensors", "bare", "state_dict", "model"])
def test_checkpoints_as_people_save_them(cli, form, prefix):
    model = build("Net")
    state = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    extras = {"epoch": 3, "loss": torch.ones(()), "best": np.float64(0.5), "args": argparse.Namespace(lr=1)}
    (save_file if form == "safetensors" else torch.save)(
        {form: state, **extras} if form in ("state_dict", "model") else state, "w.bin"
    )
    assert cli(f"export nets.py:Net --weights w.bin {X}")[::2] == (0, "")
    assert verify("m.onnx", model, torch.randn(2, 3)).passed


def test_a_checkpoints_code_is_never_run(cli):
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": build("Net").state_dict(), "extra": Marker()}, "w.pt")
    cli(f"export nets.py:Net --weights w.pt {X}").assert_one_line("would run code")
    assert not os.path.exists("ran") and not os.path.exists("m.onnx")


def test_missing_and_misshapen_weights_are_listed(cli):
    state = build("Net").state_dict()
    state["fc.weight"], state["odd\n\x1b[2J"] = torch.ones(2, 2), state.pop("fc.bias")
    torch.save(state, "w.pt")
    cli(f"export nets.py:Net --weights w.pt {X}").assert_one_line(
        r"1 missing: 'fc.bias'. 1 misshapen: 'fc.weight' is [2, 2] and not [4, 3]. 1 unused: 'odd\n\x1b[2J'"
    )


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_truncated_checkpoint(cli, save):
    save(build("Net").state_dict(), "w.pt")
    os.truncate("w.pt", 100)
    cli(f"export nets.py:Net --weights w.pt {X}").assert_one_line("is truncated")


@pytest.mark.filterwarnings("default::torch_onnx_legacy.ExportWarning")
def test_a_mismatch_and_a_refusal_exit_with_1(cli):
    Path("m.onnx").write_text("old")
    mismatch = cli(f"export nets.py:frozen {X} --verify --allow-frozen-values")
    assert mismatch.status == 1 and "mismatch on batch=3" in mismatch.err
    refusal = cli(f"export nets.py:unique {X} --opset 9 --report r.sarif")
    assert refusal.status == 1 and "return x.unique()" in refusal.err
    assert json.loads(Path("r.sarif").read_text())["runs"][0]["results"][0]["ruleId"] == "unsupported-operator"
    assert Path("m.onnx").read_text() == "old"


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("", "malformed"),
        ("x", "no sizes"),
        ("x:float32[2,3", "malformed"),
        ("x:flaot32[2]", "Did you mean float32?"),
        ("x:float32[batch,3]", "'batch' is not a size"),
        ("x:float32[-1,3]", "'-1' is not a size"),
        ("x:float32[2,,3]", "'' is not a size"),
        ("x:float32[n=2,n=3]", "both 2 and 3"),
        ("x:int8[2]=0..300", "not a value of int8"),
        ("x:float32[2]=1..0", "is empty"),
        ("x:float32[\x1b[0m\n]", "malformed"),
        ("x:float32[9999999999999,9999999999999]", "too large"),
        ("x:float32[2,7]", "cannot be multiplied"),
    ],
)
def test_a_bad_input(cli, spec, words):
    cli("export nets.py:Net -o m.onnx --input", spec).assert_one_line(words)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"nets.py {X}", "names no model"),
        (f"model.pt {X}", "--weights"),
        (f"absent.py:Net {X}", "There is no file"),
        (f"zoo.absent:Net {X}", "failed: ModuleNotFoundError"),
        (f"nets.py:Nett {X}", "Did you mean 'Net'?"),
        (f"nets.py:number {X}", "not a module"),
        (f"nets.py:broken {X}", "failed at"),
        (f"torch.nn:Linear {X}", "needs arguments"),
        ("nets.py:Net -o m.onnx", "missing a required argument: 'x'"),
        ("nets.py:Net --input x:float32[2,3]", "required: -o"),
        ("nets.py:Net --input x:float32[2,3] -o nets.py", "would overwrite"),
        (f"nets.py:Net {X} --opset 99", "from 7 to 2"),
        (f"nets.py:Net {X} --opset 13 --target onnxruntime-1.2", "supports opsets"),
        (f"nets.py:Net {X} --avoid Erff", "Erf"),
        (f"nets.py:Net {X} --metadata a", "KEY=VALUE"),
        (f"nets.py:Net {X} --weights absent.pt", "No such file"),
        (f"nets.py:Net {X} --weights nets.py", "is no state_dict"),
        (f"nets.py:Net {X} --runtime absent", "is no Python"),
    ],
)
def test_a_bad_command(cli, command, words):
    cli(f"export {command}").assert_one_line(words)
    assert not os.path.exists("m.onnx")


def test_meta_streams_the_checkpoint_into_the_same_file(cli):
    save_model(build("Net"), "w.safetensors")
    assert cli(f"export nets.py:Net {X} --weights w.safetensors").status == 0
    whole = Path("m.onnx").read_bytes()
    assert cli(f"export nets.py:Net {X} --weights w.safetensors --meta").status == 0
    assert Path("m.onnx").read_bytes() == whole
    result = cli(f"export nets.py:Net {X} --meta")
    assert result.status == 0 and "takes the weights as inputs" in result.err
    assert "fc.weight" in [value.name for value in onnx.load("m.onnx").graph.input]
    cli(f"export nets.py:Net {X} --meta --verify").assert_one_line("--meta")
    cli(f"export nets.py:instance.fc {X} --meta --weights nets.py").assert_one_line("is no state_dict")


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.replace("fc.", "fc._orig_mod."), lambda name: name.replace("fc.bias", "module.fc.bias")],
    ids=["a compiled submodule", "one wrapped key"],
)
def test_wrappers_on_some_keys_beside_an_average_of_the_weights(cli, rename):
    model = build("Net")
    state = {rename(name): tensor for name, tensor in model.state_dict().items()}
    torch.save({"ema": {name: tensor * 0 for name, tensor in state.items()}, "model": state}, "w.pt")
    assert cli(f"export nets.py:Net --weights w.pt {X}")[::2] == (0, "")
    assert verify("m.onnx", model, torch.randn(2, 3)).passed


def test_a_file_is_cut_and_takes_pixels(cli):
    Path("cnn.py").write_text("from torch import nn\nnet = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU(), nn.Softmax(1))")
    command = "export cnn.py:net --input x:float32[batch=2,3,4,5] -o m.onnx --verify --image-input"
    result = cli(f"{command} x:uint8,channels_last,mean=0.5,0.4,0.3,std=0.2 --outputs 0 /1/Relu_output_0")
    assert result.status == 0 and "matches eager PyTorch" in result.out
    proto = onnx.load("m.onnx")
    assert op_types(proto) == ["Cast", "Transpose", "Conv", "Relu"]
    assert [output.name for output in proto.graph.output] == ["0", "/1/Relu_output_0"]
    for spec, message in (("uint8", "named once"), ("x:mean=a", "not a value"), ("x:mean", "finite number")):
        assert (result := cli(f"{command} {spec}")).status == 2 and message in result.err
