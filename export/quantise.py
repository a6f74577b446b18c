"""Weights in int8 or int4, from standard operators that a default ONNX Runtime session fuses.

A product takes one of two forms. In neither do a text's neighbours change the scale of its activations.

- With a calibrated range, all its input shares one constant scale, and `MatMulInteger` does the sums.
- Otherwise the graph only says how to dequantise the matrix. The runtime fuses that into `MatMulNBits`, which
  gives each block of each token a scale. That withstands outliers, and on many tokens it is half as fast.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.export.calibration import Plan
from numbaformer.export.rounding import BLOCKS, INTEGER_LIMIT, Rounded, relative_error, rounded
from numbaformer.export.weights import Nodes, Stored, Weights

BLOCKED_OPSET = 21  # from which `DequantizeLinear` takes blocks, and int4
_TABLE_BLOCK = 32
_TABLE_ERROR = 0.02  # above which a table's rows need a scale for each block, and not one each


class _Quantised(NamedTuple):
    levels: Stored  # [rows, width]
    scales: Stored  # [rows, blocks]
    block: int | None  # how many weights share a scale, unless a whole row does


class QuantisedWeights(Weights):
    """Tables have 8 bits at any precision: a vocabulary projection loses more than any other matrix."""

    def __init__(
        self, parameters: Mapping[str, Parameter], bits: int, plans: Mapping[Parameter, Plan]
    ) -> None:
        super().__init__(parameters)
        self._bits, self._plans = bits, plans
        self._latest = lru_cache(maxsize=1)(lambda round_them: round_them())

    def product(self, graph: Nodes, x: str, matrix: Parameter) -> str:
        node, plan = graph.node, self._plans.get(matrix, Plan())
        if plan.is_exact:
            return super().product(graph, x, matrix)
        if plan.smoothing is not None:
            x = node("Mul", x, self._smoothing(matrix))

        # A runtime transposes these once, as it loads. That also puts them inside any loop, where alone
        # ONNX Runtime fuses them; in a browser it could not read a weight that was declared there.
        levels, scales, block = self._matrix(graph, matrix)
        columns, factors = node("Transpose", levels), node("Transpose", graph.cast(scales, np.float32))
        if block is not None:
            return node("MatMul", x, node("DequantizeLinear", columns, factors, axis=0, block_size=block))
        factors = node("Squeeze", factors, [0])
        if plan.range is None:
            return node("MatMul", x, node("DequantizeLinear", columns, factors, axis=1))
        step, zero = plan.range
        sums = node("MatMulInteger", node("QuantizeLinear", x, step, zero), columns, zero)
        factors = node("Mul", graph.unfolded_one, node("Mul", factors, step))
        out = node("Mul", graph.cast(sums, np.float32), factors)
        return self._with_outliers(graph, out, x, matrix)

    def _with_outliers(self, graph: Nodes, out: str, x: str, matrix: Parameter) -> str:
        node = graph.node
        if (outliers := self._plans[matrix].outliers) is None:
            return out
        own = Stored(
            f"{self.name(matrix)}.outliers", lambda: matrix.numpy()[:, outliers].T.astype(np.float16)
        )
        apart = node("MatMul", node("Gather", x, outliers, axis=-1), graph.cast(own, np.float32))
        return node("Add", out, apart)

    def rows(self, graph: Nodes, table: Parameter, ids: str) -> str:
        node = graph.node
        levels, scales, block = (self._matrix if table.is_matrix else self._table)(graph, table)
        chosen, factors = node("Gather", levels, ids), graph.cast(node("Gather", scales, ids), np.float32)
        if block is None:
            rows = node("Mul", graph.cast(chosen, np.float32), factors)
        else:
            rows = node("DequantizeLinear", chosen, factors, axis=2, block_size=block)
        is_smoothed = table.is_matrix and self._plans.get(table, Plan()).smoothing is not None
        return node("Mul", rows, self._smoothing(table)) if is_smoothed else rows

    def _matrix(self, graph: Nodes, matrix: Parameter) -> _Quantised:
        plan, bits = self._plans.get(matrix, Plan()), 8 if matrix.is_table else self._bits
        block = BLOCKS[bits] if plan.range is None and graph.opset >= BLOCKED_OPSET else None
        limit = 2 ** (bits - 1) - 1 if plan.range is None else INTEGER_LIMIT

        def round_them() -> Rounded:
            found = rounded(plan.to_round(matrix.numpy()), limit, block)
            return found._replace(levels=found.levels.astype(ml_dtypes.int4)) if bits == 4 else found

        return self._stored(self.name(matrix), round_them, block)

    def _table(self, graph: Nodes, table: Parameter) -> _Quantised:
        sample = table.numpy()[:: max(1, table.shape[0] // 512)]
        has_outliers = relative_error(rounded(sample, 127).values(), sample) > _TABLE_ERROR
        block = _TABLE_BLOCK if has_outliers and graph.opset >= BLOCKED_OPSET else None
        return self._stored(f"{self.name(table)}.rows", lambda: rounded(table.numpy(), 127, block), block)

    def _stored(self, name: str, round_them: Callable[[], Rounded], block: int | None) -> _Quantised:
        """The levels and the scales are saved one after the other, so the weight is rounded only once."""
        levels = Stored(f"{name}.levels", lambda: self._latest(round_them).levels)
        return _Quantised(levels, Stored(f"{name}.scales", lambda: self._latest(round_them).scales), block)

    def _smoothing(self, matrix: Parameter) -> Stored:
        return Stored(f"{self.name(matrix)}.smoothing", lambda: np.asarray(self._plans[matrix].smoothing))
