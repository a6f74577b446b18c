"""From recordings of any length to their transcripts. The windows of all the recordings share batches."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from numbaformer.data.media import FileError
from numbaformer.data.pitch import pitched_seconds
from numbaformer.data.sound import Recording
from numbaformer.data.spectrogram import FRAMES_PER_SECOND, log_mel
from numbaformer.data.speech_windows import Window, speech_windows
from numbaformer.inference import protocol
from numbaformer.inference.passes import Forward, finite
from numbaformer.inference.protocol import EncoderOutput
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.speech import Speaker, SpeechSearch, SpeechTokens, Utterance
from numbaformer.inference.speech_options import SpeechOptions
from numbaformer.inference.timestamps import Phrase, Untimed, timed_phrases
from numbaformer.text.languages import UNSPACED
from numbaformer.text.tokenizer import Tokenizer

_FRAMES_AT_ONCE = 3000  # for the encoder, whose activations then stay in the cache
_MOST_WAITING = 256  # finished recordings that wait for a batch to fill, as silent or damaged ones do


class Engine(protocol.Engine, Forward, Protocol):
    """An encoder-decoder, run natively or by ONNX Runtime."""


class Segment(NamedTuple):
    start: float
    end: float
    text: str


@dataclass
class Transcript:
    recording: Recording
    speaker: Speaker
    segments: list[Segment] = field(default_factory=list)  # whose texts keep the spaces before them
    log_prob: float = 0.0
    tokens: int = 0
    cut_at: list[float] = field(default_factory=list)  # the starts of the windows whose texts are unfinished
    error: FileError | None = None
    guessed_language: str | None = None  # that of its first window with a text

    @property
    def language(self) -> str | None:
        return self.speaker.language or self.guessed_language

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def confidence(self) -> float:
        return math.exp(self.log_prob / max(1, self.tokens))


class _Waiting(NamedTuple):
    transcript: Transcript
    window: Window
    number: int  # in its recording


@dataclass
class Transcriber:
    engine: Engine
    tokenizer: Tokenizer
    special: SpeechTokens
    bands: int
    seconds: int  # in a window
    batch_size: int  # windows
    options: SpeechOptions  # with a language's code, or None
    sampling: SamplingParameters
    context: list[int]  # the ids of the options' prompt, after their marker
    limit: int  # on the tokens of a window's text
    on_progress: Callable[[Recording, float], None] = lambda recording, seconds: None

    def __call__(self, recordings: Iterable[Recording]) -> Iterator[Transcript]:
        """In order, each as soon as its last window has been through the model."""
        batch: list[_Waiting] = []
        read: deque[Transcript] = deque()  # to their ends, though their last windows may be in the batch
        frames = self.seconds * FRAMES_PER_SECOND
        for recording in recordings:
            transcript = Transcript(recording, Speaker(self.options.language))
            windows = speech_windows(recording.blocks(), self.bands, frames, self.options.skip_silence)
            try:
                for number, window in enumerate(windows):
                    batch.append(_Waiting(transcript, window, number))
                    if len(batch) == self.batch_size:
                        yield from self._finish(batch, read)
            except FileError as error:
                transcript.error = error
            read.append(transcript)
            if not batch or len(read) > _MOST_WAITING:
                yield from self._finish(batch, read)
        yield from self._finish(batch, read)

    def _finish(self, batch: list[_Waiting], read: deque[Transcript]) -> Iterator[Transcript]:
        """Empty both."""
        if batch:
            self._transcribe(batch)
            self.on_progress(batch[-1].transcript.recording, batch[-1].window.end)
            batch.clear()
        while read:
            yield read.popleft()

    def _transcribe(self, batch: list[_Waiting]) -> None:
        memories = self._encoded([each.window for each in batch])
        utterances = [
            Utterance(memory, each.transcript.speaker, key=each.number)
            for each, memory in zip(batch, memories, strict=True)
        ]
        search = SpeechSearch(self.engine, self.special, self.context, self.options.to_english, self.limit)
        search.run(utterances, self.sampling)
        spoken = [pair for pair in zip(batch, utterances, strict=True) if self._has_speech(*pair)]
        for (waiting, utterance), phrases in zip(spoken, self._phrases(spoken), strict=True):
            transcript = waiting.transcript
            transcript.guessed_language = transcript.guessed_language or utterance.language
            first, *others = (self._segment(waiting.window, phrase) for phrase in phrases)
            if self.options.to_english or utterance.language not in UNSPACED:
                first = first._replace(text=f" {first.text.lstrip()}")
            transcript.segments += [first, *others]
            transcript.log_prob += utterance.log_prob
            transcript.tokens += len(utterance.tokens) + 1
            if utterance.is_cut:
                transcript.cut_at.append(waiting.window.start)

    def _encoded(self, windows: list[Window]) -> list[EncoderOutput]:
        frames = self.seconds * FRAMES_PER_SECOND
        at_once = max(1, _FRAMES_AT_ONCE * self.engine.batch_scale(_FRAMES_AT_ONCE) // frames)
        memories: list[EncoderOutput] = []
        for first in range(0, len(windows), at_once):
            spectrograms = [log_mel(window.power, frames) for window in windows[first : first + at_once]]
            rows = finite(self.engine.embeddings(spectrograms))
            memories += map(EncoderOutput, rows.reshape(len(spectrograms), -1, rows.shape[1]))
        return memories

    def _has_speech(self, waiting: _Waiting, utterance: Utterance) -> bool:
        if self.options.skip_silence and utterance.is_invented(
            partial(pitched_seconds, waiting.window.speech)
        ):
            return False
        return bool(self.tokenizer.decode(utterance.tokens).strip())

    def _phrases(self, spoken: list[tuple[_Waiting, Utterance]]) -> list[list[Phrase]]:
        if not self.options.timestamps:
            return [[Phrase(0.0, self.seconds, utterance.tokens)] for _, utterance in spoken]
        texts = []
        for (_, window, _), utterance in spoken:
            prompt = self.special.opening(utterance.language, self.options.to_english)[:-1]
            texts.append(Untimed(utterance.memory, prompt, utterance.tokens, window.end - window.start))
        return timed_phrases(self.engine, self.special, texts, self._may_begin)

    def _may_begin(self, token: int) -> bool:
        """A phrase begins with a space; or, in a script that has none, with a whole character."""
        first = self.tokenizer.decode([token])[:1]
        return first.isspace() or (first.isalpha() and first >= "\u0e00")

    def _segment(self, window: Window, phrase: Phrase) -> Segment:
        """The model's times are kept within those at which there is speech, if they overlap them."""
        start, end = window.start + phrase.start, min(window.start + phrase.end, window.end)
        if max(start, window.speech_start) < min(end, window.speech_end):
            start, end = max(start, window.speech_start), min(end, window.speech_end)
        return Segment(round(start, 2), round(end, 2), self.tokenizer.decode(phrase.tokens))
