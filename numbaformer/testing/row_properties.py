"""Properties of memory, and of the kernels that work a row or an element at a time."""

import math

import numpy as np

from numbaformer import reference
from numbaformer.kernels.protocol import AdamWStep, Columns, Indices, Norm
from numbaformer.testing.trial import Property, Trial


def memory(trial: Trial, shape: tuple[int, int]) -> None:
    backend, values = trial.backend, trial.random.normal(size=shape).astype(np.float32)
    strided = np.repeat(values.T, 2, axis=1)[:, ::2].T
    strided.flags.writeable = False
    uploaded = backend.upload(strided)
    backend.download(uploaded)[...] = np.nan  # the caller owns that array
    trial.expect("an upload", uploaded, values, stored=abs(values))

    numbers = trial.random.integers(-(2**31), 2**31, shape, np.int32)
    scratch = numbers.copy()
    staged = backend.stage(scratch), backend.stage(values)
    scratch[...] = 0
    trial.expect("staged integers", staged[0], numbers)
    trial.expect("staged floats", staged[1], values)

    for dtype, downloaded in ((None, np.float32), (np.float32, np.float32), (np.int32, np.int32)):
        buffer = backend.empty(shape, dtype)
        fits = tuple(buffer.shape) == shape and backend.download(buffer).dtype == downloaded
        trial.compare(f"whether empty({shape}, {dtype}) has that shape and type", np.array([fits]), [True])

    whole = np.zeros(128 + values.size)
    flat = backend.zeros(whole.size)
    backend.write(backend.view(flat, 64, shape), values)
    whole[64:-64] = values.ravel()
    trial.expect("zeros, after a write to a view", flat, whole)


def layer_norm(
    trial: Trial,
    shape: tuple[int, int],
    residual: bool = False,
    frozen: str = "",
    magnitude: float = 1.0,
    centre: float = 0.0,
    eps: float = 1e-5,
) -> None:
    rows, width = shape
    x, dy = trial.rounded(centre + trial.normal(*shape, deviation=magnitude)), trial.normal(*shape)
    added = trial.normal(*shape) * residual
    weight = trial.weight(width, trainable="weight" not in frozen)
    bias = trial.weight(width, trainable="bias" not in frozen)
    norm = Norm(weight, None if frozen == "no bias" else bias, eps, centred=True)
    inputs, out, statistics = trial.input(x), trial.output(*shape), trial.float_output(rows, 2)
    trial.backend.layer_norm(inputs, norm, out, statistics)

    expected, backward = reference.layer_norm(x, weight.values, bias.values * bool(norm.bias), eps)
    mean, size = x.mean(1, keepdims=True), abs(x).mean(1, keepdims=True)
    inverse = 1 / np.sqrt(x.var(1, keepdims=True) + eps)
    # The mean may be off by 16 roundings. That is far less than E[x²] - E[x]² loses.
    condition, normal = 1 + size * inverse / 8, 1 + abs(x - mean) * inverse
    statistic_terms = np.hstack([size, inverse * condition])
    trial.expect("statistics", statistics, np.hstack([mean, inverse]), terms=statistic_terms)
    terms = condition * normal * abs(weight.values) + abs(bias.values)
    trial.expect("out", out, expected, terms=terms, stored=abs(expected))
    if trial.worst.severity > 1:
        return

    dx, carried = trial.output(*shape), trial.input(added) if residual else None
    trial.backend.layer_norm_backward(trial.input(dy), inputs, norm, statistics, dx, carried)
    dinputs, dweight, dbias = backward(dy)
    dnormal = abs(dy * weight.values)
    terms = condition * inverse * (dnormal + normal * (dnormal * normal).mean(1, keepdims=True))
    trial.expect("dx", dx, dinputs + added, terms=terms + abs(added), stored=abs(dinputs) + abs(added))
    trial.expect_added("weight.grad", weight, dweight, (abs(dy) * condition * normal).sum(0))
    trial.expect_added("bias.grad", bias, dbias, abs(dy).sum(0))


def embed(
    trial: Trial, shape: tuple[int, int], vocabulary: int, positioned: bool = True, dropout: float = 0.0
) -> None:
    tokens, width = shape
    table, position_table = trial.weight(vocabulary, width, trainable=True), trial.weight(11, width)
    ids, positions = trial.random.integers(vocabulary, size=tokens), trial.random.integers(11, size=tokens)
    ids[:1], ids[-1:] = vocabulary - 1, 0
    rule, (survival,) = trial.dropout(dropout, tokens, width)
    scale, out, staged = math.sqrt(width), trial.output(*shape), trial.integers(ids)
    placed = position_table if positioned else None
    trial.backend.embed(table, staged, scale, placed, trial.integers(positions), rule, out)

    rows, backward = reference.embedding(table.values, ids, scale)
    places = position_table.values[positions] * positioned
    expected = (rows + places) * survival
    trial.expect("out", out, expected, terms=(abs(rows) + abs(places)) * survival, stored=abs(expected))

    dy, order = trial.normal(*shape), trial.integers(np.argsort(ids, kind="stable"))
    trial.backend.embed_backward(trial.input(dy), Indices(staged, order), scale, table)
    trial.expect_added("table.grad", table, backward(dy)[0], backward(abs(dy))[0])


