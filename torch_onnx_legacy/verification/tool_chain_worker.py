"""Runs ONNX files in a tool chain, in that tool chain's own Python. It must work on Python 3.7, with NumPy alone.

Usage: python tool_chain_worker.py TOOL_CHAIN [FOLDER...]

With no folder it prints the tool's version. `tool_chains.py` writes the folders, and reads what this adds to each:
`outputs.npz` and `cpu.json`, or `error.txt`, and `log.txt`. Of several folders each gets a process, since tools crash.
With the folder `-`, one process reads folders from standard input, and prints a line for each that it has done.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy

if TYPE_CHECKING:
    Feed = dict[str, Any]
    Result = tuple[list[Any], list[str]]
    """The outputs, and the layers that an NPU has left to the CPU."""


def onnxruntime(tool: Any, job: dict[str, Any], feed: Feed) -> Result:
    return _session(tool, job["model"], job["optimize"]).run(None, feed), []


@functools.lru_cache(maxsize=2)
def _session(tool: Any, model: str, optimize: bool) -> Any:
    tool.set_default_logger_severity(4)
    options = tool.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = tool.GraphOptimizationLevel.ORT_DISABLE_ALL
    return tool.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def opencv(tool: Any, job: dict[str, Any], feed: Feed) -> Result:
    tool.setNumThreads(1)
    network = tool.dnn.readNetFromONNX(job["model"])
    network.enableFusion(job["optimize"])
    for name, array in feed.items():
        blob = array.astype("float32")  # It has no other kind.
        network.setInput(tool.Mat(blob, wrap_channels=False), name)
    return list(network.forward(job["outputs"])), []


def openvino(tool: Any, job: dict[str, Any], feed: Feed) -> Result:
    core = tool.IECore()
    settings = {"CPU_THREADS_NUM": "1", "ENFORCE_BF16": "NO"}
    results = core.load_network(core.read_network(job["model"]), "CPU", settings).infer(feed)
    return [results[name] for name in job["outputs"]], []


def mnn(tool: Any, job: dict[str, Any], feed: Feed) -> Result:
    converter = importlib.import_module("_tools")  # The command `mnnconvert` is this, and a report of its use.
    converter.mnnconvert(["", "-f", "ONNX", "--modelFile", job["model"], "--MNNModel", "model.mnn", "--bizCode", "-"])
    expr, network = tool.expr, tool.nn.load_module_from_file("model.mnn", list(feed), job["outputs"], thread_num=1)
    kinds = {"float32": expr.float, "int32": expr.int, "uint8": expr.uint8}
    arrays = [x if x.dtype == "uint8" else _in_32_bits(x) for x in feed.values()]
    results = network.forward([expr.const(x, list(x.shape), expr.NCHW, kinds[x.dtype.name]) for x in arrays])
    plain = [expr.convert(result, expr.NCHW) for result in results]
    return [numpy.array(result.read()) for result in plain], []


def ncnn(tool: Any, job: dict[str, Any], feed: Feed) -> Result:
    converter = Path(tool.__file__).parents[1] / "pnnx" / "pnnx"
    files = "pnnxparam pnnxbin pnnxpy pnnxonnx ncnnparam ncnnbin ncnnpy".split()  # Not beside the user's model.
    subprocess.run([str(converter), job["model"], "fp16=0", *(f"{name}={name}" for name in files)], check=True)
    layers = {line.split()[0] for line in Path("ncnnparam").read_text(errors="replace").splitlines()[2:]}
    unconverted = sorted(name for name in layers if not name.isidentifier())  # It exits with 0 even so.
    if unconverted:
        raise RuntimeError(f"pnnx left {', '.join(unconverted)} unconverted")
    network = tool.Net()
    network.opt.num_threads = 1
    for shortcut in ("vulkan_compute", "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(network.opt, f"use_{shortcut}", False)
    _require(network.load_param("ncnnparam") or network.load_model("ncnnbin"), "load the converted model")
    extractor = network.create_extractor()
    arrays = [_in_32_bits(array[0]) for array in feed.values()]  # It has no batch axis, and a Mat owns no memory.
    for index, array in enumerate(arrays):
        extractor.input(f"in{index}", tool.Mat(array).clone())
    results = [extractor.extract(f"out{index}") for index in range(len(job["outputs"]))]
    _require(any(status for status, _ in results), "run the model")
    return [numpy.array(result) for _, result in results], []


def qnn(tool: Any, job: dict[str, Any], feed: Feed) -> Result:
    """On the simulator of a Snapdragon 8 Gen 3's NPU, in float16."""
    runtime, provider = importlib.import_module("onnxruntime"), tool.get_ep_name()
    runtime.register_execution_provider_library(provider, tool.get_library_path())
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, True
    chip = {"backend_path": tool.get_qnn_htp_path(), "enable_htp_fp16_precision": "1", "soc_model": "57"}
    options.add_provider_for_devices([x for x in runtime.get_ep_devices() if x.ep_name == provider][:1], chip)
    session = runtime.InferenceSession(job["model"], options)
    session.disable_fallback()
    results = session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    return results, [event["name"] for event in events if event.get("args", {}).get("provider", "").startswith("CPU")]


