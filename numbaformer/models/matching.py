"""How an embedder learns. It is a bi-encoder: each text is encoded by itself, and only the vectors meet."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbaformer import ops
from numbaformer.core.layout import Sequences, ranges
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.ops.pool import Pooling


class Match(NamedTuple):
    """An embedder's target: the ids of a text that its input should lie close to."""

    ids: Any
    negative: Any = None  # the ids of a text that looks like a match, and is none
    label: int | None = None  # texts with one label all match each other
    cosine: float | None = None  # how close, for a scored pair


def matching_loss(
    encode: Callable[[Tokens], Tensor],
    pooling: Pooling,
    run: Run,
    inputs: Sequences,
    targets: Sequence[Match],
    total: int | None,
) -> Loss:
    """`encode` gives an embedding for each token."""
    if targets[0].cosine is not None:
        first, second = _embed_together(encode, pooling, run, inputs, [each.ids for each in targets])
        return ops.squared_error(
            ops.sum_features(first * second), [[each.cosine or 0.0] for each in targets], total=total
        )
    # In-batch negatives: the other rows' texts are wrong answers, and a text that recurs is there only once.
    offered = [each.ids for each in targets] + [t.negative for t in targets if t.negative is not None]
    places = {ids: place for place, ids in enumerate(dict.fromkeys(map(tuple, offered)))}
    matches = np.array([places[tuple(each.ids)] for each in targets])
    queries, candidates = _embed_together(encode, pooling, run, inputs, list(map(list, places)))
    return ops.contrastive(queries, candidates, matches, _also_right(inputs, targets, places), total=total)


def _embed_together(
    encode: Callable[[Tokens], Tensor], pooling: Pooling, run: Run, first: Sequences, second: Sequences
) -> tuple[Tensor, Tensor]:
    """A vector of length 1 for each sequence of either side."""
    is_first = np.arange(len(first) + len(second)) < len(first)
    tokens = run.tokens([np.asarray(ids, np.int64) for ids in (*first, *second)], "inputs")
    hidden = encode(tokens)
    if pooling.unpooled:
        lengths = tokens.layout.lengths
        prompt_lengths = np.where(is_first, *pooling.unpooled)
        hidden = ops.select(hidden, ranges(0, lengths) >= prompt_lengths.repeat(lengths))
    vectors = ops.l2_normalise(ops.pool(hidden, pooling.kind)[..., : pooling.features])
    parts = ops.select(vectors, is_first), ops.select(vectors, ~is_first)
    for part in parts:  # without the other side's sequences, which are empty now
        part.layout = run.layout(np.ones(part.layout.tokens, np.int64))
    return parts


def _also_right(inputs: Sequences, targets: Sequence[Match], places: dict[tuple[int, ...], int]) -> Any:
    """`[queries, candidates]`: the query itself, and the matches of every row with its text or its label."""
    owners = [tuple(ids) if t.label is None else t.label for ids, t in zip(inputs, targets, strict=True)]
    answers: dict[object, list[int]] = {}
    for owner, target in zip(owners, targets, strict=True):
        answers.setdefault(owner, []).append(places[tuple(target.ids)])
    right = np.zeros((len(targets), len(places)), bool)
    for row, (ids, owner) in enumerate(zip(inputs, owners, strict=True)):
        right[row, [*answers[owner], places.get(tuple(ids), answers[owner][0])]] = True
    return right
