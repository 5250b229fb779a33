"""One call of a model under `torch.export`, after which the model and torch are as they were."""

import contextlib
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_onnx_legacy.capture.export_guards import Guards
from torch_onnx_legacy.capture.export_patches import patch_for_export
from torch_onnx_legacy.capture.export_program import blank_results, input_for, read_program
from torch_onnx_legacy.capture.export_shapes import loosen_shape_rules
from torch_onnx_legacy.capture.fx_examples import Examples
from torch_onnx_legacy.capture.model_state import ModelState, reachable_modules
from torch_onnx_legacy.capture.recorder import in_tracing_thread
from torch_onnx_legacy.capture.trace import ONE_AT_A_TIME, Trace
from torch_onnx_legacy.errors import CaptureError, ExportError, FrozenValueError
from torch_onnx_legacy.interface import Axis, Place
from torch_onnx_legacy.options import TrainingMode
from torch_onnx_legacy.source.graph import Stored
from torch_onnx_legacy.source.location import failing_line
from torch_onnx_legacy.structure import Structure, flatten

_running = threading.local()


class _FlatModel(nn.Module):
    """The model as `torch.export` likes it: a module that takes and returns plain tuples."""

    def __init__(self, model: Any, leaves: Sequence[Any], structure: Structure, positions: list[int], guards: Guards):
        super().__init__()
        roots: dict[int, nn.Module] = {}
        inner: set[int] = set()
        for _, module in reachable_modules(model):
            if id(module) not in inner:
                roots[id(module)] = module
                inner.update(map(id, module.modules()))
        self.roots = nn.ModuleList(roots.values())
        result_structures: list[Structure] = []

        # A closure, since `torch.export` searches a module's attributes for tensors and copies its containers.
        def call(inputs: Sequence[Any]) -> tuple[Any, ...]:
            given = dict(zip(positions, inputs))
            given.update({i: given[i].item() for i in positions if isinstance(leaves[i], float)})
            guards.enter(given)
            args, kwargs = structure.fill(given.get(position, leaf) for position, leaf in enumerate(leaves))
            # Export may hand out a stand-in for a module, by which it follows the module's path.
            called = self.roots[0] if isinstance(model, nn.Module) else model
            results, result_structure = flatten(called(*args, **kwargs))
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
    training: TrainingMode,
    guards: Guards,
) -> Trace:
    """Python numbers at the positions `numbers` become inputs; the model gets the others as they are."""
    if in_tracing_thread() or getattr(_running, "is_active", False):
        raise CaptureError("export() was called by a model that is itself being exported.")
    positions = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf) or i in numbers]
    state, fakes = ModelState(training), FakeTensorMode()
    with ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        _running.is_active = True
        undo.callback(setattr, _running, "is_active", False)
        undo.callback(state.restore)
        undo.enter_context(torch.no_grad())
        undo.enter_context(torch.random.fork_rng([]))
        stored = state.adopt_model(model)
        flat = _FlatModel(model, leaves, structure, positions, guards)
        known = _give_a_device(flat, stored, fakes)
        paths = {name: state.paths.get(id(module)) for name, module in flat.named_modules(remove_duplicate=False)}
        inputs = tuple(_example(leaves[position]) for position in positions)
        shapes = tuple(_shapes(position, leaves[position], guards.declared) for position in positions)
        patch_for_export(undo)
        guards.watch(undo)
        loosen_shape_rules(undo, guards)
        try:
            program = torch.export.export(flat, inputs, dynamic_shapes=(shapes,) if inputs else None, strict=False)
        except ExportError:
            raise
        except Exception as error:
            raise _as_capture_error(error) from error
    variables = [input_for(leaves[position]) for position in positions]
    autocasts = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    graph = read_program(program, variables, known, Examples(), paths.get, autocasts)
    graph.inputs = variables
    return Trace(graph, positions, blank_results(graph), flat.result_structure())


def _on_the_host(tensor: torch.Tensor, fakes: FakeTensorMode) -> torch.Tensor:
    with fakes:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


def _give_a_device(root: nn.Module, stored: Sequence[Stored], fakes: FakeTensorMode) -> dict[int, Stored]:
    """Meta tensors mix with no others, so fake ones stand in. Returns `stored` by the ids that export will see."""
    stand_ins = {id(found.tensor): _on_the_host(found.tensor, fakes) for found in stored if found.tensor.is_meta}
    for module in root.modules() if stand_ins else ():
        for table in (module._parameters, module._buffers, vars(module)):
            table.update({name: stand_ins[id(value)] for name, value in table.items() if id(value) in stand_ins})
    return {id(stand_ins.get(id(found.tensor), found.tensor)): found for found in stored}


def _example(leaf: Any) -> Any:
    if isinstance(leaf, float):  # Only a tensor can bring in a float that varies.
        return torch.tensor(leaf, dtype=torch.float64, device="cpu")
    if not torch.is_tensor(leaf):
        return leaf
    # A tensor of its own, since export marks it, and takes one that is passed twice for one input.
    return torch.empty_like(leaf, device="cpu" if leaf.is_meta else leaf.device, requires_grad=False)


def _shapes(position: int, leaf: Any, axes: Mapping[Place, Axis]) -> Any:
    """Export is left to fix what it must. `Guards` then tells what it did, and where."""
    if not torch.is_tensor(leaf):
        return torch.export.Dim.AUTO if isinstance(leaf, int) else None
    return {axis: torch.export.Dim.AUTO for axis in range(leaf.dim()) if (position, axis) in axes}


def _as_capture_error(error: Exception) -> CaptureError:
    if type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        return FrozenValueError(
            f"Python code needs a tensor's values, which torch.export does not have.{failing_line(error)}\n"
            "  Use torch.where or torch.cond for a branch, or state what always holds with torch._check. "
            'If the value is the same for all your inputs, pass capture="trace" and allow_frozen_values=True.'
        )
    if "__obj_flatten__" in str(error):
        return CaptureError('torch.export cannot take eagerly quantized modules. Export them with capture="trace".')
    return CaptureError(
        f"torch.export could not run the model on the example arguments.{failing_line(error)}\n"
        f"  {type(error).__name__}: {error}"
    )
