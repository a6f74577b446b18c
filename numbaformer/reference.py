"""What every kernel must compute, in slow, obvious float64 NumPy. No code is shared with the kernels.

A differentiable function returns its result and the function that maps the result's gradient to the
gradients of its real-valued inputs. Nothing here checks its arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "activate", "adamw", "arithmetic", "attention", "attention_weights", "best_candidates",
    "binary_cross_entropy", "contrastive", "cross_entropy", "dropout_mask", "embedding", "feed_forward",
    "int4_rounded", "layer_norm", "linear", "log_softmax", "mean_rows", "position_bias",
    "position_cross_entropy", "recurrent", "rms_norm", "rotate", "soft_cross_entropy", "softmax",
    "squared_error", "swiglu", "unfold",
]  # fmt: skip

Array: TypeAlias = NDArray[np.float64]
Differentiated: TypeAlias = tuple[Array, Callable[[ArrayLike], tuple[Array, ...]]]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _real(values: ArrayLike) -> Array:
    return np.array(values, np.float64)


def _as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _sigmoid(z: Array) -> Array:
    return _real(np.exp(-np.logaddexp(0, -z)))


_FUNCTIONS: dict[str | None, tuple[Callable[..., Array], Callable[..., Array]]] = {  # each with its slope
    "tanh": (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "sigmoid": (_sigmoid, lambda z: _sigmoid(z) * _sigmoid(-z)),
    "exp": (np.exp, np.exp),
    "log": (np.log, np.reciprocal),
    "sqrt": (np.sqrt, lambda z: 0.5 / np.sqrt(z)),
}


def arithmetic(symbol: str, left: ArrayLike, right: ArrayLike) -> Differentiated:
    """`+`, `-`, `*` or `/`, broadcast as in NumPy. The backward gives (dleft, dright)."""
    a, b = _real(left), _real(right)
    out = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}[symbol](a, b)

    def unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
        padded = (1,) * (out.ndim - len(shape)) + shape
        return _real(gradient.sum(tuple(axis for axis, size in enumerate(padded) if size == 1))).reshape(
            shape
        )

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        slopes: dict[str, Any] = {"+": (1, 1), "-": (1, -1), "*": (b, a)}
        da, db = slopes.get(symbol) or (1 / b, -out / b)
        return unbroadcast(_real(dout) * da, a.shape), unbroadcast(_real(dout) * db, b.shape)

    return out, backward


def softmax(x: ArrayLike) -> Differentiated:
    """Over the last axis. The backward gives (dx,)."""
    out = np.exp(log_softmax(x))
    return out, lambda dout: (out * (_real(dout) - (_real(dout) * out).sum(-1, keepdims=True)),)


def position_bias(table: ArrayLike, buckets: ArrayLike, queries: int, keys: int) -> Differentiated:
    """`[heads, queries, keys]`, with the last query at the last key. The backward gives (dtable,)."""
    values, reach = _real(table), np.size(buckets) // 2
    distances = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    rows = np.asarray(buckets)[distances.clip(-reach, reach) + reach]

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dtable = np.zeros_like(values)
        np.add.at(dtable, rows, _real(dout).transpose(1, 2, 0))
        return (dtable,)

    return values[rows].transpose(2, 0, 1), backward


def activate(x: ArrayLike, activation: str | None) -> Differentiated:
    """Any function of `ops.activate`, or None for the identity. The backward gives (dx,)."""
    z = _real(x)
    if activation in _FUNCTIONS:
        function, slope = _FUNCTIONS[activation]
        return function(z), lambda dout: (_real(dout) * slope(z),)
    # Each of the others is z times a gate.
    if activation is None:
        gate, gate_slope = np.ones_like(z), np.zeros_like(z)
    elif activation == "relu":
        gate, gate_slope = _real(z > 0), np.zeros_like(z)
    elif activation == "silu":
        gate, gate_slope = _sigmoid(z), _sigmoid(z) * _sigmoid(-z)
    elif activation == "gelu":
        gate = _erfc(-z / math.sqrt(2)) / 2
        gate_slope = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    elif activation == "gelu_tanh":
        tanh = np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
        gate = (1 + tanh) / 2
        gate_slope = (1 - tanh**2) / 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * z**2)
    else:
        raise ValueError(f"unknown activation {activation!r}")
    return z * gate, lambda dout: (_real(dout) * (gate + z * gate_slope),)


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Differentiated:
    """x · weightᵀ + bias, with the weight `[out, in]`. The backward gives (dx, dweight, dbias)."""
    inputs, matrix = _real(x), _real(weight)

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dy = _real(dout)
        return dy @ matrix, _as_rows(dy).T @ _as_rows(inputs), _as_rows(dy).sum(0)

    return inputs @ matrix.T + _real(0 if bias is None else bias), backward


def feed_forward(
    x: ArrayLike, w1: ArrayLike, b1: ArrayLike, w2: ArrayLike, b2: ArrayLike, activation: str = "relu"
) -> Differentiated:
    """activation(x · w1ᵀ + b1) · w2ᵀ + b2. The backward gives (dx, dw1, db1, dw2, db2)."""
    widened, first_backward = linear(x, w1, b1)
    hidden, activation_backward = activate(widened, activation)
    out, second_backward = linear(hidden, w2, b2)

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dhidden, dw2, db2 = second_backward(dout)
        return (*first_backward(*activation_backward(dhidden)), dw2, db2)

    return out, backward


def recurrent(
    projected: ArrayLike, weight: ArrayLike, state: ArrayLike = 0.0, cell: ArrayLike = 0.0
) -> Differentiated:
    """The states along one sequence, given x · inputᵀ + bias, `[length, gates · units]`.

    One gate makes a simple RNN, and four an LSTM. The backward gives (dprojected, dweight).
    """
    inputs, matrix = _real(projected), _real(weight)
    units = matrix.shape[1]
    is_lstm = len(matrix) > units
    h, c, steps = np.zeros(units) + _real(state), np.zeros(units) + _real(cell), []
    out = np.zeros((len(inputs), units))
    for t, x in enumerate(inputs):
        z = (x + matrix @ h).reshape(-1, units)
        steps.append((h, c, z))
        if is_lstm:
            i, f, _, o = _sigmoid(z)
            c = f * c + i * np.tanh(z[2])
        h = out[t] = o * np.tanh(c) if is_lstm else np.tanh(z[0])

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dy, dz, dweight = _real(dout), np.zeros_like(inputs), np.zeros_like(matrix)
        dh, dc = np.zeros(units), np.zeros(units)
        for t, (h, c, z) in reversed(list(enumerate(steps))):
            dh = dh + dy[t]
            if is_lstm:
                (i, f, _, o), g = _sigmoid(z), np.tanh(z[2])
                squashed = np.tanh(f * c + i * g)
                dc = dc + dh * o * (1 - squashed**2)
                dgates = np.concatenate([dc * g, dc * c, dc * i, dh * squashed])
                dz[t] = dgates * np.concatenate([i * (1 - i), f * (1 - f), 1 - g**2, o * (1 - o)])
                dc = dc * f
            else:
                dz[t] = dh * (1 - out[t] ** 2)
            dweight += np.outer(dz[t], h)
            dh = dz[t] @ matrix
        return dz, dweight

    return out, backward


def layer_norm(x: ArrayLike, weight: ArrayLike, bias: ArrayLike, eps: float = 1e-5) -> Differentiated:
    """Normalise the last axis. The backward gives (dx, dweight, dbias)."""
    inputs, gain = _real(x), _real(weight)
    centred = inputs - inputs.mean(-1, keepdims=True)
    deviation = np.sqrt((centred**2).mean(-1, keepdims=True) + eps)
    normal = centred / deviation

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dy = _real(dout)
        dnormal = dy * gain
        dx = dnormal - dnormal.mean(-1, keepdims=True) - normal * (dnormal * normal).mean(-1, keepdims=True)
        return dx / deviation, _as_rows(dy * normal).sum(0), _as_rows(dy).sum(0)

    return normal * gain + _real(bias), backward


def rms_norm(x: ArrayLike, weight: ArrayLike, eps: float = 1e-5) -> Differentiated:
    """Scale the last axis to a mean square of 1. The backward gives (dx, dweight)."""
    inputs, gain = _real(x), _real(weight)
    root = np.sqrt((inputs**2).mean(-1, keepdims=True) + eps)
    normal = inputs / root

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dnormal = _real(dout) * gain
        dx = dnormal - normal * (dnormal * normal).mean(-1, keepdims=True)
        return dx / root, _as_rows(_real(dout) * normal).sum(0)

    return normal * gain, backward


def swiglu(x: ArrayLike) -> Differentiated:
    """g · sigmoid(g) · v, for the halves g and v of the last axis. The backward gives (dx,)."""
    gates, values = np.split(_real(x), 2, axis=-1)
    sigmoid = _sigmoid(gates)

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        slope = sigmoid + gates * sigmoid * (1 - sigmoid)
        return (np.concatenate([_real(dout) * values * slope, _real(dout) * gates * sigmoid], axis=-1),)

    return gates * sigmoid * values, backward


def rotate(x: ArrayLike, angles: ArrayLike) -> Differentiated:
    """Turn the points that the two halves of the last axis make. The backward gives (dx,)."""

    def turned(values: ArrayLike, by: Array) -> Array:
        real, imaginary = np.split(_real(values), 2, axis=-1)
        points = (real + 1j * imaginary) * np.exp(1j * by)
        return np.concatenate([points.real, points.imag], axis=-1)

    return turned(x, _real(angles)), lambda dout: (turned(dout, -_real(angles)),)


def attention_weights(
    q: ArrayLike,
    k: ArrayLike,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
) -> Array:
    """The softmax of the scores, `[batch, heads, queries, keys]`; all 0 for a query that sees no key."""
    queries, keys = _real(q), _real(k)
    keys = np.repeat(keys, queries.shape[1] // keys.shape[1], axis=1)
    scores = queries @ keys.swapaxes(2, 3) * (queries.shape[3] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + _real(bias)

    query_count, key_count = scores.shape[2:]
    distance = np.arange(key_count - query_count, key_count)[:, None] - np.arange(key_count)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    if causal:
        scores = np.where(distance >= 0, scores, -np.inf)
    if window is not None:
        scores = np.where(abs(distance) < window, scores, -np.inf)

    highest = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(highest == -np.inf, 0, highest))
    total = weights.sum(-1, keepdims=True)
    return _real(weights / np.where(total == 0, 1, total))


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    *,
    dropout: ArrayLike = 1.0,
) -> Differentiated:
    """Attention over `[batch, heads, length, head_size]`. The backward gives (dq, dk, dv).

    `dropout` multiplies the attention weights: 0 where one is dropped, and the survivors' scale elsewhere.
    """
    queries, keys, values, survival = _real(q), _real(k), _real(v), _real(dropout)
    batch, key_heads, key_count, head_size = keys.shape
    group = queries.shape[1] // key_heads
    factor = head_size**-0.5 if scale is None else scale
    weights = attention_weights(queries, keys, mask, bias, causal, window, scale)
    keys, values = np.repeat(keys, group, axis=1), np.repeat(values, group, axis=1)

    def sum_groups(gradient: Array) -> Array:
        return _real(gradient.reshape(batch, key_heads, group, key_count, head_size).sum(2))

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dy = _real(dout)
        dweights = dy @ values.swapaxes(2, 3) * survival
        dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True)) * factor
        dvalues = (weights * survival).swapaxes(2, 3) @ dy
        return dscores @ keys, sum_groups(dscores.swapaxes(2, 3) @ queries), sum_groups(dvalues)

    return (weights * survival) @ values, backward


def embedding(table: ArrayLike, ids: ArrayLike, scale: float = 1.0) -> Differentiated:
    """scale · table[ids]. The backward gives (dtable,)."""
    rows, chosen = _real(table), np.asarray(ids, np.int64)

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dtable = np.zeros_like(rows)
        np.add.at(dtable, chosen, scale * _real(dout))
        return (dtable,)

    return scale * rows[chosen], backward


def log_softmax(logits: ArrayLike) -> Array:
    """Log-probabilities along the last axis."""
    shifted = _real(logits) - _real(logits).max(-1, keepdims=True)
    return _real(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def cross_entropy(logits: ArrayLike, targets: ArrayLike, smoothing: float = 0.0) -> Differentiated:
    """The loss of each row of `[rows, classes]`, with label smoothing. The backward gives (dlogits,)."""
    log_probs = log_softmax(logits)
    classes = log_probs.shape[1]
    wanted = (1 - smoothing) * (np.asarray(targets)[:, None] == np.arange(classes)) + smoothing / classes
    return -(wanted * log_probs).sum(1), lambda dout: ((np.exp(log_probs) - wanted) * _real(dout)[:, None],)


def soft_cross_entropy(logits: ArrayLike, targets: ArrayLike) -> Differentiated:
    """The loss of each row, whose target is a distribution. The backward gives (dlogits,)."""
    log_probs, wanted = log_softmax(logits), _real(targets)
    return -(wanted * log_probs).sum(1), lambda dout: ((np.exp(log_probs) - wanted) * _real(dout)[:, None],)


def position_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, allowed: ArrayLike = True
) -> Differentiated:
    """The loss of each column of one sequence's `[length, columns]`. The backward gives (dlogits,)."""
    log_probs = log_softmax(np.where(allowed, _real(logits).T, -np.inf))
    is_target = np.asarray(targets)[:, None] == np.arange(log_probs.shape[1])
    return -log_probs[is_target], lambda dout: ((np.exp(log_probs) - is_target).T * _real(dout),)


