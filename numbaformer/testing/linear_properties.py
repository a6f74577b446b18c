"""Properties of the matrix multiplies, their epilogues and the fused cross-entropy."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numbaformer import reference
from numbaformer.kernels import QUANTISED
from numbaformer.kernels.protocol import (
    ACTIVATIONS,
    INT4_LEVELS,
    INT8_GROUP,
    INT8_LENGTH,
    INT8_LEVELS,
    Buffer,
    Epilogue,
)
from numbaformer.testing.trial import FLOAT32_BOUND, Array, HeldWeight, Property, Trial

_STEEPEST = 1.13  # no activation's slope is greater


def _check_epilogue(
    trial: Trial,
    kernel: Callable[[Buffer, Epilogue], None],
    z: Array,
    terms: Array,
    activation: str | None = None,
    saved: bool = False,
    slope: bool = False,
    dropout: float = 0.0,
    residual: bool = False,
) -> None:
    """Run a kernel whose result before the epilogue is `z`."""
    rows, columns = z.shape
    slope_at, added = trial.normal(rows, columns, deviation=2), trial.normal(rows, columns) * residual
    slope_at[:, ::5] = 0  # ReLU's own output serves as `slope_at`, so its slope at 0 matters
    rule, (survival,) = trial.dropout(dropout, rows, columns)
    epilogue = Epilogue(
        ACTIVATIONS[activation],
        trial.output(rows, columns) if saved else None,
        trial.input(slope_at) if slope else None,
        rule,
        trial.input(added) if residual else None,
    )
    out = trial.output(rows, columns)
    kernel(out, epilogue)

    if saved:
        trial.expect("saved", epilogue.saved, z, terms=terms, stored=abs(z))
    if slope:
        (activated,) = reference.activate(slope_at, activation)[1](z)
    else:
        activated = reference.activate(z, activation)[0]
    gain = _STEEPEST * survival
    expected = activated * survival + added
    trial.expect("out", out, expected, terms=gain * terms + abs(added), stored=gain * abs(z) + abs(added))


def linear(
    trial: Trial,
    shape: tuple[int, int, int],
    bias: bool = True,
    magnitude: float = 1.0,
    updated: bool = False,
    loaded: str = "",
    **epilogue: Any,
) -> None:
    rows, inputs, outputs = shape
    x = trial.normal(rows, inputs, deviation=magnitude)
    weight, offset = trial.weight(outputs, inputs, deviation=inputs**-0.5), trial.weight(outputs)

    def kernel(out: Buffer, epilogue: Epilogue) -> None:
        trial.backend.linear(trial.input(x), weight, offset if bias else None, out, epilogue)

    if updated:
        kernel(trial.output(rows, outputs), Epilogue())
        trial.rewrite(weight)
        trial.rewrite(offset)
    # bfloat16's few digits make exact ties, which a quantiser and its reference may settle differently.
    trial.load(weight, "float32" if loaded and trial.backend.precision in QUANTISED else loaded)
    values = _rounded_to_int4(trial, weight) if trial.backend.precision == "int4" else weight.values
    z = reference.linear(x, values, offset.values * bias)[0]
    terms = reference.linear(abs(x), abs(values), abs(offset.values) * bias)[0]
    if trial.backend.precision in QUANTISED:
        terms = terms + _quantisation_error(trial, x, values) / FLOAT32_BOUND
    _check_epilogue(trial, kernel, z, terms, **epilogue)


def linear_for_encoders(trial: Trial, **case: Any) -> None:
    """In int8 its bound follows the back end's `widest_group`."""
    trial.backend = trial.backend.for_encoders
    linear(trial, **case)


