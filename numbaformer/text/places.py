"""Where tokens lie in the texts that a person sees."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numbaformer.text.tokenizer import Detokenizer, Tokenizer


class Place(NamedTuple):
    text: int  # which one, among a request's
    start: int  # in code points
    end: int


class Placed(NamedTuple):
    """Ids, each with its place. A special token has none, nor has a template's, a prefix's or white space."""

    ids: list[int]
    places: list[Place | None]


def places_of(offsets: Iterable[tuple[int, int]], text: int, shift: int = 0) -> list[Place | None]:
    return [Place(text, start + shift, end + shift) if start < end else None for start, end in offsets]


def offsets_in(
    text: str, ids: Sequence[int], tokenizer: Tokenizer, before: Sequence[int] = ()
) -> list[tuple[int, int]]:
    """Of tokens that spell the text, but for its spaces. Tokenising the text again might give other tokens.

    Those that share a character each have all of it. One that is not in the text has (0, 0).
    """
    special, detokenizer = set(tokenizer.special_tokens.values()), Detokenizer(tokenizer, before)
    offsets, pending = [(0, 0)] * len(ids), list[int]()
    done = missed = 0  # characters: of the text, and of the latest tokens that were not in it
    for index, token in enumerate(ids):
        if token in special:
            missed += 1  # it may be the unknown token
            continue
        pending.append(index)
        if not (piece := detokenizer.add(token)):
            continue
        if piece := piece.strip():
            start = text.find(piece, done)
            # What was missed may be longer in the text, as a letter is with its accent apart.
            if start >= 0 and len("".join(text[done:start].split())) <= 4 * missed:
                done, missed = start + len(piece), 0
                for each in pending:
                    offsets[each] = start, done
            else:
                missed += len(piece)
        pending = []
    return offsets