def best_candidates(
    trial: Trial, shape: tuple[int, int], count: int, kind: str = "plain", magnitude: float = 1.0
) -> None:
    (rows, columns), count = shape, min(count, shape[1])
    logits = trial.normal(*shape, deviation=magnitude)
    if kind == "ties":
        logits = np.rint(logits) + 0.0  # with no negative zeros
        logits[:1] = 3
    elif kind == "infinite":
        logits[:, : columns - 1 - columns // 8] = -np.inf
    elif kind == "nan":
        logits[trial.random.random(shape) < 0.3] = logits[:1] = np.nan
    ids, log_probs = trial.backend.empty((rows, count), np.int32), trial.float_output(rows, count)
    trial.backend.best_candidates(trial.input(logits), ids, log_probs)

    found = trial.backend.download(ids)
    trial.compare("ids", found, found.clip(0, columns - 1))
    sound = ~np.isnan(logits).any(1)
    best, expected = reference.best_candidates(logits[sound], count)
    trial.compare("ids", found[sound], best)
    terms = 1 + abs(expected) + abs(logits[sound].max(1, keepdims=True))
    trial.compare("log_probs", trial.backend.download(log_probs)[sound], expected, terms=terms)


def mean_rows(trial: Trial, lengths: list[int], width: int) -> None:
    x, dy, spans = trial.normal(sum(lengths), width), trial.normal(len(lengths), width), trial.spans(lengths)
    out, dx = trial.output(*dy.shape), trial.output(*x.shape)
    trial.backend.mean_rows(trial.input(x), spans, out)
    trial.backend.mean_rows_backward(trial.input(dy), spans, dx)
    expected, backward = reference.mean_rows(x, lengths)
    trial.expect("out", out, expected, terms=reference.mean_rows(abs(x), lengths)[0], stored=abs(expected))
    (gradient,) = backward(dy)
    trial.expect("dx", dx, gradient, terms=abs(gradient), stored=abs(gradient))


def copy_rows(
    trial: Trial, shape: tuple[int, int], gather: bool, scatter: bool, margins: tuple[int, int] = (0, 0)
) -> None:
    count, width = shape
    source = trial.normal(count // 2 + 1 if gather else count, width + 2 * margins[0])
    expected = trial.normal(2 * count + 1 if scatter else count, width + 2 * margins[1])
    source_rows = trial.random.integers(-1, len(source), count) if gather else np.arange(count)
    target_rows = trial.random.permutation(len(expected))[:count] if scatter else np.arange(count)
    if gather:
        source_rows[1:2] = -1
    target = trial.backend.upload(expected.astype(np.float32))
    trial.backend.copy_rows(
        Columns(trial.input(source), margins[0], width),
        trial.integers(source_rows) if gather else None,
        Columns(target, margins[1], width),
        trial.integers(target_rows) if scatter else None,
    )
    copied = source[source_rows, margins[0] : margins[0] + width] * (source_rows >= 0)[:, None]
    expected[target_rows, margins[1] : margins[1] + width] = copied
    trial.expect("target", target, expected)


def adamw(
    trial: Trial,
    blocks: int,
    decayed_share: float = 0.5,
    step: int = 3,
    clip_norm: float = math.inf,
    magnitude: float = 1.0,
    fault: float | None = None,
) -> None:
    """Nothing here is rounded to the back end's precision: weights and moments are always float32."""
    size, decayed = 64 * blocks, 64 * round(blocks * decayed_share)
    values, gradients, first, root = trial.random.normal(size=(4, size)).astype(np.float32)
    gradients, first, second = gradients * magnitude, first * (step > 1), root**2 * (step > 1)
    gradients[::7] = 0
    if fault is not None:
        gradients[trial.random.integers(size)] = fault
    lr, eps, decay, betas = 0.01, 1e-6, 0.1, (float(np.float32(0.9)), float(np.float32(0.98)))
    corrections = 1 - betas[0] ** step, 1 - betas[1] ** step
    buffers = [trial.floats(array) for array in (values, gradients, first, second)]
    norm = trial.float_output(1)
    settings = AdamWStep(lr, *betas, *corrections, eps, decay, decayed, clip_norm)
    trial.backend.write(norm, np.array([-1], np.float32))  # NaN may be the right answer
    trial.backend.adamw(buffers[0], buffers[1], (buffers[2], buffers[3]), settings, norm)

    decays = decay * (np.arange(size) < decayed)
    updated, moments, length = reference.adamw(
        values, gradients, (first, second), step, lr, betas, eps, decays, clip_norm
    )
    moved, absolute_moments, _ = reference.adamw(
        0 * values, abs(gradients), (abs(first), second), step, lr, betas, eps, 0, clip_norm
    )
    slack = fault is None
    trial.expect("values", buffers[0], updated, terms=slack * (abs(values) / 8 + abs(moved)))
    trial.expect("gradients", buffers[1], np.zeros(size))
    trial.expect("first moment", buffers[2], moments[0], terms=slack * absolute_moments[0])
    trial.expect("second moment", buffers[3], moments[1], terms=slack * absolute_moments[1])
    if fault is None:
        trial.expect("norm", norm, [length], terms=length)
    else:
        trial.compare("whether the norm is finite", np.isfinite(trial.backend.download(norm)), [False])


PROPERTIES = {
    "memory": Property(
        memory,
        [
            {"shape": (16, 64)},
            {"shape": (7, 13)},
            {"shape": (0, 8)},
            {"shape": (1, 1)},
            {"shape": (700, 520)},
        ],
    ),
    "layer_norm": Property(
        layer_norm,
        [
            {"shape": (70, 128), "residual": True},
            {"shape": (9, 131), "centre": 4000.0, "frozen": "bias"},
            {"shape": (4, 40), "centre": 3.0, "frozen": "no bias"},
            {"shape": (5, 520), "magnitude": 1e3, "frozen": "weight", "eps": 1e-12},
            {"shape": (0, 8), "residual": True},
            {"shape": (3, 1), "residual": True},
            {"shape": (4, 256), "centre": 1234.0, "magnitude": 0.0},
            {"shape": (3, 2051), "magnitude": 1e-3, "residual": True},
            {"shape": (6, 4096), "frozen": "weight and bias"},
            {"shape": (2100, 72)},
        ],
    ),
    "embed": Property(
        embed,
        [
            {"shape": (70, 64), "vocabulary": 9, "dropout": 0.1},
            {"shape": (13, 131), "vocabulary": 300, "dropout": 0.5, "positioned": False},
            {"shape": (140, 5), "vocabulary": 1},
            {"shape": (0, 8), "vocabulary": 4},
            {"shape": (2100, 520), "vocabulary": 50},
        ],
    ),
    "best_candidates": Property(
        best_candidates,
        [
            {"shape": (3, 1032), "count": 10, "kind": "ties"},
            {"shape": (5, 37), "count": 37, "kind": "infinite", "magnitude": 30.0},
            {"shape": (9, 3), "count": 2, "kind": "nan"},
            {"shape": (0, 8), "count": 1},
            {"shape": (70, 301), "count": 1, "magnitude": 1e3},
            {"shape": (1, 1), "count": 1},
            {"shape": (3, 700), "count": 5, "kind": "nan"},
            {"shape": (2, 10001), "count": 300},
        ],
    ),
    "mean_rows": Property(
        mean_rows,
        [
            {"lengths": [5, 0, 70, 1], "width": 64},
            {"lengths": [0, 9, 3], "width": 131},
            {"lengths": [0], "width": 1},
            {"lengths": [], "width": 8},
            {"lengths": [600, 2], "width": 520},
        ],
    ),
    "copy_rows": Property(
        copy_rows,
        [
            {"shape": (33, 64), "gather": True, "scatter": True, "margins": (8, 16)},
            {"shape": (9, 131), "gather": True, "scatter": False, "margins": (3, 0)},
            {"shape": (70, 8), "gather": False, "scatter": True, "margins": (0, 3)},
            {"shape": (0, 8), "gather": True, "scatter": True},
            {"shape": (5, 1), "gather": False, "scatter": False, "margins": (1, 2)},
            {"shape": (600, 520), "gather": False, "scatter": False},
        ],
    ),
    "adamw": Property(
        adamw,
        [
            {"blocks": 37, "clip_norm": 1.0},
            {"blocks": 1, "step": 1, "decayed_share": 1.0, "magnitude": 1e-6},
            {"blocks": 5, "fault": math.nan, "clip_norm": 1.0},
            {"blocks": 3, "fault": -math.inf},
            {"blocks": 9, "clip_norm": 1e3, "decayed_share": 0.0, "step": 5000},
            {"blocks": 5001, "clip_norm": 0.5, "magnitude": 1e3},
        ],
    ),
}
