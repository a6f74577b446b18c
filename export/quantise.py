"""int8 graphs, from standard operators that need no option of any runtime.

A weight has a scale for each output, and an activation one for each token, so a text's neighbours in a batch
do not change how it is rounded.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from numbaformer.export.graph import ExportError

_TABLE = "model.embedding.table"
_ROW_PROJECTION = "model.embedding.projection"  # raw features differ too much in size to share one scale
_ZERO = 128  # activations are unsigned bytes, which every processor multiplies fastest
_WEIGHT_LIMIT = 64  # AVX2 adds two products in 16 bits, and 2 · 255 · 64 is the most that they hold
_CONSTANTS = {
    "int8/axis": np.array([-1]),
    "int8/step": np.array(1 / 127, np.float32),
    "int8/least": np.array(1e-30, np.float32),
    "int8/one": np.array(1, np.float32),
    "int8/zero": np.array(_ZERO, np.uint8),
}


def quantise(path: Path, opset: int) -> None:
    """A vocabulary projection that is tied to the embeddings stays float32, and so does their table."""
    if path.with_name(f"{path.name}_data").exists():
        raise ExportError("a model of over 2 GB cannot be exported in int8")
    model = onnx.load(path)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    readers: dict[str, set[tuple[str, int]]] = {}
    for node in (node for graph in _graphs(model.graph) for node in graph.node):
        for place, name in enumerate(node.input):
            readers.setdefault(name, set()).add((node.op_type, place))
    weights = [
        name for name in stored if name.endswith(".transposed") and not name.startswith(_ROW_PROJECTION)
    ]
    matrices = {name for name in weights if readers.get(name) == {("MatMul", 1)}}
    tables = {_TABLE} if readers.get(_TABLE) == {("Gather", 0)} else set()
    added = dict(_CONSTANTS) if matrices else {}
    for name in sorted(matrices | tables):
        axis, limit = (1, 127) if name in tables else (0, _WEIGHT_LIMIT)
        values = numpy_helper.to_array(stored[name])
        added[f"{name}.int8"], added[f"{name}.scales"] = _rounded(values, axis, limit)
        model.graph.initializer.remove(stored[name])
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in added.items())
    for graph in _graphs(model.graph):
        _rewrite(graph, matrices, tables)
    model.opset_import[0].version = opset
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    path.write_bytes(model.SerializeToString())


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The bodies of its loops and branches, and then itself."""
    bodies = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return [*(inner for body in bodies for inner in _graphs(body)), graph]


def _rounded(values: NDArray[Any], axis: int, limit: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = np.maximum(abs(values).max(axis, keepdims=True) / np.float32(limit), np.float32(1e-30))
    return np.rint(values / scales).astype(np.int8), scales if axis else scales[0]


def _rewrite(graph: onnx.GraphProto, matrices: set[str], tables: set[str]) -> None:
    nodes: list[onnx.NodeProto] = []
    quantised: dict[str, tuple[str, str]] = {}  # queries, keys and values share theirs

    def emit(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.output[0]}/{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def in_bytes(x: str) -> tuple[str, str]:
        largest = emit("ReduceMax", emit("Abs", x), "int8/axis")
        scales = emit("Max", emit("Mul", largest, "int8/step"), "int8/least")  # [batch, length, 1]
        return emit("QuantizeLinear", emit("Div", x, scales), "int8/one", "int8/zero"), scales

    for node in graph.node:
        if node.op_type == "MatMul" and (weight := node.input[1]) in matrices:
            if node.input[0] not in quantised:
                quantised[node.input[0]] = in_bytes(node.input[0])
            x, scales = quantised[node.input[0]]
            sums = emit("Cast", emit("MatMulInteger", x, f"{weight}.int8", "int8/zero"), to=TensorProto.FLOAT)
            factors = emit("Mul", sums, f"{weight}.scales"), scales
        elif node.op_type == "Gather" and (table := node.input[0]) in tables:
            rows = emit("Cast", emit("Gather", f"{table}.int8", node.input[1]), to=TensorProto.FLOAT)
            factors = rows, emit("Gather", f"{table}.scales", node.input[1])
        elif node.op_type == "Softmax":
            # Padding changes the order of its sum, and a last bit that differs can change a byte further on.
            wide = emit("Softmax", emit("Cast", node.input[0], to=TensorProto.DOUBLE), axis=-1)
            nodes.append(helper.make_node("Cast", [wide], node.output, to=TensorProto.FLOAT))
            continue
        else:
            nodes.append(node)
            continue
        nodes.append(helper.make_node("Mul", factors, node.output))
    del graph.node[:]
    graph.node.extend(nodes)
