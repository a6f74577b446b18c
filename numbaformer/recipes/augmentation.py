"""More text from little: edited copies of the real texts.

An edit need not keep a text's meaning, or its grammar, since the teacher answers for the copy as it stands.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import Generator

from numbaformer.training.problem_types import Array

Ids = list[int]

_NEIGHBOURS = 8
_ROWS_AT_ONCE = 1024
_SPLICED, _CROPPED = 0.25, 0.15  # shares of the copies
_MOST_EDITED = 0.4  # of a copy's tokens
_TO_NEIGHBOUR, _TO_ANY, _DELETED = 0.45, 0.15, 0.2  # shares of the edits. The rest are insertions
_REPAIRED = 0.25  # of the pairs, which get a second text from elsewhere


class Augmenter:
    """`rows` has the ids of each text or pair, and `table` the teacher's embedding of each token."""

    def __init__(
        self, rows: Sequence[Sequence[Ids]], table: Array, special: Sequence[int], rng: Generator
    ) -> None:
        self.rows, self.rng = rows, rng
        self.tokens = np.concatenate([text for row in rows for text in row]).astype(np.int64)
        self.neighbours = _nearest(table, np.unique(self.tokens), special)

    def __iter__(self) -> Iterator[list[Ids]]:
        """Every row gets a copy before any gets a second."""
        while True:
            for index in self.rng.permutation(len(self.rows)):
                texts = list(self.rows[index])
                if len(texts) == 2 and self.rng.random() < _REPAIRED:
                    texts[1] = texts[0] if self.rng.random() < 0.5 else self._any_text(1)
                yield [self._edited(self._reshaped(text, side)) for side, text in enumerate(texts)]

    def _any_text(self, side: int) -> Ids:
        row = self.rows[int(self.rng.integers(len(self.rows)))]
        return row[min(side, len(row) - 1)]

    def _reshaped(self, text: Ids, side: int) -> Ids:
        """Its start with the end of another, a stretch of it, or all of it."""
        lot, first, second = self.rng.random(3)
        if lot < _SPLICED:
            other = self._any_text(side)
            return text[: 1 + int(first * len(text))] + other[int(second * len(other)) :]
        if lot < _SPLICED + _CROPPED:
            length = 1 + int(first * len(text))
            start = int(second * (len(text) - length + 1))
            return text[start : start + length]
        return text

    def _edited(self, text: Ids) -> Ids:
        share = _MOST_EDITED * self.rng.random()
        edited: Ids = []
        for token, (lot, edit, choice) in zip(text, self.rng.random((len(text), 3)).tolist(), strict=True):
            if lot >= share:
                edited.append(token)
                continue
            other = int(self.tokens[int(choice * len(self.tokens))])
            if edit < _TO_NEIGHBOUR:
                neighbours = self.neighbours[token]
                edited.append(int(neighbours[int(choice * len(neighbours))]))
            elif edit < _TO_NEIGHBOUR + _TO_ANY:
                edited.append(other)
            elif edit >= _TO_NEIGHBOUR + _TO_ANY + _DELETED:
                edited += [other, token]
        return edited or text


def _nearest(table: Array, tokens: Array, special: Sequence[int]) -> dict[int, Array]:
    """For each of the `tokens`, those whose embeddings have the highest cosines with its own."""
    centred = table - table.mean(0)
    directions = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)
    count = min(_NEIGHBOURS, len(table) - 1)
    found: dict[int, Array] = {}
    for first in range(0, len(tokens), _ROWS_AT_ONCE):
        own = tokens[first : first + _ROWS_AT_ONCE]
        distances = -directions[own] @ directions.T
        distances[:, list(special)] = np.inf
        distances[np.arange(len(own)), own] = np.inf
        found.update(zip(own.tolist(), np.argpartition(distances, count)[:, :count].copy(), strict=True))
    return found
