"""Writes a model's protobuf encoding without ever holding its weights' bytes in one message.

The graph without weights is serialized as usual. Each weight's field is framed by hand, in protobuf's own order, so
that the bytes equal those of the whole message.
"""

import collections
import functools
import io
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import onnx

from torch_onnx_legacy import ir
from torch_onnx_legacy.ir import serializing
from torch_onnx_legacy.tensors.weights import Weight, require_values, weight_of

LARGEST_MESSAGE = 2**31 - 1
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # Field numbers in ModelProto, GraphProto and TensorProto.
_SMALL = 1024  # Bytes.
_BATCH, _MOST_QUEUED = 2 << 20, 16 << 20
_ALIGNMENT = 4096  # Lets a runtime map the data file.

Part = bytes | Weight


class Encoding:
    """The pieces of a model's file, and of its data file if `data_name` names one."""

    def __init__(self, model: ir.Model, data_name: str | None = None) -> None:
        require_values((weights := initializers(model)).values())
        self.data_parts: list[Part] = []
        self._data_size = 0
        head, nodes, edges, tail = _sections(model)
        graph: list[Part] = [nodes.SerializeToString()]
        for name, weight in weights.items():
            external = data_name is not None and not _is_read_on_loading(weight)
            tensor = self._external(name, weight, data_name or "") if external else _inline(name, weight)
            graph += tensor
        graph.append(edges.SerializeToString())
        self.parts = [head.SerializeToString(), *_field(_GRAPH, graph), tail.SerializeToString()]
        self.size = byte_count(self.parts)

    def _external(self, name: str, weight: Weight, data_name: str) -> list[Part]:
        gap = -self._data_size % _ALIGNMENT
        tensor = external_header(name, weight, data_name, self._data_size + gap)
        self.data_parts += [bytes(gap), weight]
        self._data_size += gap + weight.byte_count
        return _field(_INITIALIZER, [tensor.SerializeToString()])


def _is_read_on_loading(weight: Weight) -> bool:
    """Whether it may hold sizes or scales, which shape inference cannot read from a data file."""
    is_plain_weight = weight.torch_dtype.is_floating_point and not weight.is_constant
    return not weight.byte_count or (weight.byte_count < _SMALL and not is_plain_weight)


def initializers(model: ir.Model) -> Mapping[str, Weight]:
    return {name: weight for name, value in model.graph.initializers.items() if (weight := weight_of(value))}


def byte_count(parts: list[Part]) -> int:
    return sum([len(part) if isinstance(part, bytes) else part.byte_count for part in parts])


def blocks(parts: list[Part]) -> Iterator[bytes | memoryview]:
    for part in parts:
        yield from part.blocks() if isinstance(part, Weight) else (part,)


def write(parts: list[Part], file: Any, advance: Callable[[int], Any]) -> None:
    if type(file) in (io.BufferedWriter, io.BufferedRandom):
        return _write_behind(parts, file, advance)
    for block in blocks(parts):
        rest = memoryview(block)
        while rest:
            written = file.write(rest)
            # An unbuffered file may take only a part; other objects return nothing.
            rest = rest[written if isinstance(written, int) else len(rest) :]
        advance(len(block))


def _write_behind(parts: list[Part], file: BinaryIO, advance: Callable[[int], Any]) -> None:
    """Another thread writes while this one evaluates the next weights."""
    queued: collections.deque[tuple[Future[None], int]] = collections.deque()
    batch, size = list[bytes | memoryview](), 0
    with ThreadPoolExecutor(1) as pool:
        for block in blocks(parts):
            batch.append(block)
            if (size := size + len(block)) >= _BATCH:
                queued.append((pool.submit(file.writelines, batch), size))
                advance(size)
                batch, size = [], 0
                while sum(size for _, size in queued) > _MOST_QUEUED:
                    queued.popleft()[0].result()
        for written, _ in queued:
            written.result()
    file.writelines(batch)
    advance(size)


def without_weights(model: ir.Model) -> onnx.ModelProto:
    """The model, with initializers that have a name, a type and a shape but no bytes."""
    proto, nodes, edges, tail = _sections(model)
    proto.graph.MergeFrom(nodes)
    proto.graph.initializer.extend(header(name, weight) for name, weight in initializers(model).items())
    proto.graph.MergeFrom(edges)
    proto.MergeFrom(tail)
    return proto


def _sections(model: ir.Model) -> tuple[onnx.ModelProto, onnx.GraphProto, onnx.GraphProto, onnx.ModelProto]:
    """The fields before the graph, the graph's before and after its initializers, and those after the graph."""
    graph = model.graph
    fields = "ir_version producer_name producer_version domain model_version doc_string".split()
    head = onnx.ModelProto(**{name: getattr(model, name) for name in fields})
    nodes, edges, tail = (
        onnx.GraphProto(name=graph.name),
        onnx.GraphProto(doc_string=graph.doc_string),
        onnx.ModelProto(),
    )
    serializing.add_nodes(nodes.node, graph)
    serializing.add_inner_values(edges.value_info, graph)
    for field, values in ((edges.input, graph.inputs), (edges.output, graph.outputs)):
        for value in values:
            serializing.add_value(field, value)
            if "quantization" in value.meta:
                annotation = edges.quantization_annotation.add(tensor_name=value.name)
                for key, name in value.meta["quantization"].items():
                    annotation.quant_parameter_tensor_names.add(key=key, value=name)
    serializing.add_imports(tail.opset_import, graph)
    for key, text in model.metadata_props.items():
        tail.metadata_props.add(key=key, value=text)
    for function in model.functions:
        serializing.add_function(tail.functions, function)
    return head, nodes, edges, tail


def header(name: str, weight: Weight) -> onnx.TensorProto:
    return onnx.TensorProto(dims=weight.sizes, data_type=int(weight.dtype), name=name)


def external_header(name: str, weight: Weight, location: str, offset: int) -> onnx.TensorProto:
    tensor = header(name, weight)
    for key, value in (("location", location), ("offset", offset), ("length", weight.byte_count)):
        tensor.external_data.add(key=key, value=str(value))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    return tensor


def _inline(name: str, weight: Weight) -> list[Part]:
    start = header(name, weight).SerializeToString() + _tag(_RAW_DATA, weight.byte_count)
    return [_tag(_INITIALIZER, len(start) + weight.byte_count) + start, weight]


def _field(number: int, parts: list[Part]) -> list[Part]:
    return [_tag(number, byte_count(parts)), *parts]


@functools.lru_cache(maxsize=1024)
def _tag(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a field."""
    return _varint(number << 3 | 2) + _varint(size)


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
