"""Runs the model once under `torch.export` with all patches installed, and then restores the model and torch."""

import contextlib
import functools
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_onnx_legacy.capture.bytecode import call_model
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.fx.autograd_functions import keep_functions
from torch_onnx_legacy.capture.fx.below_transforms import record_below_transforms
from torch_onnx_legacy.capture.fx.example_sizes import Examples
from torch_onnx_legacy.capture.fx.export_patches import patch_for_export, unrecorded
from torch_onnx_legacy.capture.fx.guards import Guards
from torch_onnx_legacy.capture.fx.origins import Origins
from torch_onnx_legacy.capture.fx.program_reader import blank_results, input_for, read_program, with_weights_as_inputs
from torch_onnx_legacy.capture.fx.python_patches import patch_python, shadow_isinstance
from torch_onnx_legacy.capture.fx.shape_rules import loosen_shape_rules
from torch_onnx_legacy.capture.fx.silencing import silence
from torch_onnx_legacy.capture.fx.size_patches import watch_sizes
from torch_onnx_legacy.capture.isolation.model_state import ModelState, reachable_modules
from torch_onnx_legacy.capture.isolation.patching import ONE_AT_A_TIME
from torch_onnx_legacy.capture.isolation.quiet import quietly
from torch_onnx_legacy.capture.isolation.write_journal import WriteJournal
from torch_onnx_legacy.capture.recording.recorder import in_tracing_thread, number_tensor
from torch_onnx_legacy.capture.transforms import patch_functional_call
from torch_onnx_legacy.errors import CaptureError, ExportError, FrozenValueError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.interface import Place
from torch_onnx_legacy.signature.structure import Structure, flatten
from torch_onnx_legacy.source.graph import Stored
from torch_onnx_legacy.source.location import failing_line

_running = threading.local()
_EAGERLY_QUANTIZED = 'torch.export cannot take eagerly quantized modules. Export them with capture="trace".'


class _FlatModel(nn.Module):
    """The model as `torch.export` likes it: a module that takes and returns plain tuples."""

    def __init__(self, model: Any, leaves: Sequence[Any], structure: Structure, positions: list[int], guards: Guards):
        super().__init__()
        self.roots = nn.ModuleList()
        inner: set[int] = set()
        for _, module in reachable_modules(model):
            if id(module) not in inner:
                self.roots.append(module)
                inner.update(map(id, module.modules()))
        result_structures: list[Structure] = []

        # A closure, since `torch.export` searches a module's attributes for tensors and copies its containers.
        def call(inputs: Sequence[Any]) -> tuple[Any, ...]:
            given = dict(zip(positions, inputs))
            given.update({i: given[i].item() for i in positions if isinstance(leaves[i], (float, bool))})
            guards.enter(given)
            args, kwargs = structure.fill(given.get(position, leaf) for position, leaf in enumerate(leaves))
            results, result_structure = flatten(call_model(model, args, kwargs))
            result_structures.append(result_structure)
            return tuple(results)

        self.call, self.result_structure = call, result_structures.pop

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return self.call(inputs)


def run_export(
    model: Any,
    leaves: Sequence[Any],
    structure: Structure,
    numbers: Collection[int],
    options: Options,
    guards: Guards,
    other_sizes: Mapping[Place, int],
) -> Captured:
    """Python numbers at the positions `numbers` become inputs; the model gets the others as they are.

    The model sees `other_sizes` in place of the example's.
    """
    if in_tracing_thread() or getattr(_running, "is_active", False):
        raise CaptureError("export() was called by a model that is itself being exported.")
    if any(getattr(leaf, "is_quantized", False) for leaf in leaves):
        raise CaptureError(_EAGERLY_QUANTIZED)
    for path, module in reachable_modules(model):
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(f'torch.export cannot take {path!r}, which is TorchScript. Pass capture="trace".')
    positions = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf) or i in numbers]
    inputs = tuple(_example(position, leaves[position], other_sizes) for position in positions)
    for position, x in zip(positions, inputs) if options.has_transforms else ():
        if getattr(leaves[position], "requires_grad", False):
            x.requires_grad_()
    shapes = tuple(_shapes(position, leaves[position], guards.declared) for position in positions)
    state, autocasts = ModelState(options.training), any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    with ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        _running.is_active = True
        undo.callback(setattr, _running, "is_active", False)
        undo.enter_context(torch.set_grad_enabled(options.needs_grad_mode))
        undo.enter_context(torch.random.fork_rng([]))
        stored = _adopt(undo, state, model)
        flat = _FlatModel(model, leaves, structure, positions, guards)
        patch_for_export(undo, options.has_transforms)
        if options.has_transforms:
            record_below_transforms(undo, bool(guards.declared))
        patch_python(undo)
        quietly(undo)
        for function in {type(module).forward for module in flat.roots.modules()} | {model}:
            shadow_isinstance(undo, function)
        keep_functions(undo, guards, options)
        watch_sizes(undo, guards)
        loosen_shape_rules(undo, guards)
        try:
            program = torch.export.export(flat, inputs, dynamic_shapes=(shapes,) if inputs else None, strict=False)
        except ExportError:
            raise
        except Exception as error:
            raise _as_capture_error(error) from error
    if options.has_transforms:
        guards.note_merged_sizes()
    if options.decompositions or any(is_traceable_wrapper_subclass(tensor) for tensor, _ in stored):
        program = _decomposed(program, options.decompositions or {})  # This also takes torchao's tensors apart.
    variables, examples = [input_for(leaves[position]) for position in positions], Examples()
    if other_sizes:
        examples.start_guessing()
    graph, operands = read_program(program, variables, stored, examples, autocasts)
    graph.inputs = variables
    as_fx = functools.partial(with_weights_as_inputs, program, graph, operands)
    return Captured(graph, positions, blank_results(graph), flat.result_structure(), as_fx)


