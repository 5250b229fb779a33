"""Time per token in ONNX Runtime, of several exporters' files for one decoder.

Usage: python -m tools.benchmarks.generation OURS/model.onnx OPTIMUMS/model.onnx [--prompt N] [--tokens N] [--rounds N]

The files take turns at each token, on one thread, so that all meet the same load on the machine.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import numpy as np
import onnxruntime


def steps(session: onnxruntime.InferenceSession, prompt: np.ndarray) -> Iterator[tuple[int, float]]:
    """Each greedy token, and the CPU seconds that its run took."""
    pasts = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    feed = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}
    names = ["logits", *(name.replace("past_key_values", "present") for name in feed)]
    ids, seen = prompt, 0
    while True:
        total = seen + ids.shape[1]
        feed |= {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
        feed["position_ids"] = np.arange(seen, total)[None]
        start = time.process_time()
        logits, *cache = session.run(names, feed)
        seconds = time.process_time() - start
        feed |= {x.name: value for x, value in zip(pasts, cache)}
        ids, seen = logits[:, -1:].argmax(-1), total
        yield int(ids[0, 0]), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--prompt", type=int, nargs="+", default=[16, 512], help="its lengths, in tokens")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=4)
    flags = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for length in flags.prompt:
        prompt, firsts, laters = np.random.default_rng(0).integers(100, 1000, (1, length)), [], []
        for turn in range(flags.rounds):  # New sessions each time, since their speed varies with where they lie.
            order = -1 if turn % 2 else 1
            runs = [steps(onnxruntime.InferenceSession(file, options), prompt) for file in flags.files[::order]][
                ::order
            ]
            for index in range(flags.tokens):
                order = -1 if index % 2 else 1  # So that no file always follows the same other.
                tokens, seconds = zip(*[next(run) for run in runs[::order]][::order])
                assert len(set(tokens)) == 1, f"the files give different tokens: {tokens}"
                (laters if index else firsts).append(seconds)
        for file, first, later in zip(flags.files, zip(*firsts), zip(*laters)):
            first, later = (1000 * statistics.median(times) for times in (first, later))
            print(f"{file}: a prompt of {length} takes {first:.0f} ms, and each later token {later:.1f} ms")


if __name__ == "__main__":
    main()
