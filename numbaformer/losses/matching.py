"""How an embedder learns. It is a bi-encoder: each text is encoded by itself, and only the vectors meet."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.layout import Sequences, ranges
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.losses.base import LossFunction, UnlessOverridden, check_paired
from numbaformer.ops.pool import Pooling


class Match(NamedTuple):
    """An embedder's target: the ids of a text that its input should lie close to."""

    ids: Any
    negative: Any = None  # the ids of a text that looks like a match, and is none
    label: int | None = None  # texts with one label all match each other
    cosine: float | None = None  # how close, for a scored pair


def contrastive(pooling: Pooling) -> LossFunction:
    """Each input's embedding must pick that of its `Match` from the batch's, or have its `cosine` with it."""
    return UnlessOverridden(partial(matching_loss, pooling=pooling), sentence_pooling=pooling)


def matching_loss(
    model: Any,
    run: Run,
    inputs: Sequences,
    targets: Sequence[Match],
    label_smoothing: float,
    total: int | None,
    pooling: Pooling,
) -> Loss:
    check_paired(inputs, targets)
    if not len(targets) or not all(isinstance(target, Match) for target in targets):
        raise InputError("an embedder's targets must be a Match for each of one or more inputs")
    if len({target.cosine is None for target in targets}) > 1:
        raise InputError("either every Match of a batch has a cosine, or none has")
    positives = [target.ids for target in targets]
    if targets[0].cosine is not None:
        first, second = _embed_together(model, pooling, run, inputs, positives)
        cosines = [[target.cosine or 0.0] for target in targets]
        return ops.squared_error(ops.sum_features(first * second), cosines, total=total)

    # In-batch negatives: the other rows' texts are wrong answers, and a text that recurs is there only once.
    negatives = [target.negative for target in targets if target.negative is not None]
    distinct = dict.fromkeys(map(sequence_key, positives + negatives))
    places = {ids: place for place, ids in enumerate(distinct)}
    matches = np.array([places[sequence_key(ids)] for ids in positives])
    queries, candidates = _embed_together(model, pooling, run, inputs, list(distinct))
    return ops.contrastive(queries, candidates, matches, _also_right(inputs, targets, places), total=total)


def sequence_key(sequence: Any) -> Any:
    """By which a sequence that recurs is known. One that is no list of ids, such as a picture, is its own."""
    return sequence if isinstance(sequence, Hashable) else tuple(sequence)


def _embed_together(
    model: Any, pooling: Pooling, run: Run, first: Sequences, second: Sequences
) -> tuple[Tensor, Tensor]:
    """A vector of length 1 for each sequence of either side."""
    is_first = np.arange(len(first) + len(second)) < len(first)
    tokens = run.inputs([np.asarray(ids) for ids in (*first, *second)], "inputs")
    hidden = model.encode(tokens)
    if pooling.unpooled:
        lengths = tokens.layout.lengths
        prompt_lengths = np.where(is_first, *pooling.unpooled)
        hidden = ops.select(hidden, ranges(0, lengths) >= prompt_lengths.repeat(lengths))
    vectors = ops.l2_normalise(ops.pool(hidden, pooling.kind)[..., : pooling.features])
    parts = ops.select(vectors, is_first), ops.select(vectors, ~is_first)
    for part in parts:  # drop the other side's sequences, which are empty now
        part.layout = run.layout(np.ones(part.layout.tokens, np.int64))
    return parts


def _also_right(inputs: Sequences, targets: Sequence[Match], places: dict[Any, int]) -> NDArray[np.bool_]:
    """`[queries, candidates]`: the query itself, and the matches of every row with its text or its label."""
    queries = list(map(sequence_key, inputs))
    groups = [
        query if each.label is None else each.label for query, each in zip(queries, targets, strict=True)
    ]
    answers: dict[object, list[int]] = {}
    for group, target in zip(groups, targets, strict=True):
        answers.setdefault(group, []).append(places[sequence_key(target.ids)])
    right = np.zeros((len(targets), len(places)), bool)
    for row, (query, group) in enumerate(zip(queries, groups, strict=True)):
        right[row, answers[group]] = True
        if query in places:
            right[row, places[query]] = True
    return right
