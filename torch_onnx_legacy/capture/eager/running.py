"""One eager call of a model, as an export sees it, after which the model, its inputs and torch are as they were."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.common_patches import DATA, announce_export, patch_data
from torch_onnx_legacy.capture.isolation.model_state import ModelState
from torch_onnx_legacy.capture.isolation.patching import ONE_AT_A_TIME, allow_more_frames, replace_body
from torch_onnx_legacy.capture.isolation.quiet import quietly
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import Blanks
from torch_onnx_legacy.capture.isolation.write_journal import WriteJournal
from torch_onnx_legacy.capture.transforms import needs_grad_mode, patch_functional_call, unfuse_flex_attention
from torch_onnx_legacy.signature.structure import Structure, flatten

Around = Callable[[Any, Any, Callable[[], Any]], Any]
"""(operator, args, compute): is called for each operator, and returns what `compute` gives."""
_UNINITIALIZED = ("aten::empty", "aten::new_empty", "aten::resize")


def run_eager(
    model: Any,
    leaves: Sequence[Any],
    structure: Structure,
    state: ModelState,
    is_export: bool = False,
    patch: Callable[[contextlib.ExitStack], None] = lambda undo: None,
    **settings: Any,
) -> list[Any]:
    """The model's flattened results, on the host. `settings` are those of `without_effects`.

    With `is_export`, the model sees that it is being exported, although nothing is recorded. `patch` may change
    more for the time of the call. Gradients are off, unless the model fails without them.
    """
    run = functools.partial(_run, model, leaves, structure, state, is_export, patch, settings)
    try:
        return run(False)
    except RuntimeError as error:
        if not needs_grad_mode(error):
            raise
    return run(True)


def _run(
    model: Any,
    leaves: Sequence[Any],
    structure: Structure,
    state: ModelState,
    is_export: bool,
    patch: Callable[[contextlib.ExitStack], None],
    settings: dict[str, Any],
    has_gradients: bool,
) -> list[Any]:
    thread = threading.get_ident()

    def adopt(module: torch.nn.Module, _: Any) -> None:
        if threading.get_ident() == thread:  # A module that a function reaches only by calling it.
            state.adopt(module, type(module).__name__)

    def uncompiled(original: Any, function: Any = None, **options: Any) -> Any:
        return function if function is not None and threading.get_ident() == thread else original(function, **options)

    def assign_data(journal: WriteJournal, x: torch.Tensor, value: torch.Tensor) -> None:
        if threading.get_ident() == thread:
            journal.save_data(x)
        DATA.__set__(x, value)

    with ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        undo.callback(state.restore)
        allow_more_frames(undo)
        quietly(undo)
        undo.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(adopt))
        patch(undo)
        if unfuse_flex_attention(undo):
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        patch_functional_call(undo, lambda: threading.get_ident() == thread, state.adopt_template)
        if is_export:
            announce_export(undo, lambda: threading.get_ident() == thread)
            undo.enter_context(torch.jit.optimized_execution(False))  # Optimizing a script takes longer than this run.
        # `torch.cond` compiles its branches, and Dynamo gives up on them for good once it has met the journal.
        replace_body(undo, torch.compile, uncompiled)
        args, kwargs = structure.fill(_own(x, has_gradients) if isinstance(x, torch.Tensor) else x for x in leaves)
        with without_effects(**settings) as journal:
            journal.watch_untraced_writes(undo)
            if (blanks := settings.get("blanks")) is not None:
                blanks.watch_reads(undo)
            patch_data(undo, lambda _: False, functools.partial(assign_data, journal))
            state.adopt_model(model)
            with torch.set_grad_enabled(has_gradients):
                results = flatten(model(*args, **kwargs))[0]
            # Copies, since a result may be a buffer that is about to be put back.
            return [x.detach().cpu().clone() if isinstance(x, torch.Tensor) else x for x in results]


def is_slice(x: Any) -> bool:
    """Whether `as_strided` or `is_contiguous` could tell `x` from a copy of it."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return False
    return bool(x.storage_offset()) or x.stride() != x.detach().clone().stride()


def _own(x: torch.Tensor, needs_grad: bool) -> torch.Tensor:
    own = x.detach() if is_slice(x) else x.detach().clone()  # The journal undoes writes to a slice.
    return own.requires_grad_() if x.requires_grad and needs_grad else own


class _EagerJournal(WriteJournal):
    """Lets `torch.cond` and its like run. Their functions may write only to what they have made."""

    supports_higher_order_operators = True

    def __init__(self, blanks: Blanks | None, around: Around | None) -> None:
        super().__init__(blanks)
        self._around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            return func(*args, **(kwargs or {}))
        compute = functools.partial(super().__torch_dispatch__, func, types, args, kwargs)
        return compute() if self._around is None else self._around(func, args, compute)

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Uninitialized memory holds zeros, as it does in the file."""
        name = _uninitialized(func)
        kept = args[0].numel() if name.startswith("aten::resize") else 0
        result = super()._compute(func, args, kwargs)
        if name and result.layout == torch.strided:
            with contextlib.suppress(RuntimeError):  # Some dtypes cannot be filled.
                (result.view(-1)[kept:] if kept else result).zero_()
        return result


@functools.cache
def _uninitialized(func: Any) -> str:
    return func._schema.name if func._schema.name.startswith(_UNINITIALIZED) else ""


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


@contextlib.contextmanager
def without_effects(
    seed: int | None = None, blanks: Blanks | None = None, around: Around | None = None
) -> Iterator[WriteJournal]:
    """Afterwards puts back torch's generators and every tensor that was written. `blanks` skips large products."""
    journal, generators = _EagerJournal(blanks, around), default_generators()
    with releases.outside_fake_mode(), torch.random.fork_rng(range(len(generators) - 1)), torch.no_grad():
        if seed is not None:
            for generator in generators:
                generator.manual_seed(seed)
        try:
            with journal:
                yield journal
        finally:
            journal.undo()
