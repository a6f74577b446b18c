"""Speech to text: a `Seq2Seq` that reads spectrograms, such as Whisper, scored by its error rates."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from numbaformer.data import cache
from numbaformer.data.media import FileError
from numbaformer.data.packed import Lazy
from numbaformer.data.report import LoadReport
from numbaformer.data.sound import RATE, Recording, stored, write_wav
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spectrogram import FRAMES_PER_SECOND, log_mel, mel_power
from numbaformer.errors import InputError
from numbaformer.files import write_json
from numbaformer.inference.constraints import NONE
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.protocol import EncoderOutput
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.speech import SpeechTokens
from numbaformer.inference.speech_options import SpeechOptions
from numbaformer.inference.transcriber import Transcriber, Transcript
from numbaformer.models import Model, Seq2Seq
from numbaformer.notices import Notice, first_few, warn_of, with_notices
from numbaformer.pretrained import speech_settings
from numbaformer.pretrained.family import HubHead
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.speech_settings import POSITIONS_PER_SECOND, language_code
from numbaformer.pretrained.writer import HubSettings
from numbaformer.tasks.base import Corpus, Dataset, Encoded, Engine, Job, Prediction, Program
from numbaformer.tasks.common.listening import ListeningTask, Progress
from numbaformer.tasks.common.listening_program import SAMPLE, listening_program
from numbaformer.tasks.common.writing import with_defaults
from numbaformer.tasks.schemas.spoken import Clip, ClipReader
from numbaformer.text.languages import UNSPACED
from numbaformer.text.pieces import shown
from numbaformer.text.subtitles import clock
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.clips import Spectrograms, VariedClips
from numbaformer.training.error_rates import error_rates
from numbaformer.training.examples import Examples

log = logging.getLogger(__name__)

_SPEECH_OPTIONS = [each.name for each in fields(SpeechOptions)]
_SEARCH_OPTIONS = ["max_new_tokens", *(each.name for each in fields(SamplingParameters))]
_BATCH_BYTES, _MOST_WINDOWS = 400_000_000, 64  # of a batch's keys and values for cross-attention
_HEARD_FOR_LANGUAGE = 8  # clips, which tell the language of data that does not say
_CLIPS_TO_SHORTEN = 30  # with fewer, a model cannot get used to a shorter window
_ROOM = 1.25  # times the longest clip: the shorter window


@dataclass(frozen=True)
class Transcribe(ListeningTask):
    name, model_class, needs = "transcribe", Seq2Seq, "a speech recogniser, such as Whisper"
    needs_base, has_long_rows, answers = True, True, True
    tuning_lr, own_options = 1e-4, ("language", "window_seconds")
    hub_head = HubHead("transcribe")
    sample_options = {"max_new_tokens": 3, "skip_silence": False}  # noqa: RUF012

    bands: int  # of the spectrogram
    seconds: int  # that it reads at once
    special: dict[str, Any]  # the `SpeechTokens`
    second_bytes: int  # that a second of a window takes in the KV cache
    language: str | None = None  # that it assumes
    search: dict[str, Any] = field(default_factory=dict)  # defaults for the options
    knows_times: bool = True  # fine-tuning, which has no timestamps, makes it forget them

    @cached_property
    def tokens(self) -> SpeechTokens:
        return SpeechTokens(**self.special)

    @property
    def frames(self) -> int:
        return self.seconds * FRAMES_PER_SECOND

    # Training

    @classmethod
    def tuning_epochs(cls, rows: int) -> int:
        return min(6, max(2, round(6 * (200 / rows) ** 0.5)))

    @classmethod
    def read(cls, job: Job) -> Corpus:
        loader, reader = job.loader, ClipReader()
        parts = loader.split(
            lambda data, report: map(tuple, reader.read(data, loader.reading, report)), "recordings"
        )
        return Corpus(parts, texts=lambda: (), fields={"reader": reader}, noun="recordings")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task: Self = replace(job.earlier, tokenizer=tokenizer, max_length=job.max_length, knows_times=False)
        reader, clips = corpus.fields["reader"], corpus.parts["training"]
        if not job.resumed:
            task = replace(task, language=task._language_of(job, reader, map(Clip._make, clips)))
            task = replace(task, seconds=task._asked_seconds(job.settings.window_seconds))
        longest = max(task._write(job, reader, role, part, writer) for role, part in corpus.parts.items())
        if job.resumed or job.settings.window_seconds or len(clips) < _CLIPS_TO_SHORTEN:
            return task
        if (seconds := math.ceil(longest * _ROOM + 1)) < task.seconds:
            job.loader.notes.append(
                f"The clips are short, so the model will read {seconds} seconds at once. To keep its "
                f"{task.seconds}, give --window-seconds {task.seconds}."
            )
        return replace(task, seconds=min(seconds, task.seconds))

    def _asked_seconds(self, asked: int | None) -> int:
        if asked and asked > self.seconds:
            raise InputError(f"window_seconds must be at most the base model's {self.seconds}, not {asked}")
        return asked or self.seconds

    def _language_of(self, job: Job, reader: ClipReader, clips: Iterable[Clip]) -> str | None:
        """That of all the clips, or None if their rows name several."""
        if job.settings.language:
            return language_code(job.settings.language, self.tokens)
        named, heard = set[str](), list[Clip]()
        for clip in clips:
            named.add(clip.language and language_code(clip.language, self.tokens))
            heard += [clip][: _HEARD_FOR_LANGUAGE - len(heard)]
        if "" not in named:
            return named.pop() if len(named) == 1 else None
        if len(named) > 1:
            raise InputError("only some rows name their language: give --language for the others")
        if self.language or not self.tokens.languages:
            return self.language or "en"
        assert job.base
        language = self._language_heard(NativeEngine(job.base.model), map(reader.recording, heard))
        job.loader.notes.append(f"The language sounds like {language}; --language gives another.")
        return language

    def _language_heard(self, engine: Engine, recordings: Iterable[Recording]) -> str:
        """The clips are joined, since a word or two says little of its language."""
        parts = [np.zeros(1, np.float32)]
        for recording in recordings:
            try:
                parts += list(islice(recording.blocks(), 1))
            except FileError:
                continue  # it is named when it is left out
        samples = np.concatenate(parts)[: self.seconds * RATE]
        spectrogram = log_mel(mel_power(samples, self.bands, self.frames), self.frames)
        memory = EncoderOutput(engine.embeddings([spectrogram]))
        logits = engine.start([[self.tokens.start]], [memory], 1).logits()
        return list(self.tokens.languages)[self.tokens.language_probabilities(logits).argmax()]

    def _write(self, job: Job, reader: ClipReader, role: str, clips: Any, writer: cache.Writer) -> float:
        """Returns the seconds of the longest clip."""
        report, longest, failures = job.loader.reports[role], 0, []
        for clip in map(Clip._make, clips):
            try:
                samples = reader.recording(clip).whole(self.seconds)
            except FileError as error:
                failures.append(str(error))
                report.left_out["its file cannot be used"].append(clip.line)
                continue
            ids = self._target(clip.text, clip.language)
            if samples is None:
                report.left_out[f"longer than {self.seconds} seconds"].append(clip.line)
            elif len(ids) - 1 > self.max_length:
                report.left_out[f"longer than --max-length {self.max_length}"].append(clip.line)
            else:
                writer.append(f"{role} sound", stored(samples))
                writer.append(f"{role} sound ends", np.array([writer.count(f"{role} sound")]))
                writer.append_sequences(
                    f"{role} texts", np.array(ids), np.array([len(ids)]), self.tokenizer.vocab_size
                )
                longest = max(longest, len(samples))
        if not longest:
            reasons = failures[:1] or [f"each is {' or '.join(report.left_out)}"]
            raise InputError(f"no {role} recording can be used: {reasons[0]}")
        if failures:
            job.loader.warnings.append(f"{first_few(failures, 10, '; ')}.")
        return longest / RATE

    def _target(self, text: str, language: str = "") -> list[int]:
        """As Whisper writes a text: after a space, unless its script has none or no text may begin so."""
        language = language_code(language, self.tokens) if language else self.language or "en"
        ids = self._ids(f" {text}")
        if language in UNSPACED or ids[0] in self.tokens.suppressed_first:
            ids = self._ids(text)
        return [*self.tokens.opening(language), *ids, self.tokens.end]

    def _ids(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text, special_tokens=False)
        if max(ids) >= self.tokens.end:
            raise InputError(f"the text {text!r:.60} holds one of the model's markers, such as a timestamp")
        return ids

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        def examples(role: str) -> VariedClips:
            sounds = Spectrograms(cache.sequences(arrays, f"{role} sound"), self.bands, self.frames)
            texts = cache.sequences(arrays, f"{role} texts")
            sizes = texts.lengths() - 1, texts.lengths() + self.seconds * POSITIONS_PER_SECOND
            return VariedClips(Lazy(len(texts), sounds.plain), texts, *sizes, spectrograms=sounds)

        train, held = examples("training"), examples("validation")
        valid = Examples(held.inputs, held.targets, held.predictions, held.tokens)
        seconds = train.spectrograms.clips.lengths() / RATE
        example = f"{seconds[0]:.1f} seconds → {shown(self.tokenizer, (train.targets or ())[0])}"
        return Dataset(
            train, valid, f"{len(train):,} recordings ({seconds.sum() / 60:,.1f} minutes)", example
        )

    # Predictions

    def sample(self, text: str) -> Any:
        """A second of a tone that swells and fades as syllables do."""
        times = np.arange(RATE, dtype=np.float32) / RATE
        return 0.3 * np.sin(2 * np.pi * (150 + 10 * len(text)) * times) * np.sin(4 * np.pi * times) ** 4

    def encode(self, example: Any) -> Encoded:
        raise InputError("inspect and the plots of attention take texts and pictures, but not recordings")

    def predict(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        results = []
        for transcript in self._transcriber(engine, options)(_recordings(texts, lines)):
            if transcript.error:
                raise transcript.error
            results.append(_result(transcript))
        return results

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        return self.predict(engine, texts, lines, **{**options, "timestamps": False})

    def predict_files(
        self,
        engine: Engine,
        paths: Sequence[str],
        lines: Sequence[int],
        briefly: bool = False,
        /,
        **options: Any,
    ) -> Iterator[Prediction | FileError]:
        transcriber = self._transcriber(engine, {**options, "timestamps": False} if briefly else options)
        return _with_progress(transcriber, _recordings(paths, lines))

    def _transcriber(self, engine: Engine, options: Mapping[str, Any]) -> Transcriber:
        self.check_options(options, *_SPEECH_OPTIONS, *_SEARCH_OPTIONS)
        speech = self._speech_options({name: options[name] for name in options if name in _SPEECH_OPTIONS})
        given = {name: options[name] for name in options if name in _SEARCH_OPTIONS}
        search = with_defaults(self.search, given, NONE)
        asked_limit = search.pop("max_new_tokens", None)
        sampling = SamplingParameters(**search)

        context = self._context(speech.prompt)
        room = engine.max_length - len(context) - len(self.tokens.opening("en"))
        return Transcriber(
            engine,
            self.tokenizer,
            self.tokens,
            self.bands,
            self.seconds,
            batch_size=min(_MOST_WINDOWS, max(1, _BATCH_BYTES // (self.second_bytes * self.seconds))),
            options=speech,
            sampling=sampling,
            context=context,
            limit=min(room, sampling.checked_limit(asked_limit) or room),
        )

    def _speech_options(self, given: dict[str, Any]) -> SpeechOptions:
        """With the language as its code, or as None if it is to be found."""
        options = SpeechOptions(**given)
        if options.to_english and not self.tokens.languages:
            raise InputError("this model knows only English, so it cannot translate")
        language = options.language or self.language or "auto"
        if language == "auto":
            code = None if self.tokens.languages else "en"
        else:
            code = language_code(language, self.tokens)
        return replace(options, language=code, timestamps=options.timestamps and self.knows_times)

    def _context(self, prompt: str | None) -> list[int]:
        """As in Whisper's training, it may take half of the positions."""
        if not prompt or not prompt.strip():
            return []
        ids, most = self._ids(f" {prompt.strip()}"), self.max_length // 2 - 1
        if len(ids) > most:
            raise InputError(f"the prompt has {len(ids):,} tokens, but there is room for {most}")
        return [self.tokens.previous, *ids]

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """A row's own language is used, unless one is given."""
        report, reader = LoadReport(data, "evaluation"), ClipReader()
        clips = list(reader.read(data, reading, report))
        report.warn()
        truth, found, lines, failures = [], [], [], []
        for language in Counter(clip.language for clip in clips):
            own = [clip for clip in clips if clip.language == language]
            transcriber = self._transcriber(
                engine, {"language": language or None, **options, "timestamps": False}
            )
            for clip, result in zip(
                own, _with_progress(transcriber, list(map(reader.recording, own))), strict=True
            ):
                if isinstance(result, FileError):
                    failures.append(result)
                else:
                    truth.append(clip.text)
                    found.append(result)
                    lines.append(clip.line)
        if not found:
            raise failures[0]
        if failures:
            log.warning(
                f"Left out {len(failures):,} of the evaluation data: {first_few(failures, 10, '; ')}."
            )
        warn_of(found, lines, "the evaluation data")
        return error_rates(truth, [each["prediction"] for each in found])

    # Files

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any]:
        config = files.config
        return {
            "max_length": config.max_length,
            "bands": config.input_width,
            "seconds": speech_settings.read_window(files),
            "second_bytes": 4 * 2 * config.key_width * config.decoder_layers * POSITIONS_PER_SECOND,
            "knows_times": files.settings.get("_knows_times", True),
            **speech_settings.read_speech_generation(files),
        }

    def hub_settings(self) -> HubSettings:
        return HubSettings(
            config={"max_source_positions": self.seconds * POSITIONS_PER_SECOND},
            tokenizer=speech_settings.TOKENIZER_CONFIG,
            generation=speech_settings.generation_config(self.tokens, self.language, self.max_length),
            learned={"_knows_times": self.knows_times},
        )

    def with_beams(self, beams: int) -> Self:
        raise InputError("a speech recogniser's export holds no search: give the beams when you predict")

    def client_program(self) -> Program:
        return listening_program(self.bands, self.frames)

    def add_client_files(self, folder: Path) -> None:
        write_wav(folder / SAMPLE, self.sample(""))
        self._write_preprocessor(folder)

    def add_hub_files(self, folder: Path, model: Model, origin: dict[str, Any]) -> None:
        self._write_preprocessor(folder)

    def _write_preprocessor(self, folder: Path) -> None:
        write_json(
            folder / speech_settings.PREPROCESSOR,
            speech_settings.preprocessor_config(self.bands, self.seconds),
        )


