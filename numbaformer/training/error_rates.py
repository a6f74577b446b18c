"""Word and character error rates, in percent. Case and punctuation do not count."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import regex
from numpy.typing import NDArray

# In a script that has no spaces, each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
_WORD = regex.compile(rf"[{_UNSPACED}]|{_LETTERS}(?:'{_LETTERS})*", regex.VERSION1)


def words_of(text: str) -> list[str]:
    return list(_WORD.findall(unicodedata.normalize("NFKC", text).casefold().replace("’", "'")))


def characters_of(text: str) -> list[str]:
    return list("".join(words_of(text)))


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """The fewest substitutions, insertions and deletions that make one of the other."""
    others, places = np.array(second, str), np.arange(len(second) + 1)
    distances: NDArray[np.int64] = places  # from the items so far to each prefix of the second
    for count, item in enumerate(first, 1):
        reached = np.append(count, np.minimum(distances[1:] + 1, distances[:-1] + (others != item)))
        distances = np.minimum.accumulate(reached - places) + places  # with any run of insertions
    return int(distances[-1])


def error_rates(truth: Sequence[str], found: Sequence[str]) -> dict[str, float]:
    """All the edits over all the true words or characters, so a rate can pass 100."""
    rates = {}
    for name, split in (("wer", words_of), ("cer", characters_of)):
        pairs = [(split(true), split(said)) for true, said in zip(truth, found, strict=True)]
        edits = sum(edit_distance(true, said) for true, said in pairs)
        rates[name] = 100 * edits / max(1, sum(len(true) for true, _ in pairs))
    return rates