def _decomposed(program: Any, table: Mapping[Any, Any]) -> Any:
    with ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        silence(undo)
        try:
            return program.run_decompositions(table if hasattr(table, "materialize") else dict(table))
        except Exception as error:
            where = failing_line(error)
            raise CaptureError(f"The decomposition_table failed.{where}\n  {type(error).__name__}: {error}") from error


def _adopt(undo: contextlib.ExitStack, state: ModelState, model: Any) -> list[tuple[torch.Tensor, Stored]]:
    """Put the model in the export's mode until `undo` closes. Returns its tensors, each with what the file holds."""
    journal, found = WriteJournal(), list[tuple[torch.Tensor, Stored]]()

    def take_in(adopt: Any, *args: Any) -> None:
        with journal:
            found.extend(journal.preserve(lambda: adopt(*args)))

    def adopt_called(module: nn.Module) -> None:
        """For a module that a function reaches only by calling it."""
        is_dynamos = isinstance(module, torch.fx.GraphModule) and not module.state_dict()
        is_ours = any(isinstance(x, _FlatModel) for x in (module, *module.children()))  # Export wraps it once more.
        if not (is_dynamos or is_ours):
            with unrecorded(), temporarily_clear_interpreter_stack():
                take_in(state.adopt, module, type(module).__name__)

    def adopt_template(module: nn.Module) -> None:
        with unrecorded(), temporarily_clear_interpreter_stack():
            take_in(state.adopt_template, module)

    thread = threading.get_ident()
    patch_functional_call(undo, lambda: threading.get_ident() == thread, adopt_template)
    undo.callback(state.restore)
    undo.callback(journal.undo)
    take_in(state.adopt_model, model)
    Origins(state.paths, adopt_called).watch(undo)
    return found


def _example(position: int, leaf: Any, other_sizes: Mapping[Place, int]) -> Any:
    if isinstance(leaf, (float, bool)):  # Only a tensor can bring in one that varies.
        return number_tensor(leaf)
    if not torch.is_tensor(leaf):
        return leaf
    # A tensor of its own, since export marks it, and takes one that is passed twice for one input.
    sizes = [other_sizes.get((position, axis), size) for axis, size in enumerate(leaf.shape)]
    return torch.empty_like(leaf) if sizes == list(leaf.shape) else leaf.new_empty(sizes)


def _shapes(position: int, leaf: Any, places: Collection[Place]) -> Any:
    """Export is left to fix what it must. `Guards` then tells what it did, and where."""
    if not torch.is_tensor(leaf):
        return torch.export.Dim.AUTO if type(leaf) is int else None
    return {axis: torch.export.Dim.AUTO for axis in range(leaf.dim()) if (position, axis) in places}


def _as_capture_error(error: Exception) -> CaptureError:
    text = str(error)
    if "__obj_flatten__" in text or "quantize_per_" in text or "torch.quint8" in text:
        return CaptureError(_EAGERLY_QUANTIZED)
    if type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        return FrozenValueError(
            f"Python code needs a tensor's values, which torch.export does not have.{failing_line(error)}\n"
            "  Use torch.where or torch.cond for a branch, or state what always holds with torch._check. "
            'If the value is the same for all your inputs, pass capture="trace" and allow_frozen_values=True.'
        )
    return CaptureError(
        f"torch.export could not run the model on the example arguments.{failing_line(error)}\n"
        f"  {type(error).__name__}: {text}"
    )
