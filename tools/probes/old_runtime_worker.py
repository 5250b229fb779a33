"""Runs ONNX files in the old runtime that this Python has. It must work on Python 3.7, with NumPy alone.

Usage: python old_runtime_worker.py JOBS.json FIRST

`old_runtime.py` writes the jobs. For each one from FIRST on, this saves the outputs and prints a line of JSON:
null, or the runtime's complaint.
"""

import importlib.util
import json
import sys

import numpy


def run_onnxruntime(job, feed):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.intra_op_num_threads = 1
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if job["optimize"] else levels.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(job["model"], options).run(None, feed)


def run_opencv(job, feed):
    import cv2

    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromONNX(job["model"])
    net.enableFusion(job["optimize"])
    for name, array in feed.items():
        net.setInput(array, name)
    return net.forward(job["output_names"])


def main():
    run = run_opencv if importlib.util.find_spec("cv2") else run_onnxruntime
    with open(sys.argv[1], encoding="utf-8") as file:
        jobs = json.load(file)
    for job in jobs[int(sys.argv[2]) :]:
        try:
            results = run(job, dict(numpy.load(job["inputs"])))
            numpy.savez(job["outputs"], *results)
            complaint = None
        except Exception as error:
            complaint = str(error).strip() or type(error).__name__
        print("\nRESULT " + json.dumps(complaint), flush=True)


if __name__ == "__main__":
    main()
