"""Properties of element-wise arithmetic, of sums along an axis, and of the loss on given logits."""

import numpy as np

from numbaformer import reference
from numbaformer.kernels import protocol
from numbaformer.kernels.protocol import Operand
from numbaformer.testing.trial import Array, Property, Trial

_OPERATORS = {"+": protocol.ADD, "-": protocol.SUBTRACT, "*": protocol.MULTIPLY, "/": protocol.DIVIDE}
_FUNCTIONS = {
    "sigmoid": protocol.SIGMOID,
    "silu": protocol.SILU,
    "exp": protocol.EXP,
    "log": protocol.LOG,
    "sqrt": protocol.SQRT,
}
_SLOPES = {"sigmoid": protocol.SIGMOID_SLOPE, "silu": protocol.SILU_SLOPE}
OPERAND_KINDS = "whole", "column", "row", "one weight", "number"


def _operand(trial: Trial, kind: str, rows: int, width: int) -> tuple[Operand, Array]:
    if kind in ("whole", "column"):
        values = trial.normal(rows, width if kind == "whole" else 1)
        return Operand(trial.input(values)), values
    if kind == "number":
        return Operand(number=-1.25), np.array(-1.25)
    weight = trial.weight(width if kind == "row" else 1)
    return Operand(weight=weight), weight.values


def arithmetic(trial: Trial, shape: tuple[int, int], kinds: tuple[str, str] = ("whole", "whole")) -> None:
    (a, left), (b, right) = (_operand(trial, kind, *shape) for kind in kinds)
    for symbol, operator in _OPERATORS.items():
        out = trial.output(*shape)
        expected = np.broadcast_to(reference.arithmetic(symbol, left, right)[0], shape)
        trial.backend.arithmetic(operator, a, b, out)
        trial.expect(f"a {symbol} b", out, expected, terms=abs(expected), stored=abs(expected))


def functions(trial: Trial, shape: tuple[int, int], magnitude: float = 1.0) -> None:
    values, dy = trial.normal(*shape, deviation=magnitude), trial.normal(*shape)
    for name, operator in _FUNCTIONS.items():
        x = {"exp": values.clip(-80, 80), "log": abs(values), "sqrt": abs(values)}.get(name, values)
        expected, backward = reference.activate(x, name)
        results = [(operator, Operand(number=1.0), expected)]
        if name in _SLOPES:
            results.append((_SLOPES[name], Operand(trial.input(dy)), backward(dy)[0]))
        for code, factor, wanted in results:
            trial.backend.arithmetic(code, Operand(trial.input(x)), factor, out := trial.output(*shape))
            terms = abs(wanted)
            if name == "exp":  # an absolute error in x is a relative error in the result
                terms = terms * (1 + abs(x))
            elif name != "sqrt":
                terms = terms + (1 + abs(dy))
            trial.expect(f"operator {code}, for {name}", out, wanted, terms=terms, stored=abs(wanted))


def sums(trial: Trial, shape: tuple[int, int], centre: float = 0.0) -> None:
    x, weight = trial.rounded(centre + trial.normal(*shape)), trial.weight(shape[1], trainable=True)
    inputs, totals, maxima = trial.input(x), trial.output(shape[0], 1), trial.output(shape[0], 1)
    trial.backend.reduce_rows(inputs, totals, False)
    trial.backend.reduce_rows(inputs, maxima, True)
    trial.backend.add_column_sums(inputs, weight)
    expected = x.sum(1, keepdims=True)
    trial.expect("the rows' sums", totals, expected, terms=abs(x).sum(1, keepdims=True), stored=abs(expected))
    trial.expect("the rows' maxima", maxima, x.max(1, keepdims=True))
    trial.expect_added("weight.grad", weight, x.sum(0), abs(x).sum(0))
    trial.expect("the transposed shape", trial.backend.reshape(inputs, shape[::-1]), x.reshape(shape[::-1]))


def softmax_loss(
    trial: Trial, shape: tuple[int, int], smoothing: float = 0.0, magnitude: float = 1.0
) -> None:
    (rows, classes), x, scale = shape, trial.normal(*shape, deviation=magnitude), 0.37
    targets = trial.random.integers(classes, size=rows)
    losses = trial.float_output(rows)
    logits = trial.backend.upload(x)
    trial.backend.softmax_loss(logits, trial.integers(targets), smoothing, scale, losses, True)
    expected, backward = reference.cross_entropy(x, targets, smoothing)
    (gradient,), size = backward(np.full(rows, scale)), 1 + abs(x).max(1)
    trial.expect("losses", losses, expected, terms=size)
    trial.expect("the gradient", logits, gradient, terms=scale * size[:, None], stored=abs(gradient))


_EDGES = [{"shape": (70, 64)}, {"shape": (9, 131)}, {"shape": (0, 8)}, {"shape": (3, 1)}]

PROPERTIES = {
    "arithmetic": Property(
        arithmetic,
        [
            {"shape": (33, 40), "kinds": ("row", "whole")},
            {"shape": (9, 24), "kinds": ("whole", "column")},
            {"shape": (5, 13), "kinds": ("number", "one weight")},
            *_EDGES,
        ],
    ),
    "functions": Property(functions, [{"shape": (7, 24), "magnitude": 30.0}, *_EDGES]),
    "sums": Property(sums, [{"shape": (5, 300), "centre": -9.0}, *_EDGES]),
    "softmax_loss": Property(
        softmax_loss, [{"shape": (6, 37), "smoothing": 0.1, "magnitude": 30.0}, *_EDGES]
    ),
}
