"""Reads an `ExportedProgram` into a source graph: its placeholders become inputs and weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_onnx_legacy.capture.fx.example_sizes import Examples
from torch_onnx_legacy.capture.fx.higher_order_ops import READERS
from torch_onnx_legacy.capture.fx.reader import FxReader
from torch_onnx_legacy.errors import CaptureError
from torch_onnx_legacy.source.graph import Graph, Stored, Var, hint_of


def user_inputs(program: Any) -> list[Any]:
    """The fake tensors and the numbers that stood for the flattened arguments."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        spec.arg.value if hasattr(spec.arg, "value") else node.meta.get("val")
        for node, spec in zip(placeholders, program.graph_signature.input_specs)
        if spec.kind.name == "USER_INPUT"
    ]


def input_for(leaf: Any) -> Var:
    # The layout of a copy, which is dense, as the trace has it.
    return Var(hint_of(torch.empty_like(leaf, device="meta"))) if torch.is_tensor(leaf) else Var(number=leaf)


def read_program(
    program: Any,
    args: Sequence[Any],
    known: Sequence[tuple[torch.Tensor, Stored]],
    examples: Examples,
    autocasts: bool = False,
) -> tuple[Graph, list[Any]]:
    """The graph, whose inputs are yet to be named, and what stands for each placeholder: `args` for the arguments.

    `known` has the model's tensors in their order, each with what the graph is to store for it.
    """
    reader = FxReader(examples, READERS)
    reader.autocasts = autocasts
    for fake, arg in zip(user_inputs(program), args):
        if isinstance(arg, Var):
            for symbolic, value in zip(fake.shape, arg.hint.sizes) if arg.hint else [(fake, arg.number)]:
                examples.note(symbolic, value)
    stored: dict[Any, Var] = {}
    for tensor, found in known:
        if _identity(tensor) not in stored:
            stored[_identity(tensor)] = reader.store(found)
    given, operands = iter(args), []
    for spec in program.graph_signature.input_specs:
        if spec.kind.name in ("USER_INPUT", "TOKEN"):
            operands.append(next(given) if spec.kind.name == "USER_INPUT" else None)
            continue
        tensor = program.state_dict.get(spec.target, program.constants.get(spec.target))
        if isinstance(getattr(tensor, "real_obj", tensor), torch.Generator):  # Lowering refuses it, with its line.
            operands.append(tensor)
            continue
        if not torch.is_tensor(tensor):
            raise CaptureError(
                f"The model holds {spec.target!r}, a TorchScript object, as an eagerly quantized module does. "
                'Export it with capture="trace".'
            )
        if (key := _identity(tensor)) not in stored:
            stored[key] = reader.store(Stored(tensor))
        operands.append(stored[key])
    results = zip(reader.read(program.graph_module, operands), program.graph_signature.output_specs)
    reader.graph.outputs = [result for result, spec in results if spec.kind.name == "USER_OUTPUT"]
    return reader.graph, operands


def with_weights_as_inputs(program: Any, graph: Graph, operands: list[Any], names: Sequence[str]) -> Any:
    """The program as an FX module that takes the graph's inputs, and then the stored tensors of these names."""
    copy, stored = torch.fx.Graph(), {found.name: var for var, found in graph.stored.items()}
    held = {name: child for name, child in program.graph_module.named_modules() if name}
    nodes = {var: copy.placeholder(f"input_{index}") for index, var in enumerate(graph.inputs)}
    nodes.update({stored.get(name, Var()): copy.placeholder(f"weight_{index}") for index, name in enumerate(names)})
    known: dict[Any, Any] = {}
    for placeholder, var in zip(program.graph.find_nodes(op="placeholder"), operands):
        if var in graph.stored and var not in nodes:
            held[placeholder.name], nodes[var] = graph.stored[var].tensor, copy.get_attr(placeholder.name)
        known[placeholder] = nodes.get(var)
        if var in graph.inputs and isinstance(var.number, (float, bool)):  # Export was given a tensor for it.
            options = {"dtype": placeholder.meta["val"].dtype}
            known[placeholder] = copy.call_function(torch.ops.aten.scalar_tensor.default, (nodes[var],), options)
    results = zip(copy.graph_copy(program.graph, known), program.graph_signature.output_specs)  # type: ignore[arg-type]
    copy.output(tuple(result for result, spec in results if spec.kind.name == "USER_OUTPUT"))
    return torch.fx.GraphModule(held, copy)


def _identity(tensor: torch.Tensor) -> Any:
    """A key that is equal for tensors over the same memory, such as tied weights or export's aliases of a parameter."""
    if not torch._C._has_storage(tensor) or is_traceable_wrapper_subclass(tensor):
        return id(tensor)
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def blank_results(graph: Graph) -> list[Any]:
    """For each output, a meta tensor of its shape, or 0 for a number."""
    return [x.hint.on_meta() if isinstance(x, Var) and x.hint else 0 for x in graph.outputs]
