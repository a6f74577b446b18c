"""The recurrent op as ONNX's own `LSTM` and `RNN`, which take time first and padding only on the right."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Parameter
from numbaformer.export.graph import ExportError, Graph
from numbaformer.export.padding import Padded
from numbaformer.export.weights import Stored
from numbaformer.ops import RecurrentWeights

_GATE_ORDERS = {"lstm": [0, 3, 1, 2], "rnn": [0]}  # ONNX's is input, output, forget, candidate
_STATES = {"lstm": ("hidden", "cell"), "rnn": ("hidden",)}


def recur(graph: Graph, x: Padded, directions: Sequence[RecurrentWeights], *, cell: str = "lstm") -> str:
    padding, x = x.padding, x.unpacked()
    node, cache, mask = graph.node, x.padding.cache, x.padding.new_mask
    units, kinds = directions[0].state.shape[1], _STATES[cell]
    if cache is not None and len(directions) > 1:
        raise ExportError("a decoder's recurrence must go one way, or its state could not be carried")

    def take(values: str, places: str) -> str:
        return node("GatherND", values, node("Unsqueeze", places, [2]), batch_dims=1)

    def run(firsts: list[str]) -> list[str]:
        """From the states before, `[batch, 1, units]` each: the outputs, and then the states after."""
        _, real_first = graph.multiple(2, "TopK", graph.cast(mask, np.float32), node("Shape", mask, start=1))
        counts = node("ReduceSum", mask, [1], keepdims=0)
        out, *lasts = graph.multiple(
            1 + len(firsts),
            cell.upper(),
            node("Transpose", take(x.value, real_first), perm=[1, 0, 2]),
            *_weights(graph, directions, cell),
            graph.cast(node("Max", counts, 1), np.int32),  # runtimes differ on what a length of 0 gives
            *(node("Transpose", first, perm=[1, 0, 2]) for first in firsts),
            hidden_size=units,
            direction="forward" if len(directions) == 1 else "bidirectional",
        )
        by_row = node("Reshape", node("Transpose", out, perm=[2, 0, 1, 3]), [0, 0, len(directions) * units])
        results = [take(by_row, node("Max", node("Sub", node("CumSum", mask, 1), 1), 0))]
        for first, last in zip(firsts, lasts, strict=True):
            moved = node("Unsqueeze", node("Greater", counts, 0), [1, 2])
            results.append(node("Where", moved, node("Transpose", last, perm=[1, 0, 2]), first))
        return results

    return padding.pack(run([])[0]) if cache is None else cache.resume(run, kinds, units)


def _weights(graph: Graph, directions: Sequence[RecurrentWeights], cell: str) -> list[str]:
    """W, R and B, each with the directions stacked. ONNX adds a second bias, which stays 0."""
    order, rows = _GATE_ORDERS[cell], directions[0].state.shape[0]

    def stored(parts: tuple[Parameter | None, ...], is_bias: bool) -> str:
        def build() -> NDArray[np.float32]:
            values = np.stack(
                [np.zeros(rows, np.float32) if each is None else each.numpy() for each in parts]
            )
            ordered = values.reshape(len(parts), len(order), -1)[:, order].reshape(values.shape)
            return np.pad(ordered, ((0, 0), (0, rows))) if is_bias else ordered

        names = [f"zeros/{rows}" if each is None else graph.value(each) for each in parts]
        return graph.value(Stored(f"{cell}({', '.join(names)})", build))

    return [stored(parts, i == 2) for i, parts in enumerate(zip(*directions, strict=True))]
