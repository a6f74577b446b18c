"""Softmax over each token's features, as a router or a gate needs it."""

from numbaformer.core.op import Graph, Symbol, onnx_rule, op
from numbaformer.core.tensor import Tensor
from numbaformer.kernels.protocol import DIVIDE, EXP, MULTIPLY, SUBTRACT, Buffer
from numbaformer.ops.common import compute, reduce_rows


@op
def softmax(x: Tensor) -> Tensor:
    """exp(x) / sum(exp(x))."""
    backend, x_gradient = x.run.backend, x.gradient
    shifted = compute(backend, SUBTRACT, x.data, reduce_rows(backend, x.data, is_maximum=True))
    weights = compute(backend, EXP, shifted)
    out = compute(backend, DIVIDE, weights, reduce_rows(backend, weights))

    def backward(dy: Buffer) -> None:
        mean = reduce_rows(backend, compute(backend, MULTIPLY, dy, out))
        x_gradient.add(backend, compute(backend, MULTIPLY, compute(backend, SUBTRACT, dy, mean), out))

    return x.run.record(Tensor(x.run, x.layout, out), backward)


@onnx_rule(softmax)
def _(graph: Graph, x: Symbol) -> str:
    return graph.node("Softmax", x.value, axis=-1)
