"""Language modelling: predicting the next token of one long stream of text, and continuing prompts."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer import search
from numbaformer.errors import InputError
from numbaformer.models import LanguageModel
from numbaformer.tasks.base import Engine, Plan, Prediction, Start, Task, in_batches, list_lines, log_softmax
from numbaformer.tasks.planner import Planner
from numbaformer.text.batching import batch_by_length
from numbaformer.text.chat import chat_prompt
from numbaformer.text.data import Data, Reading
from numbaformer.text.plain import read_plain
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings

NEW_TOKENS = 100
_TUNING_CONTEXT, _SCORING_CONTEXT = 256, 1024  # the most tokens in a window, whatever the model could read
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 64, 8192  # counted over all beams; they bound the cache
_STRETCH, _LINE_END = 200_000, re.compile(r"\S(?=\n)")


@dataclass(frozen=True)
class Windows(Examples):
    """A stream, cut into windows that share one token with the next. Each epoch cuts it at other places."""

    stream: NDArray[np.int32] = field(kw_only=True)
    shifts: bool = field(kw_only=True)

    @classmethod
    def of(cls, stream: NDArray[np.int32], context: int, shifts: bool = False) -> "Windows":
        windows = [stream[start : start + context + 1] for start in range(0, len(stream) - 1, context)]
        counts = np.array([len(window) - 1 for window in windows])
        return cls(windows, None, counts, counts, stream=stream, shifts=shifts)

    def draw(self, generator: np.random.Generator) -> tuple[Sequence[Any], None]:
        context = int(self.predictions[0])
        shifted = np.roll(self.stream, generator.integers(context) if self.shifts else 0)
        return self.of(shifted, context).inputs, None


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
        planner = Planner(settings, start, LanguageModel, cls.name)
        text = _read(data, planner.reading)
        if valid is None:
            count = min(100_000, max(16, len(text) // 20))
            if len(text) < 4 * count:
                raise InputError(f"{len(text)} characters are too few to train and validate on")
            at = int(np.random.default_rng(settings.seed).integers(len(text) - count))
            text, valid_text = text[:at] + text[at + count :], text[at : at + count]
            planner.notes.append(f"Held out {count:,} characters for validation; --valid gives your own.")
        else:
            valid_text = _read(valid, planner.reading)
        tokenizer = planner.tokenizer(_stretches(text), "stream")
        task = start.task if start and isinstance(start.task, cls) else cls(tokenizer, planner.max_length)
        context = settings.max_length or min(
            planner.max_length, _TUNING_CONTEXT if start else planner.max_length
        )
        train = Windows.of(task._encode(text), context, shifts=True)
        planner.choose_recipe(train, tuning_lr=3e-4, dropout=0.0)
        model = LanguageModel(planner.config(tokenizer.vocab_size, encoder_layers=0), settings.seed)
        examples = train, Windows.of(task._encode(valid_text), context)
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
        windows = Windows.of(self._encode(_read(data, reading)), min(self.max_length, _SCORING_CONTEXT))
        summed = 0.0
        for _, batch in in_batches(windows.inputs, _SCORING_CONTEXT):
            log_probs = log_softmax(engine.logits([window[:-1] for window in batch]))
            answers = np.concatenate([window[1:] for window in batch])
            summed -= float(log_probs[np.arange(len(answers)), answers].sum(dtype=np.float64))
        loss = summed / int(windows.predictions.sum())
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def _encode(self, text: str) -> NDArray[np.int32]:
        stretches = (self.tokenizer.encode(stretch, special_tokens=False) for stretch in _stretches(text))
        stream = np.fromiter(chain(self._opening(), chain.from_iterable(stretches)), np.int32)
        if len(stream) < 2:
            raise InputError("the text is one token long, which leaves nothing to predict")
        return stream

    def _opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        ids, first, _ = self.tokenizer.frame([])
        return ids[:first]

    def _prepare(
        self, texts: Sequence[str], first_line: int, options: dict[str, Any]
    ) -> tuple[list[list[int]], int, search.Strategy]:
        self.check_options(
            options, "max_new_tokens", "chat", *(each.name for each in fields(search.Strategy))
        )
        limit, chat = options.pop("max_new_tokens", None), options.pop("chat", False)
        strategy = search.Strategy(**options)
        limit = strategy.checked_limit(limit) or max(NEW_TOKENS, strategy.min_new_tokens)
        if chat:
            prompts = [chat_prompt(self.tokenizer, self.chat_template, text) for text in texts]
        else:
            encoded = self.tokenizer.encode_batch(texts, special_tokens=False)
            blank = (
                [self.end_id]
                if self.end_id is not None
                else self.tokenizer.encode("\n", special_tokens=False)
            )
            prompts = [self._opening() + ids or blank for ids in encoded]
        if long := [i for i, ids in enumerate(prompts) if len(ids) >= self.max_length]:
            raise InputError(
                f"too long to continue: {list_lines([i + first_line for i in long])}. A prompt must be "
                f"shorter than the model's context of {self.max_length} tokens, not {len(prompts[long[0]])}"
            )
        return prompts, limit, strategy


def _read(data: Data, reading: Reading) -> str:
    return "".join(line + "\n" for line in read_plain(data, reading))


def _stretches(text: str) -> list[str]:
    """The text in parts that a tokenizer can hold. They meet where a line ends, and so where a token does."""
    parts, start = [], 0
    while start < len(text):
        found = _LINE_END.search(text, start + _STRETCH)
        parts.append(text[start : found.end() if found else None])
        start += len(parts[-1])
    return parts


TASK = Continue
