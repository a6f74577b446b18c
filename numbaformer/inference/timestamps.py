"""The times of a window's phrases. Whisper reads the text that it wrote again, and may only add timestamps.

Asking for timestamps from the start would change its words a little. This way a text is the same with or
without its times, and the encoder still runs once.
"""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.inference.protocol import EncoderOutput, Engine
from numbaformer.inference.speech import SpeechTokens

_TICKS = 50  # timestamps a second

Scores = NDArray[np.float32]  # one row's logits


class Phrase(NamedTuple):
    start: float  # seconds into its window
    end: float
    tokens: list[int]


class Untimed(NamedTuple):
    """A window's text."""

    memory: EncoderOutput
    prompt: list[int]
    tokens: list[int]
    seconds: float


def timed_phrases(
    engine: Engine, special: SpeechTokens, texts: Sequence[Untimed], may_begin: Callable[[int], bool]
) -> list[list[Phrase]]:
    """For each text. `may_begin` says whether a phrase can begin with a token."""
    found: list[list[Phrase]] = [[] for _ in texts]
    if not texts:
        return found
    readers = [
        _read(text, special, engine.max_length, may_begin, phrases)
        for text, phrases in zip(texts, found, strict=True)
    ]
    for reader in readers:
        next(reader)
    steps = max(len(text.tokens) for text in texts)
    rows = engine.start([text.prompt for text in texts], [text.memory for text in texts], steps)
    while True:
        chosen = [reader.send(scores) for reader, scores in zip(readers, rows.logits(), strict=True)]
        unfinished = [row for row, token in enumerate(chosen) if token != special.end]
        if not unfinished:
            return found
        readers = [readers[row] for row in unfinished]
        rows.advance(np.array(unfinished), np.array([chosen[row] for row in unfinished]))


def _read(
    text: Untimed,
    special: SpeechTokens,
    max_length: int,
    may_begin: Callable[[int], bool],
    found: list[Phrase],
) -> Generator[int, Scores, None]:
    """It is sent the scores after each token, and yields the next token. It adds the phrases to `found`."""
    zero, last_tick = special.no_timestamps + 1, round(text.seconds * _TICKS)
    spare = max_length - len(text.prompt) - len(text.tokens) - 1  # positions for further timestamps

    def likeliest_tick(scores: Scores, earliest: int) -> int:
        ticks = scores[zero + earliest : zero + last_tick + 1]
        return earliest + int(ticks.argmax()) if len(ticks) else last_tick

    def wants_timestamp(scores: Scores) -> bool:
        """Whisper's rule: the timestamps together are likelier than any one token of text."""
        return bool(np.logaddexp.reduce(scores[zero:]) > scores[: special.end].max())

    scores = yield special.start
    start, tokens = likeliest_tick(scores, 0), list[int]()
    scores = yield zero + start
    for token in text.tokens:
        if tokens and spare >= 2 and may_begin(token) and wants_timestamp(scores):
            end = likeliest_tick(scores, start + 1)
            if end < last_tick:
                found.append(Phrase(start / _TICKS, end / _TICKS, tokens))
                scores = yield zero + end
                start, tokens, spare = min(likeliest_tick(scores, end), last_tick - 1), [], spare - 2
                scores = yield zero + start
        tokens.append(token)
        scores = yield token
    found.append(Phrase(start / _TICKS, likeliest_tick(scores, start + 1) / _TICKS, tokens))
    yield special.end
