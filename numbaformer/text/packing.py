"""Encoding a whole corpus: many texts at a time, with their ids end to end."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.vocabulary import space_before

_REMEMBERED = 2_000_000  # characters of words
_LONGEST = 400_000  # characters at once: the library takes over 100 bytes for each
_WORD_END = re.compile(r"\S(?=[ \n])")
_CUT = "\ud800"  # no text holds it


class Packer:
    """Gives the tokenizer's own ids, for texts that are composed.

    A vocabulary that was learned here has no space inside a token, so each word, with the space before it,
    is encoded once and then remembered. That is several times faster than giving the library whole texts.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._prefix = tokenizer, space_before(tokenizer.specification)
        self._bare = Tokenizer({**tokenizer.specification, "normalizer": None}) if self._prefix else tokenizer
        self._known, self._characters = dict[str, bytes](), 0

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with no special tokens."""
        return [array("i", row).tolist() for row in self._rows(texts)]

    def pack(
        self, texts: Sequence[str], *, special_tokens: bool = False
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All the ids, and how many of them each text has."""
        special, first, _ = self._tokenizer.add_special_tokens([]) if special_tokens else ([], 0, 0)
        before, after = _as_bytes(special[:first]), _as_bytes(special[first:])
        rows = [before + row + after for row in self._rows(texts)]
        return np.frombuffer(b"".join(rows), np.int32), np.fromiter(map(len, rows), np.int64) // 4

    def _rows(self, texts: Sequence[str]) -> list[bytes]:
        prefix = self._prefix or ""
        texts = [text and prefix + text for text in texts]
        if max(map(len, texts), default=0) <= _LONGEST:
            return self._encode(texts)
        return [b"".join(self._encode([part])[0] for part in _parts(text)) for text in texts]

    def _encode(self, texts: Sequence[str]) -> list[bytes]:
        if self._prefix is None:
            return list(map(_as_bytes, self._tokenizer.encode_batch(texts, special_tokens=False)))
        known = self._known
        if self._characters > _REMEMBERED:
            known.clear()
            self._characters = 0
        words = [text.replace(" ", _CUT + " ").split(_CUT) for text in texts]
        new = list(set(chain.from_iterable(words)).difference(known))
        self._characters += sum(map(len, new))
        encoded = self._bare.encode_batch(new, special_tokens=False)
        known.update(zip(new, map(_as_bytes, encoded), strict=True))
        return [b"".join(map(known.__getitem__, own)) for own in words]


def _parts(text: str) -> Iterator[str]:
    """They meet where a word ends, and so where a token does, unless there is no such place."""
    start = 0
    while len(text) - start > _LONGEST:
        found = _WORD_END.search(text, start + _LONGEST // 2, start + _LONGEST)
        yield text[start : (start := found.end() if found else start + _LONGEST)]
    yield text[start:]


def _as_bytes(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
