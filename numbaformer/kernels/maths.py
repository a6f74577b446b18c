"""Element-wise maths, written once for every back end.

As it stands this runs on NumPy arrays (float32, and uint32 for the hashes). A back end compiles the
functions in `SHARED` for its register tiles, giving its own meaning to the operators, `abs`, `exp2`
and `where`. There, integers are 32 bits wide and wrap, `>>` brings in zeros, and a Python number
takes the type of the tile that it meets.
"""

import math
from typing import Any, TypeAlias

import numpy as np

Values: TypeAlias = Any

LOG2_E = math.log2(math.e)
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio: its multiples are spread evenly
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_LINEAR


def exp2(x: Values) -> Values:
    """2**x. The functions here pass it nothing above 0."""
    return np.exp2(x)


def where(condition: Values, yes: Values, no: Values) -> Values:
    return np.where(condition, yes, no)


def relu(x: Values) -> Values:
    return where(x < 0.0, 0.0, x)  # this way round, NaN stays NaN


def relu_slope(x: Values) -> Values:
    """The same at relu(x) as at x, so the backward pass needs only the output."""
    return where(x > 0.0, 1.0, 0.0)


def _bell(x: Values) -> Values:
    return exp2(x * x * (-0.5 * LOG2_E))


def _normal_cdf(x: Values, bell: Values) -> Values:
    """Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8."""
    t = 1.0 / (abs(x) * 0.2316419 + 1.0)
    series = (((t * 1.330274429 - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.319381530
    tail = series * t * bell * _NORMAL_PEAK
    return where(x < 0.0, tail, 1.0 - tail)


def gelu(x: Values) -> Values:
    return x * _normal_cdf(x, _bell(x))


def gelu_slope(x: Values) -> Values:
    bell = _bell(x)
    return _normal_cdf(x, bell) + x * bell * _NORMAL_PEAK


def sigmoid(x: Values) -> Values:
    """1 / (1 + exp(-x)), in a form that cannot overflow."""
    small = exp2(abs(x) * -LOG2_E)
    return where(x < 0.0, small, 1.0) / (small + 1.0)


def sigmoid_slope(x: Values) -> Values:
    gate = sigmoid(abs(x) * -1.0)
    return gate * (1.0 - gate)


def exp(x: Values) -> Values:
    """Of any sign. Halving the exponent keeps `exp2` within its range wherever the result is finite."""
    small = exp2(abs(x) * (-0.5 * LOG2_E))
    root = where(x > 0.0, 1.0 / small, small)
    return root * root


def silu(x: Values) -> Values:
    return x * sigmoid(x)


def silu_slope(x: Values) -> Values:
    gate = sigmoid(x)
    return gate + gate * (1.0 - gate) * x


def tanh(x: Values) -> Values:
    """Near 0 the subtraction would lose the digits, so Taylor's series takes over."""
    square = x * x
    series = ((square * (-17 / 315) + 2 / 15) * square - 1 / 3) * square * x + x
    return where(square < 0.04, series, sigmoid(x + x) * 2.0 - 1.0)


def tanh_slope(x: Values) -> Values:
    return sigmoid_slope(x + x) * 4.0


def _tanh_gate(x: Values) -> Values:
    """(1 + tanh(u)) / 2, which is the logistic function of 2u."""
    return sigmoid(x * (x * x * _TANH_CUBIC + _TANH_LINEAR))


def gelu_tanh(x: Values) -> Values:
    return x * _tanh_gate(x)


def gelu_tanh_slope(x: Values) -> Values:
    gate = _tanh_gate(x)
    return gate + gate * (1.0 - gate) * x * (x * x * (3 * _TANH_CUBIC) + _TANH_LINEAR)


def lstm(z: Values, before: Values) -> tuple[Values, Values, Values]:
    """From the four sums z and the cell `before`: the gates' activations, the new cell and the new state."""
    admit, keep, candidate, show = sigmoid(z[0]), sigmoid(z[1]), tanh(z[2]), sigmoid(z[3])
    cell = keep * before + admit * candidate
    return (admit, keep, candidate, show), cell, show * tanh(cell)


def lstm_backward(
    gates: Values, before: Values, cell: Values, dstate: Values, dcell: Values
) -> tuple[Values, Values]:
    """The gradients of z and of the cell `before`. `dcell` is what later tokens pass back to `cell`."""
    admit, keep, candidate, show = gates
    squashed = tanh(cell)
    total = dcell + dstate * show * (1.0 - squashed * squashed)
    dz = (
        total * candidate * admit * (1.0 - admit),
        total * before * keep * (1.0 - keep),
        total * admit * (1.0 - candidate * candidate),
        dstate * squashed * show * (1.0 - show),
    )
    return dz, total * keep


def mix(bits: Values) -> Values:
    """Scramble 32 bits, with the shifts and multipliers of the `lowbias32` hash."""
    first = (bits ^ (bits >> 16)) * 0x7FEB352D
    second = (first ^ (first >> 15)) * 0x846CA68B
    return second ^ (second >> 16)


def row_hash(token_keys: Values, site: Values, head: Values) -> Values:
    """Where one token's draws start, for one dropout of the step and one attention head."""
    return mix(mix(token_keys + site) + head)


def keeps(row: Values, features: Values, threshold: Values) -> Values:
    """Whether dropout spares a feature. One hash gives 16 bits each to two neighbours."""
    bits = mix(row + (features >> 1) * _GOLDEN)
    return ((bits >> ((features & 1) << 4)) & 0xFFFF) >= threshold


def visible(query: Values, key: Values, behind: Values, ahead: Values) -> Values:
    """The mask rule on signed positions. Causal attention has `ahead` = 1; a window limits both."""
    return (query - key < behind) & (key - query < ahead)


SHARED = (
    relu, relu_slope, _bell, _normal_cdf, gelu, gelu_slope, sigmoid, sigmoid_slope, exp, silu, silu_slope,
    tanh, tanh_slope, _tanh_gate, gelu_tanh, gelu_tanh_slope, lstm, lstm_backward, mix, row_hash, keeps,
    visible,
)  # fmt: skip
