"""Runs a model in the ONNX Runtime of the Python that runs this script. It must work on 3.7, with NumPy alone.

With no arguments it prints the runtime's version. With FOLDER, it does what FOLDER/job.json says.
"""

import json
import os
import sys

import numpy
import onnxruntime


def main(folder: str) -> None:
    with open(os.path.join(folder, "job.json"), encoding="utf-8") as file:
        job = json.load(file)
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    if not job["optimize"]:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(job["model"], options, providers=["CPUExecutionProvider"])
    with numpy.load(os.path.join(folder, "inputs.npz")) as arrays:
        feeds = {name: arrays["arr_" + str(index)] for index, name in enumerate(job["inputs"])}
    results = session.run(None, feeds)
    lengths = [len(result) if isinstance(result, list) else -1 for result in results]  # Those of the sequences.
    flat = [array for result in results for array in (result if isinstance(result, list) else [result])]
    numpy.savez(os.path.join(folder, "outputs.npz"), *flat, lengths=lengths)


if __name__ == "__main__":
    try:
        main(sys.argv[1]) if sys.argv[1:] else print(onnxruntime.__version__)
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
