"""One eager call of a model, as an export sees it, after which the model, its inputs and torch are as they were."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.isolation.model_state import ModelState
from torch_onnx_legacy.capture.isolation.patching import ONE_AT_A_TIME, replace_body
from torch_onnx_legacy.capture.isolation.write_journal import WriteJournal
from torch_onnx_legacy.options.settings import TrainingMode
from torch_onnx_legacy.signature.structure import Structure, flatten


def run_eager(model: Any, leaves: Sequence[Any], structure: Structure, training: TrainingMode, seed: int) -> list[Any]:
    """The model's flattened results, on the host."""
    state, thread = ModelState(training), threading.get_ident()

    def adopt(module: torch.nn.Module, _: Any) -> None:
        if threading.get_ident() == thread:  # A module that a function reaches only by calling it.
            state.adopt(module, type(module).__name__)

    def uncompiled(original: Any, function: Any = None, **options: Any) -> Any:
        return function if function is not None and threading.get_ident() == thread else original(function, **options)

    with ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        undo.callback(state.restore)
        undo.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(adopt))
        # The fused path of nn.Transformer zeroes padded positions, which the layers themselves do not.
        replace_body(undo, torch.backends.mha.get_fastpath_enabled, lambda on: threading.get_ident() != thread and on())
        # `torch.cond` compiles its branches, and Dynamo gives up on them for good once it has met the journal.
        replace_body(undo, torch.compile, uncompiled)
        args, kwargs = structure.fill(x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves)
        with without_effects(seed):
            state.adopt_model(model)
            results = flatten(model(*args, **kwargs))[0]
            # Copies, since a result may be a buffer that is about to be put back.
            return [x.detach().cpu().clone() if isinstance(x, torch.Tensor) else x for x in results]


class _EagerJournal(WriteJournal):
    """Lets `torch.cond` and its like run. Their functions may write only to what they have made."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextlib.contextmanager
def without_effects(seed: int) -> Iterator[None]:
    """Seeds torch's generators, and afterwards puts back their state and every tensor that was written."""
    journal = _EagerJournal()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices), torch.no_grad():
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in devices)):
            generator.manual_seed(seed)
        try:
            with journal:
                yield
        finally:
            journal.undo()
