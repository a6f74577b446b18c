"""The position-wise feed-forward network."""

from numbaformer.core.module import Parameter
from numbaformer.core.op import Graph, Symbol, onnx_rule, op
from numbaformer.core.tensor import Tensor
from numbaformer.kernels.protocol import Buffer, Epilogue
from numbaformer.ops.common import (
    activation_code,
    check_projection,
    epilogue_backward,
    fused_epilogue,
    pass_back,
)
from numbaformer.ops.elementwise import activation_nodes
from numbaformer.ops.linear import linear_nodes


@op
def feed_forward(
    x: Tensor,
    w1: Parameter,
    b1: Parameter | None,
    w2: Parameter,
    b2: Parameter | None,
    *,
    activation: str = "relu",
    activation_dropout: float = 0.0,
    dropout: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """dropout(activation_dropout(activation(x · w1ᵀ + b1)) · w2ᵀ + b2) + residual."""
    backend, x_width, x_gradient = x.run.backend, x.width, x.gradient
    code = activation_code(activation)
    hidden_width = check_projection(x, x.width, w1, b1)
    width = check_projection(x, hidden_width, w2, b2)
    inner_drop = x.run.dropout(activation_dropout, x.layout)
    epilogue, residual_gradient = fused_epilogue(x, width, dropout, residual)
    drop = epilogue.dropout

    x.run.watch(w1, b1, w2, b2)
    projections = x.run.projections.suiting(w1, w2)
    hidden_shape = x.layout.tokens, hidden_width
    hidden = backend.empty(hidden_shape)
    saved = projections.room_for_activation(code, hidden) if x.run.training else None
    slope_at = hidden if saved is None else saved
    first_backward = projections.linear(x.data, w1, b1, hidden, Epilogue(code, saved, dropout=inner_drop))
    out = backend.empty((x.layout.tokens, width))
    second_backward = projections.linear(hidden, w2, b2, out, epilogue)

    def backward(dy: Buffer) -> None:
        dy = epilogue_backward(backend, dy, drop, residual_gradient)
        dhidden = backend.empty(hidden_shape)
        second_backward(dy, dhidden, Epilogue(code, slope_at=slope_at, dropout=inner_drop))
        pass_back(backend, first_backward, dhidden, x_width, x_gradient)

    return x.run.record(Tensor(x.run, x.layout, out), backward, w1, b1, w2, b2)


@onnx_rule(feed_forward)
def _(
    graph: Graph,
    x: Symbol,
    w1: Parameter,
    b1: Parameter | None,
    w2: Parameter,
    b2: Parameter | None,
    *,
    activation: str = "relu",
    activation_dropout: float = 0.0,
    dropout: float = 0.0,
    residual: Symbol | None = None,
) -> str:
    hidden = activation_nodes(graph, linear_nodes(graph, x.value, w1, b1), activation)
    return linear_nodes(graph, hidden, w2, b2, residual)
