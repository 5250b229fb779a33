"""Target profiles: the opsets, operators and dtypes that a runtime supports. Nothing here imports torch."""

from torch_onnx_legacy.options.targets.loading import load_profile, shipped_targets
from torch_onnx_legacy.options.targets.profile import Profile

__all__ = ["Profile", "load_profile", "shipped_targets"]
