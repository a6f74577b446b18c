"""Weights in int8 or int4 for onnxruntime-web, whose kernels favour other forms than a native build's.

There, `MatMulInteger` is fast only on unsigned weights, and `MatMulNBits` dequantises its whole matrix at
every call. So a product is over unsigned bytes, with a calibrated range or a scale for each token. A matrix
that neither suits, and any in int4, keeps its blocks, and the runtime dequantises it once, as the page loads.
"""

import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.export.calibration import Plan
from numbaformer.export.quantise import QuantisedWeights
from numbaformer.export.rounding import Rounded, rounded
from numbaformer.export.weights import Nodes, Stored

_LIMIT, _ZERO = 127, np.uint8(128)
_LEAST_PEAK = 1e-20  # of a token's features, which may all be 0


def stays_quantised(plan: Plan) -> bool:
    return plan.range is not None or plan.is_per_token


class BrowserWeights(QuantisedWeights):
    def product(self, graph: Nodes, x: str, matrix: Parameter) -> str:
        node, plan = graph.node, self._plans.get(matrix, Plan())
        if not stays_quantised(plan):
            return super().product(graph, x, matrix)
        levels, scales = self._unsigned(matrix)

        def times_matrix(inputs: str, step: float, zero: np.uint8) -> str:
            sums = node("MatMulInteger", node("QuantizeLinear", inputs, step, zero), levels, zero, _ZERO)
            factors = node("Mul", graph.unfolded_one, node("Mul", scales, step))
            return node("Mul", graph.cast(sums, np.float32), factors)

        if plan.range is not None:
            smooth = x if plan.smoothing is None else node("Mul", x, self._smoothing(matrix))
            out = times_matrix(smooth, *plan.range)
        else:
            factors = Stored(f"{self.name(matrix)}.factors", lambda: plan.input_factors(matrix.shape[1]))
            smooth = node("Mul", x, factors)
            peaks = node("Max", node("ReduceMax", node("Abs", smooth), [-1]), _LEAST_PEAK)
            out = node("Mul", times_matrix(node("Div", smooth, peaks), 1 / _LIMIT, _ZERO), peaks)
        return self._with_outliers(graph, out, x, matrix)

    def rows(self, graph: Nodes, table: Parameter, ids: str) -> str:
        node = graph.node
        if not stays_quantised(self._plans.get(table, Plan())):
            return super().rows(graph, table, ids)
        levels, scales = self._unsigned(table)
        chosen = node("Transpose", node("Gather", levels, ids, axis=1), perm=[1, 2, 0])
        centred = node("Sub", graph.cast(chosen, np.float32), float(_ZERO))
        rows = node("Mul", centred, node("Unsqueeze", node("Gather", scales, ids), [2]))
        return node("Mul", rows, self._smoothing(table))

    def _unsigned(self, matrix: Parameter) -> tuple[Stored, Stored]:
        """The levels, `[inputs, outputs]`, and a scale for each output."""

        def round_them() -> Rounded:
            return rounded(self._plans[matrix].to_round(matrix.numpy()), _LIMIT)

        def levels() -> np.ndarray:
            return np.asarray(self._latest(round_them).levels.view(np.uint8).T ^ _ZERO)

        def scales() -> np.ndarray:
            return np.asarray(self._latest(round_them).scales[:, 0], np.float32)

        name = self.name(matrix)
        return Stored(f"{name}.levels", levels), Stored(f"{name}.scales", scales)
