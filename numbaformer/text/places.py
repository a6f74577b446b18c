"""Where tokens lie in the texts that a person sees."""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from numbaformer.text.chat import Message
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


def placed_prompt(
    messages: Sequence[Message], encode: Callable[[Sequence[Message]], list[int]], tokenizer: Tokenizer
) -> Placed:
    """A chat's prompt. A message's tokens are those that change when its content does."""
    ids = encode(messages)
    places: list[Place | None] = [None] * len(ids)
    for number, message in enumerate(messages):
        # The content itself may begin or end as one of these does, but not as both.
        others = [
            encode([*messages[:number], {**message, "content": content}, *messages[number + 1 :]])
            for content in ("0", "z")
        ]
        start = min(_count_shared(ids, other) for other in others)
        end = len(ids) - min(_count_shared(ids[::-1], other[::-1]) for other in others)
        offsets = offsets_in(message["content"], ids[start:end], tokenizer, ids[:start])
        places[start : start + len(offsets)] = places_of(offsets, number)
    return Placed(ids, places)


def _count_shared(ids: Sequence[int], others: Sequence[int]) -> int:
    """At their start."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ids, others, strict=False))))
