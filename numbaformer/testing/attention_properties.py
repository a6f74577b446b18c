"""Properties of attention over packed sequences, forward and backward."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbaformer import reference
from numbaformer.kernels.protocol import (
    INT16_LENGTH,
    UNLIMITED,
    Attention,
    Columns,
    DistanceBias,
)
from numbaformer.testing.trial import FLOAT32_BOUND, Array, Property, Trial

_NAMES = ("queries", "keys", "values")
_LAYOUTS: dict[str, list[tuple[int, ...]]] = {
    "fused": [(0, 1, 2)],
    "paired": [(0,), (1, 2)],
    "separate": [(0,), (1,), (2,)],
}


def _side_by_side(parts: Sequence[Array], margin: int) -> Array:
    edge = np.full((len(parts[0]), margin), np.nan)
    return np.concatenate([edge, *parts, edge], axis=1)


def _lay_out(trial: Trial, parts: Sequence[Array], layout: str, margin: int, poison: bool) -> list[Columns]:
    """Queries, keys and values in shared buffers, between margins of NaN."""
    columns = []
    for group in _LAYOUTS[layout]:
        matrix = _side_by_side([parts[i] for i in group], margin)
        buffer, start = trial.output(*matrix.shape) if poison else trial.input(matrix), margin
        for i in group:
            columns.append(Columns(buffer, start, parts[i].shape[1]))
            start += parts[i].shape[1]
    return columns


def _make_bias(trial: Trial, axes: str, shape: tuple[int, ...]) -> tuple[Array, dict[str, Any]]:
    """A bias that varies along `axes`, letters of "shqk" in memory order: in full, and staged."""
    sizes = dict(zip("shqk", shape, strict=True))
    stored = trial.normal(*(max(sizes[axis], 1) for axis in axes), deviation=2)
    stored[trial.random.random(stored.shape) < 0.25] = -np.inf
    if "q" in axes:  # a query that sees nothing
        np.moveaxis(stored, axes.index("q"), 0)[sizes["q"] // 2] = -np.inf
    if "k" in axes:  # whole blocks of keys are hidden before the first that is not
        np.moveaxis(stored, axes.index("k"), 0)[: sizes["k"] // 2] = -np.inf
    strides = tuple(stored.strides[axes.index(a)] // stored.itemsize if a in axes else 0 for a in "shqk")
    flat = stored.ravel()
    fields = {"bias": trial.backend.stage(flat.astype(np.float32)), "bias_strides": strides}
    return flat[np.tensordot(strides, np.indices(shape), 1)], fields


def _place_keys(trial: Trial, lengths: list[int], cache: bool) -> tuple[list[int], int]:
    """Each sequence's first row, and the count of rows. In a cache, equal lengths share their rows."""
    if not cache:
        return np.cumsum([0, *lengths])[:-1].tolist(), sum(lengths)
    starts, rows = {}, 1
    for length in reversed(dict.fromkeys(lengths)):
        starts[length] = rows
        rows += length + int(trial.random.integers(1, 20))
    return [starts[length] for length in lengths], rows


def _expect_sequence(
    inputs: Sequence[Array], survival: Array, scale: float, **rules: Any
) -> list[tuple[Array, Array, Array]]:
    """For the output, dq, dk, dv and dscores: the expected values, and their `terms` and `operands`."""
    q, k, v, dout = inputs
    out, backward = reference.attention(q, k, v, scale=scale, dropout=survival, **rules)
    weights = reference.attention_weights(q, k, scale=scale, **rules)
    key_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    keys, values = np.repeat(k, group, axis=1), np.repeat(v, group, axis=1)

    def over_queries(factors: Array, rows: Array) -> Array:
        each_head = factors.swapaxes(2, 3) @ abs(rows)
        return np.asarray(each_head.reshape(1, key_heads, group, *k.shape[2:]).sum(2))

    def spread(shares: Array, dscores: Array) -> list[Array]:
        dq, dk = abs(scale) * dscores @ abs(keys), abs(scale) * over_queries(dscores, q)
        return [shares @ abs(values), dq, dk, over_queries(shares, dout), dscores]

    # An absolute error in a score is a relative error in its weight.
    score_terms = abs(scale * q) @ abs(keys).swapaxes(2, 3) + abs(rules["bias"])
    condition = 1 + np.where(weights > 0, score_terms, 0).max(-1, keepdims=True, initial=0)
    shares = weights * survival
    # Each row's dout · out is subtracted from its dweights, so the roundings in `out` reach the gradients.
    # They are independent, and add in quadrature.
    products = abs(dout) * (shares @ abs(values))
    dweight_terms = abs(dout) @ abs(values).swapaxes(2, 3) * survival + products.sum(-1, keepdims=True)
    dweights = dout @ values.swapaxes(2, 3) * survival - (dout * out).sum(-1, keepdims=True)
    inherited = 2 * np.linalg.norm(products, axis=-1, keepdims=True)
    terms = spread(shares * condition, weights * dweight_terms * condition)
    operands = spread(shares, weights * (abs(dweights) + inherited))
    return list(zip([out, *backward(dout), weights * dweights], terms, operands, strict=True))


