"""`export_to_pretty_string`: a model's export as text."""

from typing import Any

from google.protobuf import text_format  # type: ignore[import-untyped]

from torch_onnx_legacy.api.exporting import export


def export_to_pretty_string(
    model: Any, args: Any = (), *, google_printer: bool = False, add_node_names: bool = True, **options: Any
) -> str:
    """Export the model with the `options` of `export`, and return the result as text: a line for each node.

    With `google_printer=True` the text is protobuf's own form of the whole file, weights included, in which
    `add_node_names=False` leaves out the names of the graph's nodes.
    """
    program = export(model, args, None, **options)
    if not google_printer:
        return str(program)
    for node in () if add_node_names else program.model_proto.graph.node:
        node.ClearField("name")
    return text_format.MessageToString(program.model_proto)
