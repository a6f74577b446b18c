"""LayerNorm, and its simpler relative, RMSNorm. With `heads`, each head's features are normalised apart."""

import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.core.op import FUSED_OPSET, Graph, Symbol, onnx_rule, op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer, Norm


@op
def layer_norm(
    x: Tensor, weight: Parameter, bias: Parameter | None = None, *, eps: float = 1e-5, heads: int = 1
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) · weight + bias, over each token's features."""
    return _normalise(x, weight, bias, eps, heads, centred=True)


@op
def rms_norm(x: Tensor, weight: Parameter, *, eps: float = 1e-5, heads: int = 1) -> Tensor:
    """x / sqrt(mean(x²) + eps) · weight, over each token's features."""
    return _normalise(x, weight, None, eps, heads, centred=False)


def _normalise(
    x: Tensor, weight: Parameter, bias: Parameter | None, eps: float, heads: int, centred: bool
) -> Tensor:
    if heads < 1 or x.width % heads:
        raise InputError(f"a width of {x.width} does not divide into {heads} heads")
    backend = x.run.backend
    shape = x.shape
    by_head = (x.layout.tokens * heads, x.width // heads)
    x_gradient = x.gradient
    x.run.check(weight, "the norm's weight", by_head[1:])
    x.run.check(bias, "the norm's bias", by_head[1:])
    if not eps > 0:
        raise InputError(f"eps must be above 0, not {eps}")

    def view(buffer: Buffer, wanted: tuple[int, int] = by_head) -> Buffer:
        return buffer if heads == 1 or buffer is None else backend.reshape(buffer, wanted)

    norm = Norm(weight, bias, eps, centred)
    out, statistics = backend.empty(by_head), backend.empty((by_head[0], 2), np.float32)
    backend.layer_norm(view(x.data), norm, out, statistics)
    inputs = x.run.projections.save(view(x.data))

    def backward(dy: Buffer) -> None:
        dx = backend.empty(by_head)
        backend.layer_norm_backward(view(dy), inputs(), norm, statistics, dx, view(x_gradient.value))
        x_gradient.value = view(dx, shape)

    return x.run.record(Tensor(x.run, x.layout, view(out, shape)), backward, weight, bias)


@onnx_rule(layer_norm)
def _(
    graph: Graph,
    x: Symbol,
    weight: Parameter,
    bias: Parameter | None = None,
    *,
    eps: float = 1e-5,
    heads: int = 1,
) -> str:
    rows = _by_head(graph, x, heads)
    if graph.reads_floats:  # a runtime may take the variance as E[x²] - E[x]², which a large mean spoils
        rows = graph.node("Sub", rows, graph.node("ReduceMean", rows, [-1]))
    out = graph.node("LayerNormalization", rows, weight, *filter(None, [bias]), epsilon=float(eps))
    return out if heads == 1 else graph.node("Reshape", out, [0, 0, x.width])


@onnx_rule(rms_norm)
def _(graph: Graph, x: Symbol, weight: Parameter, *, eps: float = 1e-5, heads: int = 1) -> str:
    node, rows = graph.node, _by_head(graph, x, heads)
    if graph.opset >= FUSED_OPSET:
        out = node("RMSNormalization", rows, weight, epsilon=float(eps))
    else:
        root = node("Sqrt", node("Add", node("ReduceMean", node("Pow", rows, 2.0), [-1]), float(eps)))
        out = node("Mul", weight, node("Div", rows, root))
    return out if heads == 1 else node("Reshape", out, [0, 0, x.width])


def _by_head(graph: Graph, x: Symbol, heads: int) -> str:
    return x.value if heads == 1 else graph.node("Reshape", x.value, [0, 0, heads, x.width // heads])
