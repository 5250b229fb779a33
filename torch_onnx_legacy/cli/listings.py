"""The commands `check`, `ops` and `targets`."""

import fnmatch
from argparse import Namespace

from torch_onnx_legacy.cli.text import plain, print_table, tell
from torch_onnx_legacy.encoding.reading import read_model
from torch_onnx_legacy.options.settings import checked_opset
from torch_onnx_legacy.options.targets.checking import check_model
from torch_onnx_legacy.options.targets.loading import load_profile, shipped_targets


def check(flags: Namespace) -> int:
    profile = load_profile(flags.target)
    problems = check_model(read_model(flags.file), profile)
    for problem in [*map(str, problems)] or [f"nothing found that {profile.name} cannot run"]:
        print(plain(f"{flags.file}: {problem}"))
    return 1 if problems else 0


def ops(flags: Namespace) -> int:
    opset = checked_opset(flags.opset)
    from torch_onnx_legacy.lowering import catalog  # It imports torch.

    lowest = {name: catalog.lowest_opset(name) for name in catalog.operators() if _matches(name, flags.pattern)}
    names = [name for name, first in lowest.items() if first <= opset]
    print_table((name, f"from opset {lowest[name]}", catalog.limits(name)) for name in names)
    if later := [first for first in lowest.values() if first > opset]:
        tell("note", f"{len(later)} more with a higher opset, the first from opset {min(later)}.")
    elif not names:
        tell("note", f"No symbolic matches {flags.pattern!r}. It may still export, through PyTorch's decomposition.")
    return 0 if names else 1


def _matches(name: str, pattern: str) -> bool:
    name, pattern = name.lower(), pattern.lower()
    return pattern in name or any(fnmatch.fnmatchcase(text, pattern) for text in (name, name.partition("::")[2]))


def targets(flags: Namespace) -> int:
    profiles = map(load_profile, shipped_targets())
    print_table((p.name, f"opsets {p.opsets[0]} to {p.opsets[-1]}", p.description) for p in profiles)
    return 0
