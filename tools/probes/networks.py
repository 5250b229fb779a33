"""Prints the table of networks by target in docs/runtimes.md.

Run it from the repository's root, after `make toolchains` and with torchvision installed:
`python -m tools.probes.networks [TARGET ...]`.
"""

import sys

import torch

from tools.install.runtimes import RECIPES
from tools.probes.example_networks import NETWORKS
from tools.probes.tool_chain_runs import Outcome, outcomes


def _cell(outcome: Outcome) -> str:
    if outcome.refusal or outcome.failure:
        print(outcome.refusal or outcome.failure, file=sys.stderr)
        return "refused" if outcome.refusal else "fails"
    return (f"{outcome.error:.0e}" if outcome.error else "0") + f" ({outcome.on_cpu})" * bool(outcome.on_cpu)


def main() -> None:
    torch.manual_seed(0)
    cases = {name: build() for name, build in NETWORKS.items()}
    print(f"| Target | {' | '.join(cases)} |\n{'|---' * (len(cases) + 1)}|")
    for target in sys.argv[1:] or RECIPES:
        print(f"| `{target}` | {' | '.join(map(_cell, outcomes(target, cases).values()))} |", flush=True)


if __name__ == "__main__":
    main()
