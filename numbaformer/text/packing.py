"""Encoding a whole corpus: many texts at a time, with their ids end to end."""

import json
from array import array
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.vocabulary import space_before

_REMEMBERED = 2_000_000  # characters of words
_CUT = "\ud800"  # no text holds it


class Packer:
    """Gives the tokenizer's own ids.

    A vocabulary that was learned here has no space inside a token, so each word, with the space before it,
    is encoded once and then remembered. That is several times faster than giving the library whole texts.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        specification = json.loads(tokenizer.to_json())
        self._tokenizer, self._prefix = tokenizer, space_before(specification)
        self._bare = tokenizer if not self._prefix else Tokenizer({**specification, "normalizer": None})
        self._known, self._characters = dict[str, bytes](), 0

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
        known = self._known
        if self._characters > _REMEMBERED:
            known.clear()
            self._characters = 0
        words = [(text and prefix + text).replace(" ", _CUT + " ").split(_CUT) for text in texts]
        new = list(set(chain.from_iterable(words)).difference(known))
        self._characters += sum(map(len, new))
        encoded = self._bare.encode_batch(new, special_tokens=False)
        known.update(zip(new, map(_as_bytes, encoded), strict=True))
        frame, first, _ = self._tokenizer.frame([]) if special_tokens else ([], 0, 0)
        before, after = _as_bytes(frame[:first]), _as_bytes(frame[first:])
        return [before + b"".join(map(known.__getitem__, own)) + after for own in words]


def _as_bytes(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
