"""Saves graphs with each weight once, and with one weight at a time in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from numbaformer.export.graph import ExportError, Graph
from numbaformer.export.runner import DATA
from numbaformer.export.weights import Stored

INLINE_LIMIT = 2**31 - 2**26  # bytes of weights; a protobuf ends at 2 GiB, and the nodes need room too
_ALIGNMENT = 64  # a cache line, since a runtime may compute straight from the mapped file
_GRAPH_FIELD = b"\x3a"  # the protobuf tag of `ModelProto.graph`


def save_graphs(folder: Path, graphs: Mapping[str, Graph], may_inline: bool = True) -> None:
    """Their weights go into one file beside them. A lone graph may hold its own, if a protobuf has room."""
    models: dict[Path, onnx.ModelProto] = {}
    places: dict[str, onnx.TensorProto] = {}
    with (folder / DATA).open("wb") as data:
        for file, graph in graphs.items():
            models[folder / file], weights = graph.finish(Path(file).stem)
            for weight in weights:
                if weight.name not in places:
                    places[weight.name] = _append(data, weight)
                models[folder / file].graph.initializer.append(places[weight.name])
        is_inline = may_inline and len(models) == 1 and data.tell() <= INLINE_LIMIT
    for path, model in models.items():
        if is_inline:
            _write_with_weights(path, model)
            (folder / DATA).unlink()
        else:
            path.write_bytes(model.SerializeToString())
        try:
            onnx.checker.check_model(path)
        except onnx.checker.ValidationError as error:
            raise ExportError(f"{path.name} is not valid ONNX: {str(error).splitlines()[0]}") from None


def _append(data: BinaryIO, weight: Stored) -> onnx.TensorProto:
    """Add an array to the file of weights, and return a tensor that points at it."""
    values = weight.read()
    kind = helper.np_dtype_to_tensor_dtype(values.dtype)
    contents: NDArray[Any] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if kind == onnx.TensorProto.INT4:  # two to a byte, the first in the low bits
        nibbles = np.pad(contents, (0, len(contents) % 2)) & 15
        contents = nibbles[::2] | nibbles[1::2] << 4
    data.write(bytes(-data.tell() % _ALIGNMENT))
    tensor = onnx.TensorProto(name=weight.name, dims=values.shape, data_type=kind)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": DATA, "offset": data.tell(), "length": len(contents)}.items():
        tensor.external_data.add(key=key, value=str(value))
    data.write(contents.data)
    return tensor


def _write_with_weights(path: Path, model: onnx.ModelProto) -> None:
    """Serialised messages merge when they are joined, so the graph is written in parts, a weight each."""
    graph = onnx.GraphProto()
    graph.CopyFrom(model.graph)
    model.ClearField("graph")
    tensors = list(graph.initializer)
    graph.ClearField("initializer")
    with path.open("wb") as file, path.with_name(DATA).open("rb") as data:
        file.write(model.SerializeToString() + _GRAPH_FIELD + _length(0))
        start = file.tell()
        file.write(graph.SerializeToString())
        for tensor in tensors:
            part = onnx.GraphProto(initializer=[tensor])
            if place := {entry.key: entry.value for entry in tensor.external_data}:
                data.seek(int(place["offset"]))
                part.initializer[0].raw_data = data.read(int(place["length"]))
                part.initializer[0].ClearField("external_data")
                part.initializer[0].ClearField("data_location")
            file.write(part.SerializeToString())
        size = _length(file.tell() - start)
        file.seek(start - len(size))
        file.write(size)


def _length(size: int) -> bytes:
    """A protobuf varint of five bytes, so that its place can be kept before its value is known."""
    return bytes([*(size >> shift & 127 | 128 for shift in (0, 7, 14, 21)), size >> 28])
