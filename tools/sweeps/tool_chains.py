"""Runs random chains of blocks on the tool chains, to find what they get wrong only where two nodes meet.

Run it from the repository's root, after `make toolchains`: `python -m tools.sweeps.tool_chains [TARGET ...]`.
"""

import argparse
import collections
import sys

import torch

from tools.install.runtimes import TOOL_CHAINS
from tools.probes.example_blocks import random_chain
from tools.probes.tool_chain_runs import outcomes, tolerance


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("targets", nargs="*", default=TOOL_CHAINS)
    cli.add_argument("--first", type=int, default=0, help="the first seed")
    cli.add_argument("--count", type=int, default=100)
    cli.add_argument("--length", type=int, default=3, help="the number of blocks in a chain")
    cli.add_argument("--opset", type=int)
    flags = cli.parse_args()
    torch.set_num_threads(1)
    chains = {seed: random_chain(seed, flags.length) for seed in range(flags.first, flags.first + flags.count)}
    cases, bad = {f"{seed}: {text}": (model, args) for seed, (text, model, args) in chains.items()}, 0
    for target in flags.targets:
        counts = collections.Counter(right=0, refused=0, bad=0)
        for name, outcome in outcomes(target, cases, opset_version=flags.opset).items():
            kind = "refused" if outcome.refusal else "right" if outcome.error <= tolerance(target) else "bad"
            counts[kind] += 1
            if kind != "right":
                why = outcome.refusal or outcome.failure or f"off by {outcome.error:.0e}"
                print(target, name, kind, " ".join(why.split())[-300:], sep="\t")
        print(f"{target}: {', '.join(f'{count} {kind}' for kind, count in counts.items())}", flush=True)
        bad += counts["bad"]
    return int(bad > 0)


if __name__ == "__main__":
    sys.exit(main())
