"""`+`, `-`, `*` and `/` on tensors, parameters and numbers.

A parameter is a row that every token shares, and a pooled tensor has one for each sequence's tokens. Anything
of width 1 stands for a whole row.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from numbaformer.core.decoding import Decoding
from numbaformer.core.module import Parameter
from numbaformer.core.op import Graph, Symbol, onnx_rule, op
from numbaformer.core.operators import OPERATORS, Operand
from numbaformer.core.tensor import Gradient, Tensor
from numbaformer.errors import InputError
from numbaformer.kernels import protocol
from numbaformer.kernels.protocol import ADD, DIVIDE, MULTIPLY, SUBTRACT, Backend, Buffer
from numbaformer.ops.common import check_beside, compute, gather_rows, reduce_rows

_CODES = {"+": ADD, "-": SUBTRACT, "*": MULTIPLY, "/": DIVIDE}
_NODES = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}


@dataclass(frozen=True, eq=False)
class _Formula(Operand[Any]):
    """Arithmetic on parameters and numbers alone, such as `1 - gate`, which waits for a tensor's run."""

    symbol: str
    left: Any
    right: Any


def _operate(symbol: str, left: Any, right: Any, like: Tensor | None = None) -> Tensor | _Formula:
    """`like` has the result's rows."""
    if isinstance(left, Tensor) and isinstance(right, Tensor) and not left.layout.matches(right.layout):
        if (right.layout.lengths == 1).all():
            right = spread(right, left)
        else:
            left = spread(left, right)
    tensors = [each for each in (left, right, like) if isinstance(each, Tensor)]
    if not tensors:
        return _Formula(symbol, left, right)
    if isinstance(left, _Formula):
        left = _operate(left.symbol, left.left, left.right, tensors[0])
    if isinstance(right, _Formula):
        right = _operate(right.symbol, right.left, right.right, tensors[0])
    return arithmetic(tensors[0], symbol, left, right)


OPERATORS["arithmetic"] = _operate


@op
def arithmetic(like: Tensor, symbol: str, left: Any, right: Any) -> Tensor:
    backend, widths = like.run.backend, [_width(like, each, symbol) for each in (left, right)]
    if 1 < min(widths) < max(widths):
        raise InputError(f"{symbol} needs equal widths, or a width of 1, not {widths[0]} and {widths[1]}")
    a, b = (_operand(each) for each in (left, right))
    sinks = [each.gradient if isinstance(each, Tensor) else each for each in (left, right)]
    out = backend.empty((like.layout.tokens, max(widths)))
    backend.arithmetic(_CODES[symbol], a, b, out)
    # What the backward pass does not read can go back to the pool.
    kept = {"*": [a, b], "/": [protocol.Operand(out), b]}.get(symbol, [])

    def backward(dy: Buffer) -> None:
        parts = [dy, dy]
        if symbol == "*":
            parts = [
                dy if isinstance(sink, Real) else compute(backend, MULTIPLY, dy, other)
                for sink, other in zip(sinks, kept[::-1], strict=True)
            ]
        elif symbol == "/":
            parts[0] = compute(backend, DIVIDE, dy, kept[1])
            parts[1] = compute(backend, MULTIPLY, parts[0], kept[0])
        if symbol in "-/":
            parts[1] = compute(backend, MULTIPLY, parts[1], -1.0)
        for sink, part, width in zip(sinks, parts, widths, strict=True):
            _pass_on(backend, part, width, sink)

    parameters = [each for each in sinks if isinstance(each, Parameter)]
    return like.run.record(Tensor(like.run, like.layout, out), backward, *parameters)


@onnx_rule(arithmetic)
def _(graph: Graph, like: Symbol, symbol: str, left: Any, right: Any) -> str:
    a, b = (
        x if isinstance(x, Parameter) else float(x) if isinstance(x, Real) else x.value for x in (left, right)
    )
    result = graph.node(_NODES[symbol], a, b)
    return graph.finite_where_padded(result, like) if symbol == "/" else result


@op
def spread(pooled: Tensor, like: Tensor) -> Tensor:
    """Each sequence's one row, for every token of that sequence."""
    backend, layout, gradient = pooled.run.backend, like.layout, pooled.gradient
    if like.run is not pooled.run or not pooled.layout.matches(layout.pooled):
        raise InputError(
            "arithmetic needs tensors of the same run, with a row for each token or for each sequence"
        )
    if isinstance(like.run, Decoding):
        raise InputError("a pooled tensor sees later tokens, so it cannot be decoded with a KV cache")

    def backward(dy: Buffer) -> None:
        means = backend.empty((len(layout), dy.shape[1]))
        backend.mean_rows(dy, layout.spans, means)
        lengths = backend.upload(layout.lengths[:, None].astype(np.float64))
        gradient.add(backend, compute(backend, MULTIPLY, means, lengths))

    out = gather_rows(backend, pooled.data, np.repeat(np.arange(len(layout)), layout.lengths))
    return like.run.record(Tensor(like.run, layout, out), backward)


@onnx_rule(spread)
def _(graph: Graph, pooled: Symbol, like: Symbol) -> str:
    return graph.spread(pooled.value, like)


def _width(like: Tensor, operand: object, symbol: str) -> int:
    if isinstance(operand, Tensor):
        check_beside(like, operand, f"each side of {symbol}")
        return operand.width
    if isinstance(operand, Parameter):
        one_row = {0: (), 1: (operand.size,)}.get(len(operand.shape), (1, operand.size))
        like.run.check(operand, f"a parameter of {symbol}", one_row)
        return operand.size
    if not isinstance(operand, Real):
        raise InputError(f"{symbol} takes tensors, parameters and numbers, not {type(operand).__name__}")
    return 1


def _operand(value: Tensor | Parameter | float) -> protocol.Operand:
    if isinstance(value, Tensor):
        return protocol.Operand(value.data)
    if isinstance(value, Parameter):
        return protocol.Operand(weight=value)
    return protocol.Operand(number=float(value))


def _pass_on(backend: Backend, dy: Buffer, width: int, sink: object) -> None:
    """What was broadcast gets the sum of its copies' gradients."""
    if isinstance(sink, Gradient):
        sink.add(backend, dy if width == dy.shape[1] else reduce_rows(backend, dy))
    elif isinstance(sink, Parameter) and sink.grad is not None:
        backend.add_column_sums(dy if width == dy.shape[1] else reduce_rows(backend, dy), sink)
