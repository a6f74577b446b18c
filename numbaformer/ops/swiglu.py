"""The gated activation of Llama's feed-forward network (Shazeer, 2020)."""

from numbaformer.core.op import Graph, Symbol, onnx_rule, op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.elementwise import activation_nodes


@op
def swiglu(x: Tensor) -> Tensor:
    """g · sigmoid(g) · v, where x holds the gates g and then the values v. The result is half as wide."""
    if x.width % 2:
        raise InputError(f"a width of {x.width} does not divide into gates and values")
    backend, shape, x_gradient = x.run.backend, x.shape, x.gradient
    out = backend.empty((x.layout.tokens, x.width // 2))
    backend.swiglu(x.data, out)
    inputs = x.run.projections.save(x.data)

    def backward(dy: Buffer) -> None:
        dx = backend.empty(shape)
        backend.swiglu_backward(dy, inputs(), dx)
        x_gradient.add(backend, dx)

    return x.run.record(Tensor(x.run, x.layout, out), backward)


@onnx_rule(swiglu)
def _(graph: Graph, x: Symbol) -> str:
    gates, values = graph.multiple(2, "Split", x.value, [x.width // 2] * 2, axis=2)
    return graph.node("Mul", activation_nodes(graph, gates, "silu"), values)