def binary_cross_entropy(logits: ArrayLike, targets: ArrayLike) -> Differentiated:
    """The loss of each row, summed over its labels. The backward gives (dlogits,)."""
    z, t = _real(logits), _real(targets)
    losses = t * np.logaddexp(0, -z) + (1 - t) * np.logaddexp(0, z)
    return losses.sum(1), lambda dout: ((_sigmoid(z) - t) * _real(dout)[:, None],)


def squared_error(x: ArrayLike, targets: ArrayLike) -> Differentiated:
    """The loss of each row. The backward gives (dx,)."""
    errors = _real(x) - _real(targets)
    return (errors**2).sum(1), lambda dout: (2 * errors * _real(dout)[:, None],)


def contrastive(
    queries: ArrayLike, candidates: ArrayLike, matches: ArrayLike, excluded: ArrayLike, scale: float = 20.0
) -> Differentiated:
    """The loss of each query. The backward gives (dqueries, dcandidates)."""
    q, c = _real(queries), _real(candidates)
    is_match = np.asarray(matches)[:, None] == np.arange(len(c))
    log_probs = log_softmax(np.where(np.asarray(excluded) & ~is_match, -np.inf, scale * q @ c.T))

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dscores = scale * (np.exp(log_probs) - is_match) * _real(dout)[:, None]
        return dscores @ c, dscores.T @ q

    return -log_probs[is_match], backward


