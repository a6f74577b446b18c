"""BERT's pre-training: predicting tokens that are hidden from the encoder."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Paired
from numbaformer.data import cache
from numbaformer.data.packed import Lazy
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.errors import InputError
from numbaformer.inference.passes import in_batches, likelihood, log_probabilities
from numbaformer.inference.scores import best_candidates
from numbaformer.inference.truncation import most_characters, room, unknown_text
from numbaformer.models import MaskedLanguageModel
from numbaformer.models.base import IGNORE_INDEX
from numbaformer.notices import list_lines, with_notices
from numbaformer.pretrained.family import HubHead
from numbaformer.tasks.base import (
    Corpus,
    Dataset,
    Encoded,
    Engine,
    Job,
    Prediction,
    Program,
    Task,
    Text,
    View,
    WebTask,
)
from numbaformer.tasks.schemas.plain import stream_plain
from numbaformer.text.packing import Packer
from numbaformer.text.pieces import shown
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.unicode import composed
from numbaformer.training.examples import Examples
from numbaformer.training.hyperparameters import ENCODERS

HIDDEN_FRACTION, MASKED_FRACTION, SWAPPED_FRACTION = 0.15, 0.8, 0.1  # the last two are shares of the first
_MASK = re.compile(r"\[MASK\]|<mask>")
_CANDIDATES = 5
_TOKENS_AT_ONCE = 1024  # an export gives every token's logits
_DRAWN_WHOLE = 1_000_000  # tokens. A corpus up to this size is masked all at once, by one generator

# For an export's README.
_PROGRAM = """\
def predict(text):
    before, after = text.split("[MASK]")
    before = encode(before{trimmed})
    logits = run([*before, {mask}, *encode(after)])[{first} + len(before)]
    logits[{special}] = -np.inf  # the special tokens
    return tokenizer.decode([int(logits[:{vocab_size}].argmax())]).strip().removeprefix("##")
