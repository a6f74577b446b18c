"""Finding the documents that share the most telling words with a query, by BM25."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from numbaformer.text.words import CHINESE_JAPANESE

_TERM = re.compile(rf"[{CHINESE_JAPANESE}]|(?:(?![{CHINESE_JAPANESE}])\w)+")
_SATURATION, _BY_LENGTH = 1.2, 0.75  # BM25's k1 and b
_MOST_POSTINGS = 2000  # a term in more documents tells little, and would make a search take quadratic time


class Keywords:
    def __init__(self, documents: Sequence[str]) -> None:
        counts = [Counter(_TERM.findall(text.casefold())) for text in documents]
        usual_length = max(1.0, sum(each.total() for each in counts) / len(counts))
        postings = defaultdict[str, dict[int, float]](dict)
        for index, own in enumerate(counts):
            damping = _SATURATION * (1 - _BY_LENGTH + _BY_LENGTH * own.total() / usual_length)
            for term, count in own.items():
                postings[term][index] = count / (count + damping)
        self._postings = {}
        for term, weights in postings.items():
            if len(weights) <= _MOST_POSTINGS:
                rarity = math.log(1 + (len(counts) - len(weights) + 0.5) / (len(weights) + 0.5))
                self._postings[term] = np.array(list(weights)), rarity * np.array(list(weights.values()))

    def search(self, query: str, count: int) -> list[int]:
        """Up to `count` documents' indices, the best first."""
        terms = [term for term in dict.fromkeys(_TERM.findall(query.casefold())) if term in self._postings]
        if not terms:
            return []
        indices, weights = map(np.concatenate, zip(*map(self._postings.__getitem__, terms), strict=True))
        documents, places = np.unique(indices, return_inverse=True)
        best: list[int] = documents[np.argsort(-np.bincount(places, weights), kind="stable")[:count]].tolist()
        return best