def mean_rows(x: ArrayLike, lengths: Sequence[int]) -> Differentiated:
    """The mean of each run of consecutive rows, or 0 for an empty run. The backward gives (dx,)."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    shares = (np.arange(len(lengths))[:, None] == owners) / np.maximum(lengths, 1)[:, None]
    return shares @ _real(x), lambda dout: (shares.T @ _real(dout),)


def unfold(x: ArrayLike, size: int, stride: int = 1) -> Differentiated:
    """For every `stride`th row of one sequence, the `size` rows round it. The backward gives (dx,)."""
    x = _real(x)
    wanted = np.arange(0, len(x), stride)[:, None] + np.arange(size) - size // 2
    picks = _real(wanted.reshape(-1, 1) == np.arange(len(x)))
    out = (picks @ x).reshape(len(wanted), size * x.shape[1])
    return out, lambda dout: (picks.T @ _real(dout).reshape(-1, x.shape[1]),)


def best_candidates(logits: ArrayLike, count: int) -> tuple[NDArray[np.intp], Array]:
    """Each row's likeliest columns, the lower first on a tie, and their log-probabilities."""
    ids = np.argsort(-_real(logits), axis=1, kind="stable")[:, :count]
    return ids, np.take_along_axis(log_softmax(logits), ids, axis=1)


