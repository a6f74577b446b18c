"""Whisper's search: from a batch of spectrograms to each one's language and tokens.

A text opens with the start token, its language, its task and a token that asks for no timestamps. A request's
prompt ends at the start token, since the scores after it tell the language, and whether there is any speech.
The rest are forced one by one. No window is told what the one before it said, so a mistake cannot spread.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.logits import log_softmax
from numbaformer.inference.logits import Logits
from numbaformer.inference.processors import Processor, Progress
from numbaformer.inference.protocol import EncoderOutput, Engine
from numbaformer.inference.request import Request, Rules
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.search import complete

_MAYBE_SILENT, _SURELY_SILENT = 0.4, 0.9  # probabilities of no speech
_UNSURE = -0.7  # a text's mean log-probability
_SURE_LANGUAGE = 0.5  # a probability
_RETRY_TEMPERATURES = 0.3, 0.6, 1.0  # for a window whose text has fallen into a loop
_LOOP_TOKENS, _LOOP_REPEATS = 48, 4  # a loop is the same tokens at least so many times, and this many in all


class SpeechTokens(NamedTuple):
    """The ids of a model's special tokens. All from `end` up are special, and the timestamps come last."""

    start: int
    end: int
    no_timestamps: int
    languages: dict[str, int]  # by their codes. A model of English alone has none, and no tasks
    tasks: list[int]  # those that ask for the words themselves, and for their English
    suppressed: list[int]
    suppressed_first: list[int]

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def previous(self) -> int:
        """It marks a text as coming before the window, which is how a user's prompt is given."""
        return self.no_timestamps - 2

    def opening(self, language: str, to_english: bool = False) -> list[int]:
        """What comes before a text. Its last token is left out to ask for timestamps."""
        asked = [self.languages[language], self.tasks[to_english]] if self.languages else []
        return [self.start, *asked, self.no_timestamps]

    def language_probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[rows, languages]`, from the scores after the start token."""
        return np.asarray(np.exp(log_softmax(logits[:, list(self.languages.values())])))


@dataclass
class Speaker:
    """What the windows of one recording share."""

    language: str | None  # unless it is given, that of the first that leaves no doubt


@dataclass(eq=False)
class Utterance:
    """One window, and what the search finds of it."""

    memory: EncoderOutput
    speaker: Speaker
    key: int  # which fixes its random numbers
    language: str = ""
    no_speech: float = 0.0  # the model's probability of that
    tokens: list[int] = field(default_factory=list)  # of the text alone
    log_prob: float = 0.0  # of those and the end token
    is_cut: bool = False

    def is_invented(self, pitched_seconds: Callable[[], float]) -> bool:
        """The model doubts a lone word as much as its own inventions, so then the sound decides.

        Noise has no pitch, and music has one for far longer than the few words that it brings.
        """
        if self.no_speech < _MAYBE_SILENT or self.log_prob / (len(self.tokens) + 1) > _UNSURE:
            return False
        return self.no_speech > _SURELY_SILENT or not 0 < pitched_seconds() < len(self.tokens)


class SpeechSearch:
    """`context` comes before the start token, and `limit` is on the tokens of a window's text."""

    def __init__(
        self, engine: Engine, tokens: SpeechTokens, context: list[int], to_english: bool, limit: int
    ) -> None:
        self._engine, self._tokens, self._to_english = engine, tokens, to_english
        self._prompt = [*context, tokens.start]
        self._forced = 3 if tokens.languages else 1  # tokens of the opening, after the prompt
        self._limit = self._forced + limit
        self._utterances: dict[EncoderOutput, Utterance] = {}
        self._suppressed = np.arange(engine.vocab_size) > tokens.end
        self._suppressed[tokens.suppressed] = True

    def run(self, utterances: Sequence[Utterance], sampling: SamplingParameters) -> None:
        """A text that loops is written again with sampling. If every try loops, the first is cut short."""
        self._utterances = {each.memory: each for each in utterances}
        looping = self._write(utterances, sampling, keeps_loops=True)
        for temperature in _RETRY_TEMPERATURES:
            retry = replace(sampling, beams=1, temperature=max(temperature, sampling.temperature))
            looping = self._write(looping, retry, keeps_loops=False)

    def _write(
        self, utterances: Sequence[Utterance], sampling: SamplingParameters, keeps_loops: bool
    ) -> list[Utterance]:
        """Returns those whose texts looped."""
        sampling = replace(
            sampling, min_new_tokens=sampling.min_new_tokens and self._forced + sampling.min_new_tokens
        )
        rules = _SpeechRules(sampling, (self._tokens.end,), first=self._process)
        requests = [
            Request(list(self._prompt), self._limit, rules, each.memory, each.key, stop=_is_loop)
            for each in utterances
        ]
        complete(self._engine, requests)
        looping = []
        for utterance, request in zip(utterances, requests, strict=True):
            tokens, loops = request.answer[self._forced :], request.finish_reason == "stop"
            if loops:
                looping.append(utterance)
            if keeps_loops or not loops:
                utterance.tokens = _before_repeats(tokens) if loops else tokens
                utterance.log_prob, utterance.is_cut = request.log_prob, request.finish_reason != "end"
        return looping

    def _process(self, logits: Logits, progress: Progress) -> None:
        """The logits processor. A batch starts together, so all its rows have as many tokens."""
        count = int(progress.counts[0])
        if count < self._forced:
            utterances = [self._utterances[source] for source in progress.sources()]
            if count == 0:
                self._listen(logits.values(), utterances)
            openings = [self._tokens.opening(each.language, self._to_english) for each in utterances]
            wanted = np.array([opening[count + 1] for opening in openings])
            for token in set(wanted.tolist()):
                logits.force(wanted == token, token)
            return
        logits.suppress(self._suppressed)
        if count == self._forced:
            logits.ban([self._tokens.suppressed_first] * len(progress.counts))

    def _listen(self, logits: NDArray[np.float32], utterances: list[Utterance]) -> None:
        """Read the scores after the start token."""
        tokens = self._tokens
        for utterance, row in zip(utterances, logits, strict=True):
            utterance.no_speech = math.exp(log_softmax(row[None])[0, tokens.no_speech])
            utterance.language = utterance.language or utterance.speaker.language or ""
            if not utterance.language:
                [probabilities] = tokens.language_probabilities(row[None])
                utterance.language = list(tokens.languages)[probabilities.argmax()]
                if utterance.no_speech < _MAYBE_SILENT and probabilities.max() > _SURE_LANGUAGE:
                    utterance.speaker.language = utterance.language


@dataclass(frozen=True, eq=False, kw_only=True)
class _SpeechRules(Rules):
    first: Processor

    @cached_property
    def processors(self) -> list[Processor]:
        return [self.first, *Rules(self.sampling, self.ends).processors]


def _loop_period(tokens: list[int]) -> int:
    """How many tokens the text has come to repeat over and over, or 0."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        span = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        if tokens[-1] == tokens[-1 - period] and span <= len(tokens):
            tail = tokens[-span:]
            if tail[period:] == tail[:-period]:
                return period
    return 0


def _is_loop(tokens: list[int]) -> bool:
    return _loop_period(tokens) > 0


def _before_repeats(tokens: list[int]) -> list[int]:
    """With only the first turn of the loop that ends them."""
    period, end = _loop_period(tokens), len(tokens)
    while end > period > 0 and tokens[end - 1] == tokens[end - 1 - period]:
        end -= 1
    return tokens[:end]
