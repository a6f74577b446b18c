"""A reranker on an embedder's data: queries with the documents that match them, and perhaps some that do not.

Each query's match is set among rivals: its own negatives, and the other documents that share its keywords.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.keywords import Keywords
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data
from numbaformer.errors import InputError
from numbaformer.tasks.base import Job
from numbaformer.tasks.schemas.matched import Matched, read_scored_or_matched
from numbaformer.tasks.schemas.scored import Scored

RIVALS = {"training": 3, "validation": 7, "evaluation": 29}  # of each match, unless more are given


class Query(NamedTuple):
    text: str
    matches: list[str]
    negatives: list[str]
    line: int


def queries_of(rows: Iterable[Matched], role: str) -> list[Query]:
    """The rows of one query are joined, so that no match of it can be taken for a rival."""
    found: dict[str, Query] = {}
    for texts, score, line in rows:
        if score is not None:
            raise InputError(f"the {role} data has scores, but the training data has pairs that match")
        text, match, *negatives = texts
        query = found.setdefault(text, Query(text, [], [], line))
        query.matches.append(match)
        query.negatives.extend(negatives)
    return list(found.values())


class Rivals:
    """Every document of these queries may be one."""

    def __init__(self, queries: Iterable[Query], seed: int = 0) -> None:
        self.documents = list(
            dict.fromkeys(text for each in queries for text in each.matches + each.negatives)
        )
        if len(self.documents) < 2:
            raise InputError("every query has the same document, so there is nothing to rank")
        self._keywords, self._rng = Keywords(self.documents), np.random.default_rng([seed, 9])

    def of(self, query: Query, count: int) -> list[str]:
        """Where too few documents share its keywords, random ones fill up."""
        excluded = {query.text, *query.matches}
        given = [text for text in dict.fromkeys(query.negatives) if text not in excluded]
        enough = count + len(excluded) + len(given)
        alike = self._keywords.search(query.text, enough)
        others = self._rng.choice(
            len(self.documents), min(enough, len(self.documents)), replace=False
        ).tolist()
        offered = dict.fromkeys(chain(given, map(self.documents.__getitem__, alike + others)))
        return list(islice((text for text in offered if text not in excluded), max(count, len(given))))


def split_queries(job: Job, training: Iterable[Matched]) -> dict[str, Iterator[Scored]]:
    """Each match with a score of 1, and after it its rivals with 0. Whole queries are held out."""
    loader = job.loader
    if job.settings.probes_or_folds:
        raise InputError("probe and folds are for scores, and the data has pairs that match")

    def read(data: Data, report: LoadReport) -> Iterator[Any]:
        rows = training if report.role == "training" else read_scored_or_matched(data, loader.reading, report)
        return map(tuple, queries_of(rows, report.role))

    parts = {role: [Query(*each) for each in own] for role, own in loader.split(read, "queries").items()}
    learned = Rivals(parts["training"], job.settings.seed)
    every = Rivals(
        chain(*parts.values()), job.settings.seed
    )  # a few held-out queries have too few of their own
    return {
        role: _pairs(own, learned if role == "training" else every, RIVALS[role])
        for role, own in parts.items()
    }


def _pairs(queries: list[Query], rivals: Rivals, count: int) -> Iterator[Scored]:
    for query in queries:
        matches = list(dict.fromkeys(query.matches))
        found = rivals.of(query, count * len(matches))
        for index, match in enumerate(matches):
            yield (query.text, match), 1.0, query.line
            yield from (((query.text, text), 0.0, query.line) for text in found[index :: len(matches)])


def rank_of_match(of_matches: Sequence[float], of_rivals: Sequence[float]) -> int:
    """The place of the best match, from their scores. A tie counts against it."""
    best = max(of_matches)
    return 1 + sum(score >= best for score in of_rivals)


def validation_ranks(scores: NDArray[Any], targets: NDArray[Any]) -> NDArray[np.int64]:
    """Of the rows that `split_queries` gave."""
    groups = np.split(scores, np.flatnonzero(targets)[1:])
    return np.array([rank_of_match(each[:1].tolist(), each[1:].tolist()) for each in groups])