"""


@dataclass(frozen=True)
class Masked(Examples):
    """Passages with no special tokens yet. Each epoch adds those, and hides other tokens of theirs."""

    tokenizer: Tokenizer = field(kw_only=True)
    seen: NDArray[np.int64] = field(kw_only=True)  # the ids that occur
    pairs: bool = field(kw_only=True, default=False)  # whether half of them become two segments

    def draw(self, generator: np.random.Generator) -> tuple[Sequence[Any], Sequence[Any]]:
        """A large corpus is masked as it is used, so there each passage has a generator of its own."""
        if self.tokens.sum() <= _DRAWN_WHOLE:
            drawn = [self._masked(index, generator) for index in range(len(self))]
            return [ids for ids, _ in drawn], [answers for _, answers in drawn]
        seed = int(generator.integers(1 << 62))

        @lru_cache(4096)  # a batch asks for its inputs, and then for its targets
        def masked(index: int) -> tuple[Paired, NDArray[np.int64]]:
            return self._masked(index, np.random.default_rng([seed, index]))

        return Lazy(len(self), lambda i: masked(i)[0]), Lazy(len(self), lambda i: masked(i)[1])

    @cached_property
    def _stops(self) -> list[int]:
        return [
            ids[-1] for ids in self.tokenizer.encode_batch(list(".!?。！？"), special_tokens=False) if ids
        ]

    def _masked(self, index: int, generator: np.random.Generator) -> tuple[Paired, NDArray[np.int64]]:
        tokenizer, passage, count = self.tokenizer, self.inputs[index], self.predictions[index]
        places, fates = generator.choice(len(passage), count, replace=False), generator.random(count)
        shown, answers = np.array(passage), np.full(len(passage), IGNORE_INDEX)
        answers[places] = shown[places]
        shown[places[fates < MASKED_FRACTION]] = tokenizer.mask_id
        swapped = places[fates >= 1 - SWAPPED_FRACTION]
        shown[swapped] = generator.choice(self.seen, len(swapped))
        # Two segments meet where a sentence ends, which teaches the model what a pair looks like.
        cuts = []
        if self.pairs and generator.random() < 0.5:
            ends = np.flatnonzero(np.isin(passage[:-1], self._stops)) + 1
            cuts = [generator.choice(ends)] if len(ends) else []
        parts = [part.tolist() for part in np.split(shown, cuts)]
        ids, _, second = tokenizer.add_special_tokens(*parts)
        places, _, _ = tokenizer.add_special_tokens(*([-1] * len(part) for part in parts))
        is_text = np.array(places) < 0
        targets = np.full(len(ids), IGNORE_INDEX)
        targets[is_text] = answers
        return Paired(ids, second), targets


@dataclass(frozen=True)
class FillMasks(Task):
    name, model_class, presets, dropout = "mlm", MaskedLanguageModel, ENCODERS, 0.0
    hub_head = HubHead("mlm")
    view = View("masks")

    @classmethod
    def read(cls, job: Job) -> Corpus:
        parts = job.loader.split(
            lambda data, report: _documents(data, job.loader.reading, report), "passages", content=repr
        )
        return Corpus(parts, lambda: parts["training"], {}, "lines")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task = cls(tokenizer.with_tokens("mask"), job.max_length)
        for role, texts in corpus.parts.items():
            task._write(texts.blocks(), writer, role, _has_segments(job) and role == "training")
        return task

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        train, tokenizer = self._stored(arrays, "training", _has_segments(job)), self.tokenizer
        ids, answers = train._masked(0, np.random.default_rng(0))
        hidden = [shown(tokenizer, [answer]) if answer != IGNORE_INDEX else "" for answer in answers[:100]]
        amount = f"{train.tokens.sum():,} tokens"
        return Dataset(train, self._stored(arrays, "validation"), amount, shown(tokenizer, ids, hidden))

    def encode(self, example: Text) -> Encoded:
        """A word's token includes the space before it, and so does a mask."""
        if not isinstance(example, str) or not _MASK.search(example):
            return super().encode(example)
        ids, offsets, done = list[int](), list[tuple[int, int]](), 0
        for mask in (*_MASK.finditer(example), None):
            piece = example[done : mask.start() if mask else None]
            if mask and not self.tokenizer.is_characters:
                piece = piece.rstrip(" ")
            [(own, spans)] = self.tokenizer.encode_with_offsets([piece])
            ids += own
            offsets += [(done + start, done + end) for start, end in spans]
            if mask:
                ids.append(self.tokenizer.mask_id)
                offsets.append(mask.span())
                done = mask.end()
        return self.among_special_tokens([ids], offsets)

    def predict(
        self, engine: Engine, texts: Sequence[str], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        """Each text with its masks filled, all in one pass. The rest of it stays as it was typed."""
        self.check_options(options)
        tokenizer, pieces = self.tokenizer, [_MASK.split(text) for text in texts]
        masked = [i for i, own in enumerate(pieces) if len(own) > 1]
        fitting = {i: self.encode(texts[i]).inputs for i in masked if len(texts[i]) <= most_characters(self)}
        sequences = list(fitting.values())
        if long := [lines[i] for i in masked if i not in fitting or len(fitting[i]) > self.max_length]:
            raise InputError(
                f"too long: {list_lines(long)}. The model reads at most {self.max_length} tokens"
            )
        # Only at the start of the input, which is line 2 under a header: a later block may well have no mask.
        if not masked and any(text.strip() for text in texts) and lines[0] <= 2:
            raise InputError("there is no [MASK] to fill in the text")
        predictions: list[Prediction] = [
            {"prediction": text, "confidence": 1.0, "masks": []} for text in texts
        ]
        special = [index for index in tokenizer.special_tokens.values() if index < engine.vocab_size]
        for rows, batch in in_batches(sequences, _TOKENS_AT_ONCE):
            log_probs = log_probabilities(engine.logits(batch, np.concatenate(batch) == tokenizer.mask_id))
            log_probs[:, special] = log_probs[:, tokenizer.vocab_size :] = -np.inf
            ranked = best_candidates(log_probs, min(_CANDIDATES, engine.vocab_size)).ids
            choices = iter(
                [{"token": self._spell(i), "probability": math.exp(row[i])} for i in ids]
                for ids, row in zip(ranked.tolist(), log_probs, strict=True)
            )
            for i in (masked[row] for row in rows):
                masks: list[Any] = [next(choices) for _ in pieces[i][1:]]
                filled = "".join(
                    best["token"] + text for [best, *_], text in zip(masks, pieces[i][1:], strict=True)
                )
                sure = min(best["probability"] for [best, *_] in masks)
                predictions[i] = {"prediction": pieces[i][0] + filled, "confidence": sure, "masks": masks}
        unmasked = [" ".join(pieces[i]) for i in masked]
        for i, notices in zip(masked, unknown_text(self, unmasked, sequences), strict=True):
            predictions[i] = with_notices(predictions[i], notices)
        return predictions

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """The same tokens are hidden every time."""
        self.check_options(options)
        writer = cache.Writer(None)
        self._write([list(_documents(data, reading, LoadReport()))], writer, "all", pairs=False)
        inputs, targets = self._stored(writer.arrays(), "all").draw(np.random.default_rng(0))
        found = likelihood(engine, inputs, targets, _TOKENS_AT_ONCE)
        return {"loss": found.loss / found.targets, "accuracy": 100 * found.right / found.targets}

    def sample(self, text: str) -> str:
        return f"{text} [MASK]"

    def client_program(self) -> Program:
        tokenizer = self.tokenizer
        source = _PROGRAM.format(
            trimmed="" if tokenizer.is_characters else '.rstrip(" ")',
            mask=tokenizer.mask_id,
            first=tokenizer.add_special_tokens([])[1],
            special=sorted(set(tokenizer.special_tokens.values())),
            vocab_size=tokenizer.vocab_size,
        )
        return Program(source)

    def web_task(self) -> WebTask:
        tokenizer = self.tokenizer
        settings = {"mask_id": tokenizer.mask_id, "vocab_size": tokenizer.vocab_size}
        return WebTask("mlm", settings | {"keeps_spaces": tokenizer.is_characters})

    def client_answer(self, engine: Engine, example: str) -> Any:
        """The likeliest token for its one mask."""
        [found] = self.predict(engine, [composed(example)], [1])
        return found["masks"][0][0]["token"].strip()

    def _write(self, blocks: Iterable[list[str]], writer: cache.Writer, role: str, pairs: bool) -> None:
        """A text that is too long becomes several passages of about one length, the longer ones first."""
        size, packer = room(self, 1 + pairs), Packer(self.tokenizer)
        seen = np.zeros(self.tokenizer.vocab_size, bool)
        for texts in blocks:
            ids, whole = packer.pack(texts)
            parts = -(-whole // size)
            places = np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts)  # each in its own text
            shortest, longer = np.divmod(whole.repeat(parts), parts.repeat(parts))
            lengths = shortest + (places < longer)
            seen[ids] = True
            writer.append_sequences(role, ids, lengths, len(seen))
            writer.append(f"{role} lengths", lengths)
            writer.append(f"{role} hidden", np.rint(HIDDEN_FRACTION * lengths).astype(np.int64).clip(1))
        if not seen.any():
            raise InputError("the model's vocabulary has no token for any of the text")
        writer.append(f"{role} seen", np.flatnonzero(seen))

    def _stored(self, arrays: cache.Arrays, role: str, pairs: bool = False) -> Masked:
        hidden, lengths, seen = (arrays[f"{role} {name}"] for name in ("hidden", "lengths", "seen"))
        passages = cache.sequences(arrays, role)
        return Masked(passages, None, hidden, lengths, tokenizer=self.tokenizer, seen=seen, pairs=pairs)

    def _spell(self, index: int) -> str:
        text = self.tokenizer.decode([index])
        return text.strip().removeprefix("##") or text


def _has_segments(job: Job) -> bool:
    return job.base is None or job.base.model.config.segments > 1


def _documents(data: Data, reading: Reading, report: LoadReport) -> Iterator[str]:
    return filter(None, map(str.strip, stream_plain(data, reading, report)))
