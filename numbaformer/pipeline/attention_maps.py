"""One layer's attention over the passes that made a result, with the place of each token in its text."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbaformer.core.shared_prefix import count_shared
from numbaformer.inference.passes import Floats
from numbaformer.pipeline.inspection import Attention, watch
from numbaformer.tasks.views import Pass
from numbaformer.text.chat import Message
from numbaformer.text.places import Place, Placed, offsets_in, places_of
from numbaformer.text.tokenizer import Tokenizer


class Layer(NamedTuple):
    """Of one pass. Each kind of attention that the model has is a key."""

    counts: dict[str, int]  # of the layers
    attention: dict[str, Attention]  # unless that kind has too few layers


def layer_of(model: Any, precision: str, sequence: Pass, layer: int | None) -> Layer:
    """It counts from 1, and is by default the last. No other layer is kept, which bounds the memory."""
    counts, kept = Counter[str](), dict[str, Attention]()

    def see(kind: str, copy: Callable[[], Attention]) -> None:
        counts[kind] += 1
        if layer in (None, counts[kind]):
            kept[kind] = copy()

    watch(model, precision, sequence.source.ids, sequence.target.ids, see)
    return Layer(dict(counts), kept)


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
        start = min(count_shared([ids, other]) for other in others)
        end = len(ids) - min(count_shared([ids[::-1], other[::-1]]) for other in others)
        offsets = offsets_in(message["content"], ids[start:end], tokenizer, ids[:start])
        places[start : start + len(offsets)] = places_of(offsets, number)
    return Placed(ids, places)


def sides(sequence: Pass, kind: str, answer: int) -> tuple[Placed, Placed]:
    """The queries and the keys. `answer` is the number of the text that the model wrote.

    A decoder's query reads one token and writes the next, so its place is that of the token that it wrote.
    """
    source, target = sequence
    if kind == "encoder":
        return source, source
    whole = target if target.ids else source
    read = Placed(target.ids[:-1], target.places[:-1]) if target.ids else source
    following = [*whole.places[1:], None][: len(read.ids)]
    written = [place if place and place.text == answer else None for place in following]
    return Placed(read.ids, written), source if kind == "cross" else read


def block_diagonal(blocks: Sequence[Floats]) -> Floats:
    """No token of one pass attends to a token of another."""
    whole = np.zeros(np.sum([block.shape for block in blocks], axis=0), np.float32)
    row = column = 0
    for block in blocks:
        height, width = block.shape
        whole[row : row + height, column : column + width] = block
        row, column = row + height, column + width
    return whole