def adamw(
    values: ArrayLike,
    gradients: ArrayLike,
    moments: tuple[ArrayLike, ArrayLike],
    step: int,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: ArrayLike = 0.0,
    clip_norm: float = math.inf,
) -> tuple[Array, tuple[Array, Array], float]:
    """Update number `step`, counted from 1: the new values, the new moments and the gradients' norm.

    Nothing moves if that norm is not finite.
    """
    w, g, m, v = _real(values), _real(gradients), _real(moments[0]), _real(moments[1])
    norm = math.sqrt((g**2).sum())
    if not math.isfinite(norm):
        return w, (m, v), norm
    g = g * min(1, clip_norm / (norm + 1e-6))
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g**2
    direction = m / (1 - betas[0] ** step) / (np.sqrt(v / (1 - betas[1] ** step)) + eps)
    return w * (1 - lr * _real(weight_decay)) - lr * direction, (m, v), norm


def _lowbias32(number: Any) -> Any:
    """On uint64 arrays, which hold any product of two 32-bit numbers."""
    number = number % 2**32
    number = (number ^ number // 2**16) * 0x7FEB352D % 2**32
    number = (number ^ number // 2**15) * 0x846CA68B % 2**32
    return number ^ number // 2**16


def dropout_mask(
    token_keys: ArrayLike, site: int, features: int, threshold: int, head: int = 0
) -> NDArray[np.bool_]:
    """`[tokens, features]`, True where dropout at a rate of `threshold / 65536` keeps a feature."""
    keys = (np.asarray(token_keys, np.int64) % 2**32).astype(np.uint64)
    starts = _lowbias32(_lowbias32(keys + site) + head)
    feature = np.arange(features, dtype=np.uint64)
    hashes = _lowbias32(starts[:, None] + feature // 2 * 0x9E3779B9)
    return np.asarray(np.where(feature % 2 == 0, hashes % 2**16, hashes // 2**16) >= threshold)


def int4_rounded(weight: ArrayLike) -> Array:
    """What int4 keeps of `[outputs, inputs]`: a level, times a byte for each 32, times an output's scale."""
    levels = np.array([-44, -36, -29, -23, -17, -12, -8, -4, 0, 4, 8, 13, 18, 24, 31, 39])
    rounded = _real(weight)
    scales = np.maximum(abs(rounded).max(1, keepdims=True) / (44 * 120), 1e-16)
    for start in range(0, rounded.shape[1], 32):
        group, tries = rounded[:, start : start + 32], []
        largest = np.take_along_axis(group, abs(group).argmax(1, keepdims=True), 1)
        for target in (-48, -46, -44, -42, -40, -37, 41, 39, 37):
            steps = np.clip(np.rint(largest / scales / target), -127, 127) * scales
            tries.append(levels[abs(group[..., None] - steps[..., None] * levels).argmin(2)] * steps)
        group[:] = np.array(tries)[((tries - group) ** 2).sum(2).argmin(0), np.arange(len(group))]
    return rounded
