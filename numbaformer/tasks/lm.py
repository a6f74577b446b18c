"""Language modelling: predicting the next token of one long stream of text, and continuing prompts."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from numbaformer import search
from numbaformer.errors import InputError
from numbaformer.models import LanguageModel
from numbaformer.tasks import cache
from numbaformer.tasks.base import Engine, Plan, Prediction, Start, Task, in_batches, log_softmax
from numbaformer.tasks.planner import Planner
from numbaformer.text.account import Account, list_lines
from numbaformer.text.batching import batch_by_length
from numbaformer.text.chat import chat_prompt
from numbaformer.text.data import Data, Reading
from numbaformer.text.packing import Packer
from numbaformer.text.plain import stream_plain
from numbaformer.text.spool import Spool, in_blocks
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.packed import Lazy
from numbaformer.training.settings import Settings

NEW_TOKENS = 100
_TUNING_CONTEXT, _SCORING_CONTEXT = 256, 1024  # the most tokens in a window, whatever the model could read
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 64, 8192  # counted over all beams; they bound the cache
_STRETCH, _LINE_END = 200_000, re.compile(r"\S(?=\n)")
_LINES_AT_ONCE = 256


@dataclass(frozen=True)
class Windows(Examples):
    """A stream, cut into windows that share one token with the next. Each epoch cuts it at other places."""

    stream: NDArray[Any] = field(kw_only=True)
    shifts: bool = field(kw_only=True)

    @classmethod
    def of(cls, stream: NDArray[Any], context: int, shifts: bool = False) -> "Windows":
        if len(stream) < 2:
            raise InputError("the text is one token long, which leaves nothing to predict")
        counts = np.minimum(context, np.arange(len(stream) - 1, 0, -context))
        return cls(_windows(stream, context, 0), None, counts, counts, stream=stream, shifts=shifts)

    def draw(self, generator: np.random.Generator) -> tuple[Sequence[Any], None]:
        context = int(self.predictions[0])
        return _windows(self.stream, context, int(generator.integers(context)) if self.shifts else 0), None

    def _separated(self, sequences: Sequence[Any]) -> Iterator[NDArray[Any]]:
        if not sequences:
            return
        context = int(self.predictions[0])
        whole = sliding_window_view(self.stream, context + 1)[::context][: len(self) - 1]
        for first in range(0, len(whole), rows := max(1, _STRETCH // context)):
            yield np.insert(whole[first : first + rows].astype(np.int32), context + 1, -1, axis=1)
        yield np.append(sequences[-1], -1)


def _windows(stream: NDArray[Any], context: int, shift: int) -> Lazy:
    """Those of the stream with its last `shift` tokens moved to the front."""

    def window(index: int) -> NDArray[np.int32]:
        start, stop = index * context - shift, min((index + 1) * context + 1, len(stream)) - shift
        return stream[np.arange(start, stop) if start < 0 else slice(start, stop)].astype(np.int32)

    return Lazy(-(-(len(stream) - 1) // context), window)


@dataclass(frozen=True)
class Continue(Task):
    name = "lm"
    end_id: int | None = None  # a checkpoint's token for the end of a text
    chat_template: str | None = None

    @classmethod
    def plan(
        cls,
        data: Data,
        valid: Data | None,
        settings: Settings,
        start: Start | None = None,
        folder: Path | None = None,
    ) -> Plan:
        planner = Planner(settings, start, LanguageModel, cls.name, folder)
        tokenizer, arrays = planner.tokenised(data, valid, partial(_tokenise, planner, data, valid))
        task = start.task if start and isinstance(start.task, cls) else cls(tokenizer, planner.max_length)
        context = settings.max_length or min(
            planner.max_length, _TUNING_CONTEXT if start else planner.max_length
        )
        train = Windows.of(arrays["training"], context, shifts=True)
        planner.choose_recipe(train, tuning_lr=3e-4, dropout=0.0)
        model = LanguageModel(planner.config(tokenizer.vocab_size, encoder_layers=0), settings.seed)
        examples = train, Windows.of(arrays["validation"], context)
        return planner.plan(task, model, examples, f"{len(train.stream):,} tokens")

    @property
    def generation(self) -> search.Generation:
        return search.Generation(None, self.end_id, 0, NEW_TOKENS, self.max_length)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "eos_token_id": self.end_id}

    def predict(
        self, engine: Engine, texts: Sequence[str], first: int = 1, /, **options: Any
    ) -> list[Prediction]:
        """Each prompt's continuation."""
        prompts, limit, strategy = self._prepare(texts, first, options)
        predictions: list[Prediction] = [{} for _ in texts]
        held = [strategy.beams * min(len(ids) + limit, self.max_length) for ids in prompts]
        for group in batch_by_length(held, tokens=_TOKENS_AT_ONCE, rows=_ROWS_AT_ONCE // strategy.beams):
            rows, batch = group.tolist(), [prompts[i] for i in group]
            found = search.generate(
                engine,
                batch,
                limits=limit,
                end=self.end_id,
                strategy=strategy,
                keys=(group + first - 1).tolist(),
            )
            for i, (tokens, log_prob, ended) in zip(rows, found, strict=True):
                text = "".join(self.tokenizer.spell(tokens, prompts[i]))
                predictions[i] = {
                    "prediction": text,
                    "confidence": math.exp(log_prob / (len(tokens) + ended)),
                }
        return predictions

    def stream(self, engine: Engine, text: str, line: int, **options: Any) -> Iterator[str]:
        [prompt], limit, strategy = self._prepare([text], line, options)
        tokens = search.stream(engine, prompt, limit=limit, end=self.end_id, strategy=strategy, key=line - 1)
        return self.tokenizer.spell(tokens, prompt)

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """Every token but the first is predicted once, from those before it in its window."""
        self.check_options(options)
        stream = np.concatenate(list(_encode(self.tokenizer, _read(data, reading, Account()))))
        windows = Windows.of(stream, min(self.max_length, _SCORING_CONTEXT))
        summed = 0.0
        for _, batch in in_batches(windows.inputs, _SCORING_CONTEXT):
            log_probs = log_softmax(engine.logits([window[:-1] for window in batch]))
            answers = np.concatenate([window[1:] for window in batch])
            summed -= float(log_probs[np.arange(len(answers)), answers].sum(dtype=np.float64))
        loss = summed / int(windows.predictions.sum())
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def _prepare(
        self, texts: Sequence[str], first_line: int, options: dict[str, Any]
    ) -> tuple[list[list[int]], int, search.Strategy]:
        self.check_options(
            options, "max_new_tokens", "chat", *(each.name for each in fields(search.Strategy))
        )
        limit, chat = options.pop("max_new_tokens", None), options.pop("chat", False)
        strategy = search.Strategy(**options)
        limit = strategy.checked_limit(limit) or max(NEW_TOKENS, strategy.min_new_tokens)
        texts = list(map(self.spelled, texts))
        if chat:
            prompts = [chat_prompt(self.tokenizer, self.chat_template, text) for text in texts]
        else:
            encoded = self.tokenizer.encode_batch(texts, special_tokens=False)
            blank = (
                [self.end_id]
                if self.end_id is not None
                else self.tokenizer.encode("\n", special_tokens=False)
            )
            prompts = [_opening(self.tokenizer) + ids or blank for ids in encoded]
        if long := [i for i, ids in enumerate(prompts) if len(ids) >= self.max_length]:
            raise InputError(
                f"too long to continue: {list_lines([i + first_line for i in long])}. A prompt must be "
                f"shorter than the model's context of {self.max_length} tokens, not {len(prompts[long[0]])}"
            )
        return prompts, limit, strategy


def _tokenise(planner: Planner, data: Data, valid: Data | None, writer: cache.Writer) -> Tokenizer:
    accounts = [Account(data, "training"), Account(valid, "validation")]
    text = Spool(([part] for part in _read(data, planner.reading, accounts[0])), planner.folder)
    length = sum(map(len, text))
    at = count = 0
    if valid is None:
        count = min(100_000, max(16, length // 20))
        if length < 4 * count:
            raise InputError(f"{length} characters are too few to train and validate on")
        at = int(np.random.default_rng(planner.settings.seed).integers(length - count))
        planner.notes.append(f"Held out {count:,} characters for validation; --valid gives your own.")
        valid_text: Iterable[str] = _between(text, (at, at + count))
    else:
        valid_text = Spool(([part] for part in _read(valid, planner.reading, accounts[1])), planner.folder)
    kept = partial(_between, text, (0, at), (at + count, length))
    tokenizer = planner.tokenizer(lambda: _stretches(kept()), "stream")
    for role, parts in (("training", kept()), ("validation", valid_text)):
        for ids in _encode(tokenizer, parts):
            writer.append_ids(role, ids, tokenizer.vocab_size)
    planner.report(accounts, "lines")
    return tokenizer


def _read(data: Data, reading: Reading, account: Account) -> Iterator[str]:
    """The text, in parts."""
    for lines in in_blocks(stream_plain(data, reading, account), _LINES_AT_ONCE):
        yield "\n".join(lines) + "\n"


def _between(parts: Iterable[str], *spans: tuple[int, int]) -> Iterator[str]:
    """What these spans of the whole text hold."""
    before = 0
    for part in parts:
        yield from (part[max(0, start - before) : max(0, stop - before)] for start, stop in spans)
        before += len(part)


def _stretches(parts: Iterable[str]) -> Iterator[str]:
    """The text in parts that a tokenizer can hold. They meet where a line ends, and so where a token does."""
    text = ""
    for part in parts:
        text, start = text + part, 0
        while found := _LINE_END.search(text, start + _STRETCH):
            yield text[start : found.end()]
            start = found.end()
        text = text[start:]
    if text:
        yield text


def _encode(tokenizer: Tokenizer, parts: Iterable[str]) -> Iterator[NDArray[np.int32]]:
    packer = Packer(tokenizer)
    yield np.array(_opening(tokenizer), np.int32)
    for stretch in _stretches(parts):
        yield packer.pack([stretch])[0]


def _opening(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    ids, first, _ = tokenizer.frame([])
    return ids[:first]


TASK = Continue