def rknn(tool: Any, job: dict[str, Any], feed: Feed) -> Result:
    """On the simulator of an RK3588, in float16."""
    compiler = tool.RKNN(verbose=True)
    compiler.config(target_platform="rk3588")
    _require(compiler.load_onnx(job["model"]), "load the model")
    _require(compiler.build(do_quantization=False) or compiler.export_rknn("model.rknn"), "compile the model")
    _require(compiler.init_runtime(target=None), "start its simulator")
    results = compiler.inference(inputs=list(feed.values()), data_format=["nchw"] * len(feed))
    sys.stdout.flush()
    rows = re.findall(r"\] \d+ +(\w+) +\w+ +CPU .* (\S+) *$", Path("log.txt").read_text(errors="replace"), re.MULTILINE)
    return results, [name for kind, name in rows if kind not in ("InputOperator", "OutputOperator")]


TOOL_CHAINS = {
    "onnxruntime": (onnxruntime, "onnxruntime"),
    "opencv": (opencv, "cv2"),
    "openvino": (openvino, "openvino.inference_engine"),
    "mnn": (mnn, "MNN"),
    "ncnn": (ncnn, "ncnn"),
    "qnn": (qnn, "onnxruntime_qnn"),
    "rknn": (rknn, "rknn.api"),
}
"""How each runs a file, and its module."""


def _in_32_bits(array: Any) -> Any:
    return numpy.array(array, "float32" if array.dtype.kind == "f" else "int32", order="C")


def _require(status: Any, action: str) -> None:
    if status:
        raise RuntimeError(f"it could not {action}")


def _work(run: Any, tool: Any, folder: str) -> None:
    os.chdir(folder)
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    try:
        job = json.loads(Path("job.json").read_text(encoding="utf-8"))
        if job["seconds"]:
            signal.alarm(job["seconds"])
        with numpy.load("inputs.npz") as arrays:
            feed = {name: arrays[f"arr_{index}"] for index, name in enumerate(job["inputs"])}
        results, on_cpu = run(tool, job, feed)
        lengths = [len(result) if isinstance(result, list) else -1 for result in results]  # Those of the sequences.
        flat = [array for result in results for array in (result if isinstance(result, list) else [result])]
        numpy.savez("outputs.npz", *flat, lengths=lengths)
        Path("cpu.json").write_text(json.dumps(on_cpu), encoding="utf-8")
    except Exception as error:
        Path("error.txt").write_text(" ".join(str(error).split()) or type(error).__name__, encoding="utf-8")


def main(tool_chain: str, *folders: str) -> None:
    run, module = TOOL_CHAINS[tool_chain]
    tool = importlib.import_module(module)
    if not folders:
        print("version", getattr(tool, "__version__", ""))
    elif folders == ("-",):
        with os.fdopen(os.dup(1), "w") as answers:  # `_work` sends standard output to its log.
            for line in sys.stdin:
                _work(run, tool, json.loads(line))
                print("\ndone", file=answers, flush=True)
    elif len(folders) == 1:
        _work(run, tool, folders[0])
    for folder in folders if len(folders) > 1 else ():
        child = os.fork()
        if not child:
            _work(run, tool, folder)
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ImportError as error:
        sys.exit(str(error))
