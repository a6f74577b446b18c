"""Encoding a whole corpus: many texts at a time, with their ids end to end."""

import json
import re
from array import array
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.vocabulary import PIECE, space_before

_REMEMBERED = 200_000  # words, which take about 30 MB


class Packer:
    """Gives the tokenizer's own ids.

    A vocabulary that was learned here never merges across words, so each word is encoded once and then
    remembered. That is several times faster than the library, which also tracks every token's offsets.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        specification = json.loads(tokenizer.to_json())
        self._tokenizer, self._prefix = tokenizer, space_before(specification)
        self._bare = tokenizer if not self._prefix else Tokenizer({**specification, "normalizer": None})
        self._known: dict[str, bytes] = {}

    def pack(
        self, texts: Sequence[str], *, special_tokens: bool = False
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All the ids, and how many of them each text has."""
        if self._prefix is None:
            encoded = self._tokenizer.encode_batch(texts, special_tokens=special_tokens)
            rows = list(map(_as_bytes, encoded))
        else:
            rows = self._by_words(texts, self._prefix, special_tokens)
        return np.frombuffer(b"".join(rows), np.int32), np.fromiter(map(len, rows), np.int64) // 4

    def _by_words(self, texts: Sequence[str], prefix: str, special_tokens: bool) -> list[bytes]:
        cut, known = re.compile(PIECE).findall, self._known
        if len(known) > _REMEMBERED:
            known.clear()
        words = [cut(text and prefix + text) for text in texts]
        new = list(set(chain.from_iterable(words)).difference(known))
        encoded = self._bare.encode_batch(new, special_tokens=False)
        known.update(zip(new, map(_as_bytes, encoded), strict=True))
        frame, first, _ = self._tokenizer.frame([]) if special_tokens else ([], 0, 0)
        before, after = _as_bytes(frame[:first]), _as_bytes(frame[first:])
        return [before + b"".join(map(known.__getitem__, own)) + after for own in words]


def _as_bytes(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
