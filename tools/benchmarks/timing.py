"""Times files in ONNX Runtime on a machine that has other work too."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

ROUNDS, SECONDS = 9, 3


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def in_turns(runners: Sequence[onnxruntime.InferenceSession], feeds: dict[str, np.ndarray]) -> list[float]:
    """Each one's median processor time in milliseconds, over at least `ROUNDS` runs and `SECONDS` seconds."""
    rounds, end = list[list[float]](), time.process_time() + SECONDS
    while len(rounds) < ROUNDS or time.process_time() < end:
        rounds.append([])
        for runner in runners:
            start = time.process_time()
            runner.run(None, feeds)
            rounds[-1].append(1000 * (time.process_time() - start))
    return np.median(rounds, axis=0).tolist()
