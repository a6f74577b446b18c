"""How good an embedder is: whether it finds each query's match, or orders pairs as their scores do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.inference.scope import unit
from numbaformer.losses.matching import sequence_key
from numbaformer.training.matches import Matches
from numbaformer.training.metrics import correlations, retrieval_scores

Array = NDArray[Any]
Embedder = Callable[[Sequence[Any]], list[Array]]

_SIMILARITIES_AT_ONCE = 1 << 24
_MOST_KNOWN = 2000  # training texts that held-out ones are looked for among


def similarities(queries: Array, documents: Array, kind: str) -> Array:
    """`[queries, documents]`. A distance counts as its negative."""
    if kind in ("euclidean", "manhattan"):
        order = 2 if kind == "euclidean" else 1
        return np.stack([-np.linalg.norm(documents - query, order, axis=1) for query in queries])
    return np.asarray(unit(queries) @ unit(documents).T if kind == "cosine" else queries @ documents.T)


def score_embedder(
    embed: Embedder, embed_documents: Embedder, rows: Matches, kind: str, known: Matches | None = None
) -> dict[str, Any]:
    """A labelled text looks for another with its label, among the `rows` and any `known` ones.

    `embed` is for every text but a query's matches and negatives.
    """
    if rows.cosines is not None:
        places, texts = _distinct([*rows.columns[0], *rows.columns[1]])
        first, second = np.split(unit(np.stack(embed(texts)))[places], 2)
        return correlations(rows.cosines, (first * second).sum(1))
    if rows.labels is not None:
        return retrieval_scores(_by_label(embed, rows, kind, known))
    asked, queries = _distinct(rows.columns[0])
    offered, documents = _distinct([ids for column in rows.columns[1:] for ids in column])
    answers: list[set[int]] = [set() for _ in queries]
    for query, document in zip(asked, offered, strict=False):  # the negatives come after the matches
        answers[query].add(document)
    numbers = {sequence_key(ids): i for i, ids in enumerate(documents)}
    selves = [numbers.get(sequence_key(ids)) for ids in queries]
    vectors = np.stack(embed(queries)), np.stack(embed_documents(documents))
    return retrieval_scores(_ranks(*vectors, lambda i: list(answers[i]), selves, kind))


def _by_label(embed: Embedder, rows: Matches, kind: str, known: Matches | None) -> NDArray[np.int64]:
    texts, labels = list(rows.inputs), np.asarray(rows.labels)
    if known is not None and known.labels is not None:
        every = -(-len(known) // _MOST_KNOWN)
        texts, labels = texts + list(known.inputs[::every]), np.append(labels, known.labels[::every])
    if not len(asked := np.flatnonzero(np.bincount(labels)[labels[: len(rows)]] > 1)):
        if known is not None:
            return np.array([len(texts)])
        raise InputError("no two texts have the same label, so none has a match to find")

    def answers(query: int) -> Array:
        return np.setdiff1d(np.flatnonzero(labels == labels[asked[query]]), asked[query], True)

    vectors = np.stack(embed(texts))
    return _ranks(vectors[asked], vectors, answers, asked.tolist(), kind)


def _ranks(
    queries: Array, documents: Array, answers: Callable[[int], Any], selves: Sequence[int | None], kind: str
) -> NDArray[np.int64]:
    """The place of each query's best answer. A tie counts against it, and the query itself is no rival."""
    ranks, at_once = [], max(1, _SIMILARITIES_AT_ONCE // len(documents))
    for first in range(0, len(queries), at_once):
        for i, scores in enumerate(similarities(queries[first : first + at_once], documents, kind), first):
            right = answers(i)
            is_ahead = ~(scores < scores[right].max())
            is_ahead[right] = False
            if selves[i] is not None:
                is_ahead[selves[i]] = False
            ranks.append(1 + np.count_nonzero(is_ahead))
    return np.array(ranks)


def _distinct(sequences: Sequence[Any]) -> tuple[list[int], list[Any]]:
    """Each sequence's place among the distinct ones, and those."""
    keys = list(map(sequence_key, sequences))
    distinct = dict(zip(keys, sequences, strict=True))
    places = {key: place for place, key in enumerate(distinct)}
    return [places[key] for key in keys], list(distinct.values())
