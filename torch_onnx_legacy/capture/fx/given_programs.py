"""Captures an `ExportedProgram` that the user passes as the model, with the dynamic axes that it was exported with."""

import warnings
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_onnx_legacy.capture import PROGRAM
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.fx.example_sizes import SYMBOLIC, Examples
from torch_onnx_legacy.capture.fx.program_reader import blank_results, input_for, read_program, user_inputs
from torch_onnx_legacy.errors import CaptureError, InvalidArgumentError
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Interface
from torch_onnx_legacy.signature.structure import flatten
from torch_onnx_legacy.source.dead_code import remove_dead_code
from torch_onnx_legacy.source.graph import Stored, Var
from torch_onnx_legacy.source.mutation import resolve_mutation


def as_module(program: Any, args: Any, kwargs: Any) -> tuple[torch.nn.Module, Any, Any]:
    """What runs the program eagerly, and the example, which is the program's own unless one is given."""
    if type(args) is tuple and not args and not kwargs and program.example_inputs is not None:
        args, kwargs = program.example_inputs
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of its own get_attr nodes.
        module = program.module()
    vars(module)[PROGRAM] = program
    return module, args, kwargs


def capture_program(program: Any, example: Arguments, interface: Interface) -> Captured:
    """The program's pure source graph. Its dynamic axes join those of `interface`."""
    fakes, places = user_inputs(program), _positions(program, example)
    variables: dict[int, Var] = {}
    labels: dict[Any, str] = {}
    declared = interface.declared()
    for fake, position in zip(fakes, places):
        if position is not None:
            _require_fit(example.names[position], example.leaves[position], fake)
            if isinstance(fake, (torch.Tensor, *SYMBOLIC)):
                variables[position] = input_for(example.leaves[position])
    sizes: dict[tuple[int, int], Any] = {
        (position, axis): size
        for fake, position in zip(fakes, places)
        if position is not None and torch.is_tensor(fake)
        for axis, size in enumerate(fake.shape)
    }
    for (position, axis), size in sorted(sizes.items(), key=lambda item: item[0] not in declared):
        if _varies(size):
            labels[size.node.expr] = interface.make_dynamic(position, axis, labels.get(size.node.expr))
        elif (position, axis) in declared and not declared[position, axis].is_optional:
            raise CaptureError(
                f"The exported program has specialized {interface.describe((position, axis))} to {size}. "
                "Pass the model itself, or give torch.export.export a Dim for that axis."
            )
        else:
            interface.make_static([(position, axis)])
    args = [variables.get(position, fake) if position is not None else fake for fake, position in zip(fakes, places)]
    graph, _ = read_program(program, args, _tensors(program), Examples())
    positions = sorted(variables)
    graph.inputs = [variables[position] for position in positions]
    # Results nest as our own `flatten` has it, whose order need not be torch's.
    blanks = [blank if torch.is_tensor(blank) else torch.empty((), device="meta") for blank in blank_results(graph)]
    outputs = {id(blank): output for blank, output in zip(blanks, graph.outputs)}
    nest = [blank if isinstance(output, Var) else output for blank, output in zip(blanks, graph.outputs)]
    results, structure = flatten(pytree.tree_unflatten(nest, program.call_spec.out_spec))
    graph.outputs = [outputs.get(id(result), result) for result in results]
    resolve_mutation(graph)
    remove_dead_code(graph)
    return Captured(graph, positions, results, structure)


def _varies(size: Any) -> bool:
    return isinstance(size, SYMBOLIC) and bool(size.node.expr.free_symbols)


class _Number:
    """Stands for the leaf at a position, since equal numbers may be one object."""


def _positions(program: Any, example: Arguments) -> list[int | None]:
    """For each of the program's flattened arguments, its position among the example's leaves."""
    marks = [leaf.detach() if torch.is_tensor(leaf) else _Number() for leaf in example.leaves]
    args, kwargs = example.structure.fill(marks)
    spec = program.call_spec.in_spec
    count, keywords = spec.child(0).num_children, spec.child(1).context
    # Either side may have passed by keyword what the other passed by position.
    names = program.module_call_graph[0].signature.forward_arg_names or [*range(count), *keywords]
    given = {**dict(zip(names, args)), **kwargs}
    try:
        if len(args) + len(kwargs) != len(names):
            raise ValueError(f"{len(args) + len(kwargs)} arguments were given")
        ordered = tuple(given[name] for name in names[:count]), {name: given[name] for name in keywords}
        flat = spec.flatten_up_to(ordered)
    except (KeyError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"The exported program takes {names}, which args do not fit: {error}") from error
    positions = {id(mark): position for position, mark in enumerate(marks)}
    for leaf, fake in zip(flat, user_inputs(program)):
        if id(leaf) not in positions and (isinstance(fake, (torch.Tensor, *SYMBOLIC)) or leaf != fake):
            raise InvalidArgumentError(f"The exported program was made for other arguments, and cannot take {leaf!r}.")
    return [positions.get(id(leaf)) for leaf in flat]


def _require_fit(name: str, leaf: Any, fake: Any) -> None:
    if torch.is_tensor(fake):
        sizes = ["?" if _varies(size) else int(size) for size in fake.shape]
        fits = torch.is_tensor(leaf) and leaf.dtype == fake.dtype and leaf.dim() == len(sizes)
        fits, wanted = fits and all(size in ("?", own) for size, own in zip(sizes, leaf.shape)), f"{fake.dtype}{sizes}"
    else:
        fits, wanted = not torch.is_tensor(leaf) and (_varies(fake) or leaf == fake), repr(fake)
    if not fits:
        given = f"{leaf.dtype}{list(leaf.shape)}" if torch.is_tensor(leaf) else repr(leaf)
        raise InvalidArgumentError(f"The exported program takes {wanted} for {name!r}, but the example has {given}.")


def _tensors(program: Any) -> list[tuple[torch.Tensor, Stored]]:
    buffers = set(program.graph_signature.buffers)
    return [
        (tensor, Stored(tensor, name, name in program.state_dict, name in buffers))
        for name, tensor in (*program.state_dict.items(), *program.constants.items())
        if torch.is_tensor(tensor)
    ]
