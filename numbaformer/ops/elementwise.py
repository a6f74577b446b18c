"""Ops on single elements, for where no GEMM is at hand to carry them."""

import math

from numbaformer.core.op import FUSED_OPSET, Graph, Symbol, onnx_rule, op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import (
    ACTIVATIONS,
    DIVIDE,
    EXP,
    LOG,
    MULTIPLY,
    SIGMOID,
    SIGMOID_SLOPE,
    SILU,
    SILU_SLOPE,
    SQRT,
    Buffer,
    Epilogue,
)
from numbaformer.ops.common import check_beside, compute, epilogue_backward, fused_epilogue

# Functions that no GEMM's epilogue has, and the operator that multiplies by each one's slope.
_FUNCTIONS = {
    "sigmoid": (SIGMOID, SIGMOID_SLOPE),
    "silu": (SILU, SILU_SLOPE),
    "exp": (EXP, EXP),
    "log": (LOG, None),
    "sqrt": (SQRT, None),
}


@op
def add(x: Tensor, y: Tensor) -> Tensor:
    """x + y."""
    check_beside(x, y, "the second term")
    return _drop_and_add(x, 0.0, y)


@onnx_rule(add)
def _(graph: Graph, x: Symbol, y: Symbol) -> str:
    return graph.node("Add", x.value, y.value)


@op
def dropout(x: Tensor, rate: float) -> Tensor:
    """In training, zero each element with probability `rate` and scale the rest up to match."""
    return _drop_and_add(x, rate, None) if x.run.training and rate != 0 else x


@onnx_rule(dropout)
def _(graph: Graph, x: Symbol, rate: float) -> str:
    return x.value


@op
def activate(x: Tensor, activation: str) -> Tensor:
    """`relu`, `gelu`, `gelu_tanh`, `tanh`, `sigmoid`, `silu`, `exp`, `log` or `sqrt` of each element."""
    if activation in _FUNCTIONS:
        return _apply_function(x, activation)
    if activation not in ACTIVATIONS:
        names = ", ".join([*filter(None, ACTIVATIONS), *_FUNCTIONS])
        raise InputError(f"activation must be one of {names}, not {activation!r}")
    backend, inputs, x_gradient = x.run.backend, x.data, x.gradient
    code = ACTIVATIONS[activation]
    out = backend.empty(inputs.shape)
    backend.elementwise(inputs, out, Epilogue(code))

    def backward(dy: Buffer) -> None:
        dx = backend.empty(inputs.shape)
        backend.elementwise(dy, dx, Epilogue(code, slope_at=inputs, residual=x_gradient.value))
        x_gradient.value = dx

    return x.run.record(Tensor(x.run, x.layout, out), backward)


@onnx_rule(activate)
def _(graph: Graph, x: Symbol, activation: str | None) -> str:
    result = activation_nodes(graph, x.value, activation)
    return graph.finite_where_padded(result, x) if activation in ("exp", "log", "sqrt") else result


def activation_nodes(graph: Graph, z: str, activation: str | None) -> str:
    node = graph.node
    if activation is None:
        return z
    if activation == "silu":
        return node("Mul", z, node("Sigmoid", z))
    if not activation.startswith("gelu"):
        return node(activation.capitalize(), z)
    if graph.opset >= FUSED_OPSET:
        return node("Gelu", z, approximate="none" if activation == "gelu" else "tanh")
    # Both GELUs are spelled as PyTorch exports them, which runtimes fuse into one kernel.
    if activation == "gelu":
        gate = node("Erf", node("Div", z, math.sqrt(2)))
    else:
        cubic = node("Add", z, node("Mul", node("Pow", z, 3.0), 0.044715))
        gate = node("Tanh", node("Mul", cubic, math.sqrt(2 / math.pi)))
    return node("Mul", node("Mul", z, 0.5), node("Add", gate, 1.0))


def _apply_function(x: Tensor, name: str) -> Tensor:
    backend, inputs, x_gradient, (function, slope) = x.run.backend, x.data, x.gradient, _FUNCTIONS[name]
    out = compute(backend, function, inputs)

    def backward(dy: Buffer) -> None:
        if slope is not None:
            dx = compute(backend, slope, inputs, dy)
        elif name == "log":
            dx = compute(backend, DIVIDE, dy, inputs)
        else:
            dx = compute(backend, DIVIDE, dy, compute(backend, MULTIPLY, out, 2.0))
        x_gradient.add(backend, dx)

    return x.run.record(Tensor(x.run, x.layout, out), backward)


def _drop_and_add(x: Tensor, rate: float, residual: Tensor | None) -> Tensor:
    backend, x_gradient = x.run.backend, x.gradient
    epilogue, residual_gradient = fused_epilogue(x, x.width, rate, residual)
    drop = epilogue.dropout
    out = backend.empty(x.data.shape)
    backend.elementwise(x.data, out, epilogue)

    def backward(dy: Buffer) -> None:
        x_gradient.add(backend, epilogue_backward(backend, dy, drop, residual_gradient))

    return x.run.record(Tensor(x.run, x.layout, out), backward)
