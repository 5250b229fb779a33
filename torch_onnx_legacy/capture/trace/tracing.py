"""Runs the model once under PyTorch's tracer with all patches installed, and then restores the model and torch."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path
from traceback import extract_tb
from typing import Any

import torch

from torch_onnx_legacy.capture.builtin_numbers import keep_numbers
from torch_onnx_legacy.capture.bytecode import call_model
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.isolation.model_state import ModelState, reachable_modules
from torch_onnx_legacy.capture.isolation.patching import ONE_AT_A_TIME, allow_more_frames, shadow_builtins
from torch_onnx_legacy.capture.isolation.quiet import quietly
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import Blanks
from torch_onnx_legacy.capture.isolation.threads import run_in_fresh_thread
from torch_onnx_legacy.capture.isolation.write_journal import WriteJournal
from torch_onnx_legacy.capture.quantized import PackedParameters
from torch_onnx_legacy.capture.recording.recorder import Recorder, in_tracing_thread, number_tensor
from torch_onnx_legacy.capture.recording.seeded_draws import SeededDraws
from torch_onnx_legacy.capture.routing.plans import ROUTES
from torch_onnx_legacy.capture.trace.autograd_functions import patch_functions
from torch_onnx_legacy.capture.trace.direct_calls import record_directly
from torch_onnx_legacy.capture.trace.module_patches import patch_torch
from torch_onnx_legacy.capture.trace.number_methods import BUILTINS, add_number_methods, traced_result
from torch_onnx_legacy.capture.trace.operator_calls import patch_operator_calls
from torch_onnx_legacy.capture.trace.script_calls import interpret_scripts
from torch_onnx_legacy.capture.trace.tensor_patches import patch_tensors
from torch_onnx_legacy.capture.trace.value_reads import record_reads
from torch_onnx_legacy.capture.transforms import UsesTransforms, stops_the_tracer
from torch_onnx_legacy.errors import CaptureError, ExportError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.structure import Structure, WholeList, flatten
from torch_onnx_legacy.source.foresight import Foresee
from torch_onnx_legacy.source.graph import Var, hint_of
from torch_onnx_legacy.source.location import failing_line


class _Finished(Exception):
    """Leaves the tracer before its own clean-ups, which cost time and whose result is not used."""


def trace(
    model: Any,
    leaves: Sequence[Any],
    structure: Structure,
    traced_numbers: Collection[int],
    options: Options,
    foresee: Foresee,
    state: ModelState,
    blanks: Blanks | None,
) -> Captured:
    """Trace `model` on the `(args, kwargs)` that `structure` makes of `leaves`.

    Python numbers at the positions `traced_numbers` become inputs; the model gets the others as they are. With
    `blanks`, heavy arithmetic is skipped.
    """
    if in_tracing_thread():
        raise CaptureError("export() was called by a model that is itself being exported.")
    journal, packed = WriteJournal(blanks), PackedParameters(reachable_modules(model))
    traces: list[Captured] = []

    def forward() -> None:
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) or i in traced_numbers]
        recorder = Recorder(state, journal, packed.read, lambda graph: foresee(graph, positions))
        inputs = list(leaves)
        for position in positions:
            inputs[position] = _add_input(recorder, leaves[position])
        with recorder.paused():
            journal.on_draw = (draws := SeededDraws(recorder.reader)).run
        with journal:
            recorder.adopt(lambda: state.adopt_model(model))
            args, kwargs = structure.fill(inputs)
            result = call_model(model, args, kwargs)
        with recorder.paused():
            results, result_structure = flatten(result)
        graph = recorder.reader.graph
        graph.outputs = [recorder.arg(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in results]
        for index, leaf in enumerate(results):
            if isinstance(leaf, WholeList):
                graph.outputs[index], results[index] = leaf.content.var, leaf.content.sample
        recorder.finish()
        if blanks is not None and blanks.is_final:
            blanks.write_out(results)
        traces.append(
            Captured(graph, positions, results, result_structure, seeded=draws.found, may_write=journal.has_entries)
        )
        raise _Finished

    def work() -> None:
        try:
            torch._C._create_graph_by_tracing(forward, (), lambda _: "", False, False, packed.holder())  # type: ignore[attr-defined]
        except _Finished:
            pass
        finally:
            journal.on_read = journal.on_operator = journal.on_draw = journal.on_convolution = None
            journal.undo()

    with ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        undo.callback(state.restore)
        undo.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0))
        )
        allow_more_frames(undo)
        patch_torch(undo)
        patch_functions(undo, options.keeps_functions)
        journal.watch_untraced_writes(undo)
        record_directly(undo)  # It stands in for PyTorch's own methods, which the next patches wrap.
        patch_tensors(undo)
        record_reads(undo)
        if blanks is not None:
            blanks.watch_reads(undo)
        if (routes := ROUTES.get()) is not None:
            from torch_onnx_legacy.capture.routing.routes import patch_routes

            patch_routes(undo, routes)
        add_number_methods(undo)
        shadow_builtins(undo, model, BUILTINS)
        keep_numbers(undo, traced_result, BUILTINS)
        quietly(undo)
        patch_operator_calls(undo)
        interpret_scripts(undo)
        try:
            run_in_fresh_thread(work, interrupt=lambda: setattr(journal, "interrupted", True))
        except ExportError:
            raise
        except Exception as error:
            if stops_the_tracer(error):
                raise UsesTransforms from None
            raise CaptureError(_describe(error)) from error
    return traces.pop()


def _add_input(recorder: Recorder, leaf: Any) -> torch.Tensor:
    with recorder.paused():
        if isinstance(leaf, torch.Tensor):
            # A copy, since the model may write to it, and one tensor may be passed for two arguments.
            tensor = leaf.detach().clone()
            var = Var(hint_of(tensor))
            recorder.reader.from_inputs.add(var)
        else:
            tensor, var = number_tensor(leaf), Var(number=leaf)
    recorder.reader.graph.inputs.append(var)
    return recorder.represent(tensor, var)


def _describe(error: Exception) -> str:
    where = failing_line(error)
    if "Cannot insert a Tensor that requires grad as a constant" in str(error):
        return (
            f"The model uses a tensor that requires grad and belongs to none of its modules.{where}\n"
            "  Register it as a parameter of the model, or detach it."
        )
    if any(Path(frame.filename).parent.name == "_higher_order_ops" for frame in extract_tb(error.__traceback__)):
        return f'The tracer cannot record torch.cond, while_loop or scan.{where}\n  Pass capture="export".'
    return f"The model raised an error on the example arguments.{where}\n  {type(error).__name__}: {error}"
