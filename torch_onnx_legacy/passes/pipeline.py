"""The clean-ups, in order."""

from torch_onnx_legacy import ir
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.passes.dead_nodes import remove_dead_nodes
from torch_onnx_legacy.passes.fold_batch_norm import fold_batch_norm
from torch_onnx_legacy.passes.fold_weights import fold_weights

_FOLDING = (fold_weights, remove_dead_nodes, fold_batch_norm)


def clean_up(graph: ir.Graph, options: Options) -> None:
    if options.do_constant_folding and not options.weights_are_inputs:
        for rewrite in _FOLDING:
            rewrite(graph)
