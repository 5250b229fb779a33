"""TorchScript's entry points under the names that every supported release keeps, without their deprecation warnings."""

import warnings

import torch

from tests.harness import assert_matches_eager


def _quiet(function):
    def call(*args, **kwargs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*args, **kwargs)

    return call


script = _quiet(torch.jit._script.script)
trace = _quiet(torch.jit._trace.trace)
freeze = _quiet(torch.jit._freeze.freeze)
load = _quiet(torch.jit._serialization.load)


def assert_script_matches(model, args, *others, **options):
    return assert_matches_eager(script(model), args, *others, **options)


def all_op_types(proto):
    """The operators of the graph and of its subgraphs."""
    graph = getattr(proto, "graph", proto)
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return [node.op_type for node in graph.node] + [op for subgraph in inner for op in all_op_types(subgraph)]
