"""The linear layer."""

from numbaformer.core.module import Parameter
from numbaformer.core.op import Graph, Symbol, onnx_rule, op
from numbaformer.core.tensor import Tensor
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.common import check_projection, epilogue_backward, fused_epilogue, pass_back, project


@op
def linear(
    x: Tensor,
    weight: Parameter,
    bias: Parameter | None = None,
    *,
    dropout: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """dropout(x · weightᵀ + bias) + residual, with `weight` as `[out, in]`."""
    backend, x_width, x_gradient = x.run.backend, x.width, x.gradient
    width = check_projection(x, x.width, weight, bias)
    epilogue, residual_gradient = fused_epilogue(x, width, dropout, residual)
    drop = epilogue.dropout
    out = backend.empty((x.layout.tokens, width))
    project_backward = project(x.run, x.data, weight, bias, out, epilogue)

    def backward(dy: Buffer) -> None:
        dy = epilogue_backward(backend, dy, drop, residual_gradient)
        pass_back(backend, project_backward, dy, x_width, x_gradient)

    return x.run.record(Tensor(x.run, x.layout, out), backward, weight, bias)


@onnx_rule(linear)
def _(
    graph: Graph,
    x: Symbol,
    weight: Parameter,
    bias: Parameter | None = None,
    *,
    dropout: float = 0.0,
    residual: Symbol | None = None,
) -> str:
    return linear_nodes(graph, x.value, weight, bias, residual)


def linear_nodes(
    graph: Graph, x: str, weight: Parameter, bias: Parameter | None, residual: Symbol | None = None
) -> str:
    out = graph.product(x, weight)
    if bias is not None:
        out = graph.node("Add", out, bias)
    return out if residual is None else graph.node("Add", out, residual.value)