def attention(
    trial: Trial,
    queries: list[int],
    head_size: int,
    keys: list[int] | None = None,
    heads: tuple[int, int] = (2, 2),
    causal: bool = False,
    window: int | None = None,
    bias: str = "",
    dropout: float = 0.0,
    layout: str = "",
    margin: int = 0,
    magnitude: float = 1.0,
    cache: bool = False,
    reach: int | None = None,
) -> None:
    """`queries` and `keys` are lengths, and `heads` counts the query heads and the key heads.

    With a `reach`, there is a bias by distance.
    """
    listed = cache and trial.random.random() < 0.7  # the keys lie anywhere, as those of beams do
    layout = layout or ("fused" if keys is None else "paired")
    keys = queries if keys is None else keys
    key_starts, key_rows = _place_keys(trial, keys, cache)
    tokens, scale = sum(queries), float(np.float32(0.9 * head_size**-0.5))
    q = trial.normal(tokens, heads[0] * head_size, deviation=magnitude)
    k, v, dout = *trial.normal(2, key_rows, heads[1] * head_size), trial.normal(*q.shape)
    unwritten = np.ones(key_rows, bool)
    for start, length in zip(key_starts, keys, strict=True):
        unwritten[start : start + length] = False
    k[unwritten] = v[unwritten] = np.nan

    shape = (len(queries), heads[0], max(queries, default=0), max(keys, default=0))
    full_bias, bias_fields = _make_bias(trial, bias, shape) if bias else (np.zeros(shape), {})
    table = trial.weight(5, heads[0], trainable=True)
    buckets = trial.random.integers(5, size=2 * (reach or 0) + 1)
    if reach is not None:
        bias_fields = {"distance_bias": DistanceBias(table, trial.integers(buckets))}
    rule, survival = trial.dropout(dropout, tokens, shape[3], heads[0])
    order = trial.random.permutation(key_rows) if listed else np.arange(key_rows)
    stored = q, k[order.argsort()], v[order.argsort()]
    query_columns, key_columns, value_columns = _lay_out(trial, stored, layout, margin, poison=False)
    problem = Attention(
        query_columns,
        key_columns,
        value_columns,
        trial.spans(queries),
        trial.spans(keys, key_starts),
        head_size,
        scale,
        behind=window or UNLIMITED,
        ahead=1 if causal else window or UNLIMITED,
        dropout=rule,
        key_rows=trial.integers(order) if listed else None,
        **bias_fields,
    )

    def by_head(rows: Array) -> Array:
        return rows.reshape(1, len(rows), rows.shape[1] // head_size, head_size).swapaxes(1, 2)

    # The output, dq, dk and dv, each [expected | terms | operands, rows, width]
    wanted = [np.zeros((3, *part.shape)) for part in (q, q, k, v)]
    dtable = np.zeros((3, *table.values.shape))
    for i, (query_count, key_count) in enumerate(zip(queries, keys, strict=True)):
        own = slice(sum(queries[:i]), sum(queries[: i + 1]))
        seen = slice(key_starts[i], key_starts[i] + key_count)
        inputs = [by_head(rows) for rows in (q[own], k[seen], v[seen], dout[own])]
        rules = {"causal": causal, "window": window, "bias": full_bias[i, :, :query_count, :key_count]}
        by_distance, to_table = reference.position_bias(table.values, buckets, query_count, key_count)
        rules |= {} if reach is None else {"bias": by_distance}
        *results, dscores = _expect_sequence(inputs, survival[:, own, :key_count], scale, **rules)
        dtable += [to_table(each[0])[0] for each in dscores]
        for whole, rows, result in zip(wanted, (own, own, seen, seen), results, strict=True):
            whole[:, rows] = np.concatenate(result).swapaxes(1, 2).reshape(whole[:, rows].shape)

    def expect(name: str, buffer: Any, expected: Array, terms: Array, operands: Array) -> None:
        trial.expect(name, buffer, expected, terms=terms, operands=operands, stored=abs(expected))

    out, log_sum_exp = trial.output(*q.shape), trial.float_output(tokens, heads[0])
    trial.backend.attention(problem, out, log_sum_exp)
    expect("out", out, *wanted[0])
    if cache or trial.worst.severity > 1:
        return
    dq, dk, dv = _lay_out(trial, (q, k, v), layout, margin, poison=True)
    trial.backend.attention_backward(problem, out, log_sum_exp, trial.input(dout), (dq, dk, dv))
    if reach is not None:
        trial.expect_added("the table's gradient", table, dtable[0], dtable[1], operands=dtable[2])
    for group in _LAYOUTS[layout]:
        name = f"the gradient of ({' | '.join(_NAMES[i] for i in group)})"
        sides = [_side_by_side([wanted[1 + i][kind] for i in group], margin) for kind in range(3)]
        expect(name, (dq, dk, dv)[group[0]].buffer, *sides)


def int16_attention(
    trial: Trial,
    queries: list[int],
    keys: list[int],
    head_size: int,
    heads: tuple[int, int] = (2, 2),
    window: int | None = None,
    outlier: float = 0.0,
    reach: int | None = None,
) -> None:
    """Causal attention to keys and values that were stored in 16 bits, if the back end can do so.

    An `outlier` is added to one feature of every key, and multiplies one of every value.
    """
    backend, tokens, slots = trial.backend, sum(queries), sum(keys)
    if (int16 := backend.int16_cache) is None:
        return
    q = trial.normal(tokens, heads[0], head_size)
    k, v = trial.normal(2, slots, heads[1], head_size)
    k[..., -1], v[..., 0] = trial.rounded(k[..., -1] + outlier), trial.rounded(v[..., 0] * (1 + outlier**2))
    v[::7] = 0
    width, scale = heads[1] * head_size, float(np.float32(head_size**-0.5))
    pairs = trial.input(np.concatenate([k, v], axis=1).reshape(slots, 2 * width))
    order = trial.integers(trial.random.permutation(slots + 3)[:slots])
    cache = trial.output(slots + 3, int16.width(heads[1], head_size))
    int16.store(Columns.of(pairs), head_size, cache, order)

    table = trial.weight(5, heads[0])
    buckets = trial.random.integers(5, size=2 * (reach or 0) + 1)
    problem = Attention(
        Columns.of(trial.input(q.reshape(tokens, heads[0] * head_size))),
        Columns(cache, 0, width),
        Columns(cache, width, width),
        trial.spans(queries),
        trial.spans(keys),
        head_size,
        scale,
        behind=window or UNLIMITED,
        ahead=1,
        key_rows=order,
        distance_bias=None if reach is None else DistanceBias(table, trial.integers(buckets)),
        is_int16=True,
    )
    backend.attention(problem, out := trial.output(tokens, heads[0] * head_size), None)

    expected, errors = np.zeros((2, *q.shape))
    for i, (query_count, key_count) in enumerate(zip(queries, keys, strict=True)):
        own, seen = slice(sum(queries[:i]), sum(queries[: i + 1])), slice(sum(keys[:i]), sum(keys[: i + 1]))
        own_q = q[own].swapaxes(0, 1)
        own_k, own_v = (np.repeat(each[seen].swapaxes(0, 1), heads[0] // heads[1], 0) for each in (k, v))
        bias = reference.position_bias(table.values, buckets, query_count, key_count)[0] * (reach is not None)
        rules: dict[str, Any] = {"causal": True, "window": window, "bias": bias}
        weights = reference.attention_weights(own_q[None], own_k[None], scale=scale, **rules)[0]
        expected[own] = (weights @ own_v).swapaxes(0, 1)
        errors[own] = _int16_errors(own_q * scale, own_k, own_v, weights).swapaxes(0, 1)
    trial.expect("out", out, expected.reshape(out.shape), terms=errors.reshape(out.shape) / FLOAT32_BOUND)


def _int16_errors(q: Array, k: Array, v: Array, weights: Array) -> Array:
    """A bound for each output. A feature is off by half a step at most, and such errors add in squares."""
    q_lengths, k_lengths, v_lengths = (np.linalg.norm(each, axis=-1, keepdims=True) for each in (q, k, v))
    score_errors = 3 * q_lengths * k_lengths.swapaxes(1, 2) / INT16_LENGTH
    shifts = weights * (score_errors + (weights * score_errors).sum(-1, keepdims=True))
    steps = weights @ v_lengths / INT16_LENGTH  # the weights may be rounded too, 64 with one scale
    return np.asarray(shifts @ abs(v) + 8 * steps)


PROPERTIES = {
    "attention": Property(
        attention,
        [
            {"queries": [15, 0, 31, 1], "head_size": 32},
            {"queries": [131, 20], "head_size": 64, "heads": (2, 1), "causal": True},
            {"queries": [7, 66, 3, 0], "keys": [70, 9, 0, 4], "head_size": 13, "heads": (4, 2), "margin": 3},
            {"queries": [33], "keys": [65], "head_size": 128, "heads": (1, 1), "magnitude": 60.0},
            {"queries": [64, 128], "head_size": 16, "heads": (1, 1), "margin": 8},
            {"queries": [17, 40], "keys": [33, 5], "head_size": 127, "layout": "separate"},
            {"queries": [0, 0], "head_size": 8},
            {"queries": [], "head_size": 8},
            {"queries": [0], "keys": [5], "head_size": 8},
            {"queries": [5], "keys": [0], "head_size": 1},
            {"queries": [520, 257], "head_size": 80, "causal": True},
            {"queries": [13, 14, 17, 2, 7, 0, 19, 9] * 2, "head_size": 24, "heads": (6, 3)},
        ],
    ),
    "attention_rules": Property(
        attention,
        [
            {"queries": [2, 9, 16], "keys": [5, 4, 16], "head_size": 32, "causal": True},
            {"queries": [140], "head_size": 16, "heads": (1, 1), "causal": True, "window": 20},
            {"queries": [135, 6], "keys": [70, 30], "head_size": 9, "heads": (2, 1), "window": 3},
            {"queries": [66], "keys": [150], "head_size": 64, "heads": (1, 1), "causal": True},
            {"queries": [12, 30], "head_size": 48, "window": 1},
            {"queries": [300], "head_size": 32, "window": 64, "magnitude": 60.0},
        ],
    ),
    "attention_bias": Property(
        attention,
        [
            {"queries": [9, 20], "keys": [14, 11], "head_size": 32, "bias": "shqk", "layout": "separate"},
            {"queries": [10, 10], "keys": [140, 66], "head_size": 16, "heads": (2, 1), "bias": "sk"},
            {"queries": [70], "head_size": 7, "causal": True, "bias": "kqh"},
            {"queries": [5, 3], "head_size": 64, "heads": (4, 2), "bias": "q"},
            {"queries": [130, 65], "head_size": 64, "bias": "qk", "window": 40, "dropout": 0.1},
        ],
    ),
    "attention_distances": Property(
        attention,
        [
            {"queries": [9, 0, 20], "head_size": 32, "reach": 4},
            {"queries": [1, 1], "keys": [30, 3], "head_size": 16, "causal": True, "cache": True, "reach": 9},
            {"queries": [70, 5], "keys": [75, 6], "head_size": 7, "heads": (4, 2), "window": 9, "reach": 20},
            {"queries": [600], "head_size": 8, "heads": (1, 1), "causal": True, "dropout": 0.1, "reach": 128},
        ],
    ),
    "attention_dropout": Property(
        attention,
        [
            {"queries": [15, 0, 27], "head_size": 32, "dropout": 0.5},
            {"queries": [70], "keys": [133], "head_size": 64, "heads": (2, 1), "dropout": 0.1},
            {"queries": [67, 5], "head_size": 11, "causal": True, "dropout": 0.5},
            {"queries": [3, 8], "keys": [21, 1], "head_size": 16, "dropout": 0.9, "bias": "hqk"},
        ],
    ),
    "attention_cache": Property(
        attention,
        [
            {"queries": [1, 1, 1, 1], "keys": [13, 13, 70, 13], "head_size": 32, "cache": True},
            {"queries": [1, 4], "keys": [131, 9], "head_size": 64, "causal": True, "cache": True},
            {"queries": [1, 1, 1], "keys": [5, 0, 33], "head_size": 13, "heads": (4, 2), "cache": True},
            {
                "queries": [1, 1],
                "keys": [90, 3],
                "head_size": 128,
                "causal": True,
                "window": 7,
                "cache": True,
            },
            {"queries": [66, 5, 5], "keys": [67, 20, 20], "head_size": 24, "margin": 3, "cache": True},
            {"queries": [1, 0, 1], "keys": [1100, 600, 512], "head_size": 40, "heads": (3, 1), "cache": True},
        ],
    ),
    "attention_int16": Property(
        int16_attention,
        [
            {"queries": [1, 1, 0, 1], "keys": [70, 1, 5, 1030], "head_size": 64, "heads": (6, 2)},
            {"queries": [300, 0, 17], "keys": [331, 2, 17], "head_size": 64, "heads": (3, 1)},
            {"queries": [1, 1], "keys": [131, 9], "head_size": 80, "window": 40, "outlier": 300.0},
            {"queries": [90, 3], "keys": [131, 9], "head_size": 41, "window": 40, "outlier": 300.0},
            {"queries": [1, 1], "keys": [30, 3], "head_size": 32, "reach": 9},
            {"queries": [20, 2], "keys": [30, 3], "head_size": 128, "reach": 9},
        ],
    ),
}