def _by_strand(values: Array) -> Array:
    """`[rows, groups, pairs, 2 strands, 2]`, with zeros up to a whole group."""
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % INT8_GROUP)))
    return padded.reshape(len(values), padded.shape[1] // INT8_GROUP, INT8_GROUP // 4, 2, 2)


def _strand_lengths(values: Array) -> Array:
    """The longer strand's in each group."""
    return np.asarray(np.sqrt((_by_strand(values) ** 2).sum((2, 4)).max(2)))


def _rounded_to_int4(trial: Trial, weight: HeldWeight) -> Array:
    """The back end's own rounding. It may break ties otherwise than the reference, but must lose no more."""
    stored = replace(weight, packed={})
    stored.storage = str(trial.backend.pack(stored, weight.values))
    found, expected = trial.backend.unpack(stored), reference.int4_rounded(weight.values)
    lost, least = (((each - weight.values) ** 2).sum(1) for each in (found, expected))
    trial.compare("the squared error of int4", lost, least, terms=(weight.values**2).sum(1))
    return found.astype(np.float64)


def _quantisation_error(trial: Trial, x: Array, weight: Array) -> Array:
    """An operand moves by half a step at most. A step is the least that keeps every strand within its length,
    and within the levels each weight of a row, or in a group of x the sizes of each pair together. In a
    wider group of x, it is the least that keeps each value within the levels.
    """
    pairs, widest_group = abs(_by_strand(x)).sum(4).max((2, 3)), trial.backend.widest_group
    x_steps = np.maximum(pairs / INT8_LEVELS, _strand_lengths(x) / INT8_LENGTH)
    x_error = np.repeat(x_steps, INT8_GROUP, axis=1)[:, : x.shape[1]] / 2
    for start in range(0, x.shape[1], widest_group):
        part = np.s_[:, start : start + widest_group]
        x_error[part] = np.maximum(x_error[part], abs(x[part]).max(1, keepdims=True) / INT8_LEVELS / 2)
    steps = np.maximum(abs(weight).max(1) / INT8_LEVELS, _strand_lengths(weight).max(1) / INT8_LENGTH)
    weight_error = steps / 2 * (trial.backend.precision == "int8")  # in int4 they come rounded
    return np.asarray(x_error @ abs(weight).T + np.outer((abs(x) + x_error).sum(1), weight_error))


def linear_on_a_grid(trial: Trial, shape: tuple[int, int, int], extreme: bool = False) -> None:
    """Whole numbers that reach int8's levels, times a power of 2 a group, lose nothing in any precision.

    The `extreme` ones have the longest strands, and parallel ones, so their sums come nearest to 16 bits.
    """
    rows, inputs, outputs = shape
    top = math.isqrt((INT8_LENGTH**2 - INT8_LEVELS**2) // (INT8_GROUP // 2 - 2))
    x, values = (
        trial.random.integers(-top, top + 1, (count, inputs)).astype(float) for count in (rows, outputs)
    )
    for each in (x, values):
        if extreme:
            each[:] = top
        each[:, ::INT8_GROUP], each[:, 1::INT8_GROUP] = INT8_LEVELS, 0
        each[1::2] *= -1
    x *= np.repeat(2.0 ** trial.random.integers(-8, 8, (rows, inputs)), INT8_GROUP, axis=1)[:, :inputs]
    weight, out = trial.weight(outputs, inputs), trial.output(rows, outputs)
    if trial.backend.precision == "int4":  # its own grid: levels, times a factor for each group
        values = trial.random.choice(INT4_LEVELS[: 1 if extreme else None], values.shape).astype(float)
        factors = trial.random.integers(-120, 121, values.shape).repeat(INT8_GROUP, axis=1)[:, :inputs]
        values[:, ::INT8_GROUP], factors[:, :INT8_GROUP] = INT4_LEVELS[0], 120
        values *= factors
    trial.backend.write(weight.data, values.astype(np.float32))
    trial.backend.linear(trial.input(x), weight, None, out, Epilogue())
    trial.expect("out", out, x @ values.T, terms=abs(x) @ abs(values).T, stored=abs(x @ values.T))


def linear_input_gradient(
    trial: Trial,
    shape: tuple[int, int, int],
    magnitude: float = 1.0,
    updated: bool = False,
    loaded: str = "",
    **epilogue: Any,
) -> None:
    rows, inputs, outputs = shape
    dy = trial.normal(rows, outputs, deviation=magnitude)
    weight = trial.weight(outputs, inputs, deviation=outputs**-0.5)

    def kernel(dx: Buffer, epilogue: Epilogue) -> None:
        trial.backend.linear_input_gradient(trial.input(dy), weight, dx, epilogue)

    if updated:
        kernel(trial.output(rows, inputs), Epilogue())
        trial.rewrite(weight)
    trial.load(weight, loaded)
    z = reference.linear(np.zeros((rows, inputs)), weight.values)[1](dy)[0]
    _check_epilogue(trial, kernel, z, abs(dy) @ abs(weight.values), **epilogue)


def linear_weight_gradient(
    trial: Trial, shape: tuple[int, int, int], bias: bool = True, frozen: str = "", magnitude: float = 1.0
) -> None:
    rows, inputs, outputs = shape
    x, dy = trial.normal(rows, inputs, deviation=magnitude), trial.normal(rows, outputs)
    weight = trial.weight(outputs, inputs, trainable="weight" not in frozen)
    offset = trial.weight(outputs, trainable="bias" not in frozen) if bias else None
    trial.backend.linear_weight_gradient(trial.input(dy), trial.input(x), weight, offset)
    _, dweight, dbias = reference.linear(x, weight.values)[1](dy)
    trial.expect_added("weight.grad", weight, dweight, abs(dy).T @ abs(x))
    trial.expect_added("bias.grad", offset, dbias, abs(dy).sum(0))


def elementwise(trial: Trial, shape: tuple[int, int], magnitude: float = 2.0, **epilogue: Any) -> None:
    x = trial.normal(*shape, deviation=magnitude)

    def kernel(out: Buffer, epilogue: Epilogue) -> None:
        trial.backend.elementwise(trial.input(x), out, epilogue)

    _check_epilogue(trial, kernel, x, abs(x), **epilogue)


def cross_entropy(
    trial: Trial,
    shape: tuple[int, int, int],
    bias: bool = True,
    smoothing: float = 0.0,
    backward: bool = True,
    frozen: str = "",
    magnitude: float = 1.0,
    updated: bool = False,
) -> None:
    rows, width, classes = shape
    x, scale = trial.normal(rows, width, deviation=magnitude), 0.37
    weight = trial.weight(classes, width, deviation=width**-0.5, trainable="weight" not in frozen)
    offset = trial.weight(classes, trainable="bias" not in frozen) if bias else None
    targets = trial.random.integers(classes, size=rows)
    targets[:1], targets[-1:] = 0, classes - 1
    losses, dx = trial.float_output(rows), trial.output(rows, width) if backward else None
    arguments = (trial.input(x), weight, offset, trial.integers(targets), smoothing, scale)
    if updated:
        trial.backend.cross_entropy(*arguments, trial.float_output(rows), None)
        trial.rewrite(weight)
    trial.backend.cross_entropy(*arguments, losses, dx)

    offsets = np.zeros(classes) if offset is None else offset.values
    logits, projection_backward = reference.linear(x, weight.values, offsets)
    expected, loss_backward = reference.cross_entropy(logits, targets, smoothing)
    logit_terms, spread = reference.linear(abs(x), abs(weight.values), abs(offsets))
    logit_terms, largest = 1 + logit_terms.max(1), abs(logits).max(1)
    trial.expect("losses", losses, expected, terms=logit_terms, stored=largest)
    if not backward:
        trial.expect_added("weight.grad", weight, np.zeros(()), np.zeros(()))
        trial.expect_added("bias.grad", offset, np.zeros(()), np.zeros(()))
        return

    # An absolute error in a logit is a relative error in its probability. Logits may be stored.
    (dlogits,) = loss_backward(np.full(rows, scale))
    shares, storage = scale * np.exp(reference.log_softmax(logits)), trial.format.storage_bound
    gradients = projection_backward(dlogits)
    terms = spread(abs(dlogits) + shares * logit_terms[:, None])
    operands = spread(abs(dlogits))
    stored = spread(shares * np.expm1(storage * largest)[:, None] / storage)
    stored_dx = stored[0] + abs(gradients[0])
    trial.expect("dx", dx, gradients[0], terms=terms[0], operands=operands[0], stored=stored_dx)
    for i, name, held in ((1, "weight.grad", weight), (2, "bias.grad", offset)):
        trial.expect_added(name, held, gradients[i], terms[i], operands=operands[i], stored=stored[i])


# A shape is (rows, inputs, outputs).
PROPERTIES = {
    "linear": Property(
        linear,
        [
            {"shape": (130, 72, 136), "activation": "gelu", "saved": True, "dropout": 0.1, "residual": True},
            {"shape": (67, 37, 131), "activation": "relu", "dropout": 0.5, "residual": True, "updated": True},
            {"shape": (5, 129, 3), "activation": "gelu_tanh", "saved": True, "bias": False},
            {"shape": (0, 8, 8), "dropout": 0.1, "residual": True},
            {"shape": (128, 128, 64), "bias": False, "updated": True},
            {"shape": (1, 1, 1), "activation": "gelu", "magnitude": 1e3},
            {"shape": (3, 1100, 70), "activation": "gelu_tanh", "magnitude": 30.0},
            {"shape": (1, 256, 1000)},
            {"shape": (3, 422, 131), "loaded": "bfloat16", "activation": "gelu", "residual": True},
            {"shape": (67, 422, 70), "loaded": "bfloat16"},
            {"shape": (9, 37, 20), "loaded": "bfloat16"},
            {"shape": (600, 264, 520), "activation": "relu", "dropout": 0.1},
        ],
    ),
    "linear_for_encoders": Property(
        linear_for_encoders,
        [
            {"shape": (145, 256, 128), "activation": "gelu", "residual": True, "updated": True},
            {"shape": (307, 768, 384), "residual": True},
            {"shape": (144, 512, 256), "bias": False, "magnitude": 1e3},
            {"shape": (155, 768, 128), "activation": "relu", "saved": True, "dropout": 0.1},
            {"shape": (150, 384, 130)},
            {"shape": (17, 128, 3), "activation": "gelu_tanh", "residual": True},
        ],
    ),
    "linear_on_a_grid": Property(
        linear_on_a_grid,
        [
            {"shape": (7, 100, 70), "extreme": True},
            {"shape": (1, 37, 131)},
            {"shape": (50, 64, 9)},
            {"shape": (13, 1700, 20)},
            {"shape": (2, 1700, 20), "extreme": True},
            {"shape": (1, 1, 1)},
        ],
    ),
    "linear_input_gradient": Property(
        linear_input_gradient,
        [
            {"shape": (130, 136, 72), "activation": "gelu", "slope": True, "dropout": 0.1},
            {"shape": (67, 131, 37), "activation": "relu", "slope": True, "residual": True, "updated": True},
            {"shape": (5, 3, 129), "activation": "gelu_tanh", "slope": True, "dropout": 0.5},
            {"shape": (0, 8, 8), "residual": True},
            {"shape": (128, 64, 128), "residual": True, "updated": True},
            {"shape": (1, 1, 1), "magnitude": 1e3},
            {"shape": (3, 70, 1100)},
            {"shape": (19, 70, 421), "loaded": "bfloat16", "residual": True},
            {"shape": (67, 131, 37), "loaded": "float32", "activation": "relu", "slope": True},
            {"shape": (600, 520, 264), "activation": "relu", "slope": True},
        ],
    ),
    "linear_weight_gradient": Property(
        linear_weight_gradient,
        [
            {"shape": (75, 72, 136)},
            {"shape": (131, 67, 37), "magnitude": 1e3},
            {"shape": (9, 5, 130), "frozen": "weight"},
            {"shape": (0, 8, 8)},
            {"shape": (1100, 16, 24), "frozen": "bias"},
            {"shape": (128, 128, 64), "bias": False},
            {"shape": (1, 1, 1)},
            {"shape": (2500, 264, 136)},
        ],
    ),
    "elementwise": Property(
        elementwise,
        [
            {"shape": (33, 72), "activation": "gelu", "saved": True, "dropout": 0.1, "residual": True},
            {"shape": (7, 131), "activation": "gelu_tanh", "slope": True, "dropout": 0.5},
            {"shape": (130, 3), "activation": "relu", "residual": True},
            {"shape": (9, 40), "activation": "tanh"},
            {"shape": (9, 40), "activation": "tanh", "slope": True},
            {"shape": (0, 8), "dropout": 0.1},
            {"shape": (16, 64), "activation": "relu", "slope": True, "residual": True},
            {"shape": (9, 17), "activation": "gelu", "slope": True},
            {"shape": (9, 17), "activation": "gelu_tanh", "magnitude": 1e3},
            {"shape": (600, 520), "dropout": 0.9},
        ],
    ),
    "cross_entropy": Property(
        cross_entropy,
        [
            {"shape": (70, 32, 136), "smoothing": 0.1, "bias": False},
            {"shape": (19, 13, 301), "smoothing": 0.1, "updated": True},
            {"shape": (5, 24, 67), "backward": False, "magnitude": 40.0},
            {"shape": (0, 8, 8)},
            {"shape": (33, 16, 2), "frozen": "weight"},
            {"shape": (3, 1, 1), "smoothing": 0.5},
            {"shape": (9, 40, 1003), "frozen": "bias", "magnitude": 40.0},
            {"shape": (700, 64, 5001), "smoothing": 0.1},
        ],
    ),
}