def _recordings(examples: Sequence[Any], lines: Sequence[int]) -> list[Recording]:
    return [Recording(example, f"recording {line}") for example, line in zip(examples, lines, strict=True)]


def _with_progress(transcriber: Transcriber, recordings: list[Recording]) -> Iterator[Prediction | FileError]:
    with Progress(recordings) as progress:
        for transcript in replace(transcriber, on_progress=progress.update)(recordings):
            progress.hide()  # the caller may print
            yield transcript.error or _result(transcript)


def _result(transcript: Transcript) -> Prediction:
    recording, notices = transcript.recording, list[Notice]()
    if recording.damaged_at is not None:
        message = f"{recording.name} is damaged at {clock(recording.damaged_at)}, so some sound is left out."
        notices.append({"code": "truncated", "message": message})
    elif missing := recording.missing_seconds:
        message = f"{recording.name} may be cut off: it lacks {missing:,.1f} of the seconds that it states."
        notices.append({"code": "truncated", "message": message})
    if transcript.cut_at:
        times = first_few(list(map(clock, transcript.cut_at)), 5)
        message = (
            f"The text is unfinished after {times}: it fell into a loop, or reached the limit on tokens."
        )
        notices.append({"code": "length", "message": message})
    result = {
        "prediction": transcript.text,
        "confidence": transcript.confidence,
        "language": transcript.language,
        "duration": round(recording.samples / RATE, 2),
        "segments": [each._replace(text=each.text.strip())._asdict() for each in transcript.segments],
    }
    return with_notices(result, notices)
