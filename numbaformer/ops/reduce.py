"""Sums: over each token's features, and over everything, which gives a loss."""

from numbaformer.core.loss import Loss, Term
from numbaformer.core.op import Graph, Symbol, onnx_rule, op
from numbaformer.core.tensor import Tensor
from numbaformer.kernels.protocol import ADD, Buffer, Operand
from numbaformer.ops.common import filled, reduce_rows
from numbaformer.ops.elementwise import activate


@op
def sum_features(x: Tensor) -> Tensor:
    """`[tokens, 1]`."""
    backend, shape, x_gradient = x.run.backend, x.shape, x.gradient

    def backward(dy: Buffer) -> None:
        dx = backend.empty(shape)
        backend.arithmetic(ADD, Operand(dy), Operand(), dx)
        x_gradient.add(backend, dx)

    return x.run.record(Tensor(x.run, x.layout, reduce_rows(backend, x.data)), backward)


@onnx_rule(sum_features)
def _(graph: Graph, x: Symbol) -> str:
    return graph.node("ReduceSum", x.value, [-1])


def l2_normalise(x: Tensor, eps: float = 1e-12) -> Tensor:
    """Each token's features, scaled to a length of 1."""
    return x / activate(sum_features(x * x) + eps**2, "sqrt")


@op
def total(x: Tensor) -> Loss:
    """The sum of all the elements, as a loss."""
    backend, shape, x_gradient = x.run.backend, x.shape, x.gradient

    def backward(factor: float) -> None:
        x_gradient.add(backend, filled(backend, shape, factor))

    return Loss({Term(x.run, [(x.data, 1.0)], backward): 1.0})


def mean(x: Tensor) -> Loss:
    """The mean of all the elements, as a loss."""
    return total(x) / max(1, x.layout.tokens * x.width)
