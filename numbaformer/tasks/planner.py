"""The steps that every task takes to plan a run, from scratch or from another model."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from numbaformer.data import cache
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading, paths_of
from numbaformer.data.spool import Spool, in_blocks
from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.nn import Config
from numbaformer.tasks.base import BaseModel, Engine, Plan, Task
from numbaformer.tasks.presets import PRESETS
from numbaformer.tasks.truncation import MULTILINGUAL
from numbaformer.text.packing import Packer
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.vocabulary import RESERVED
from numbaformer.text.words import without_word_cuts
from numbaformer.training.examples import Examples
from numbaformer.training.fit import planned_steps
from numbaformer.training.guards import check_memory
from numbaformer.training.records import CHECKPOINT
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

Item = TypeVar("Item")

_SHAPE = "width", "heads", "ffn_width", "norm", "activation", "positions", "rms_norm", "max_length"
_FIXED_BY_A_START = "preset", "layers", "tokenizer", "vocab_size", *_SHAPE[:-1]
_TUNING_ROWS, _TUNING_TOKENS = 32, 2048  # a fine-tuning batch; more tokens than this are taken in turns
_SAMPLE, _SAMPLED_AT_ONCE = 10_000_000, 10_000  # characters that a vocabulary is learned from
_ITEMS_AT_ONCE = 2048
_CHECKED, _MOST_UNKNOWN = 300_000, 0.1  # characters, and the share of their tokens that may be [UNK]


class Planner:
    """Fills in the settings step by step. A start must be an instance of `body`."""

    def __init__(
        self,
        settings: Settings,
        start: BaseModel | None,
        body: type[Model],
        kind: type[Task],
        folder: Path | None = None,
    ) -> None:
        self.start, self.notes, self.batch_tokens = start, list[str](), 0
        task = self.task = kind.name
        self.folder, self.warnings = folder, list[str]()
        self.reading = Reading(settings.columns, settings.header, settings.encoding)
        self.learned: dict[str, Any] = {}  # what a task found out while it read, which is kept with the ids
        # A run that resumes keeps the vocabulary, the labels and the rules that it was started with.
        resumes = folder is not None and all((folder / name).exists() for name in (CHECKPOINT, "config.json"))
        self.resumed: Any = kind.stored_in(folder) if folder and resumes else None
        if settings.balance and task != "classify":
            raise InputError(f"balance weights the classes of classify, and does not apply to {task}")
        presets = PRESETS[task]
        if (name := settings.preset or "tiny") not in presets:
            raise InputError(f"preset must be one of {', '.join(presets)}, not {name!r}")
        self.preset = presets[name]
        if start is None:
            if settings.freeze:
                raise InputError("freeze keeps layers of a trained model as they are, so it needs --from")
            shape = {field: getattr(self.preset, field) for field in (*_SHAPE, "layers")}
            self.settings = settings.with_defaults(preset=name, tokenizer="bpe", **shape)
            self.max_length = self._config(1).max_length  # a bad shape fails before the slow work
            return
        if not isinstance(start.model, body):
            needs = {"Seq2Seq": "a translator", "LanguageModel": "a language model, such as GPT-2"}
            raise InputError(
                f"{start.name} is a {type(start.model).__name__}, but {task} needs "
                + needs.get(body.__name__, "an encoder, such as BERT")
            )
        for field in _FIXED_BY_A_START:
            if getattr(settings, field) is not None:
                raise InputError(f"{field} cannot be set with --from: {start.name} has its own")
        self.settings, limit = settings, start.model.config.max_length
        self.max_length = settings.max_length or limit
        if self.max_length > limit:
            raise InputError(
                f"{start.name} reads at most {limit} tokens, not a max_length of {self.max_length}"
            )

    def split(
        self, read: Callable[[Data, str], Iterable[Item]], data: Data, valid: Data | None, noun: str
    ) -> dict[str, Spool[Item]]:
        """The training and the validation items, by role. They need not fit in memory."""
        items = self.spool(read(data, "training"))
        if valid is not None:
            return {"training": items, "validation": self.spool(read(valid, "validation"))}
        return {"training": items, "validation": items.withhold(self._held_out(len(items), noun))}

    def spool(self, items: Iterable[Item]) -> Spool[Item]:
        return Spool(in_blocks(items, _ITEMS_AT_ONCE), self.folder)

    def _held_out(self, items: int, noun: str) -> set[int]:
        """One in twenty, up to 1,000."""
        if items < 2:
            raise InputError("one example is too few to train and validate on: give more, or --valid")
        count = min(1000, max(1, items // 20))
        self.notes.append(f"Held out {count:,} {noun} for validation; --valid gives your own.")
        return set(np.random.default_rng(self.settings.seed).choice(items, count, replace=False).tolist())

    def report(self, reports: Iterable[LoadReport], noun: str, label_noun: str = "Labels") -> None:
        """Tell the user what was read, ahead of any other note."""
        reports = list(reports)
        self.notes[:0] = [report.summary(noun, label_noun) for report in reports if report.rows]
        self.warnings[:0] = [warning for report in reports for warning in report.warnings()]
        for warning in self.warnings:
            log.warning(warning)

    def tokenised(
        self, data: Data, valid: Data | None, tokenise: Callable[[cache.Writer], Tokenizer]
    ) -> tuple[Tokenizer, cache.Arrays]:
        """What `tokenise` gives and writes. If the run's cache has that already, nothing is written."""
        key, asked = self._key(data, valid), self.settings.vocab_size
        path = None if self.folder is None else self.folder / cache.CACHE
        # A run that resumes asks for the size that was chosen for it.
        if path and key and (kept := cache.load(path, key)) and asked in kept[0]["vocab_sizes"]:
            facts, arrays = kept
            self.settings = self.settings.with_defaults(vocab_size=facts["vocab_sizes"][-1])
            self.notes += [*facts["notes"], f"The ids come from {path}."]
            for warning in facts["warnings"]:
                log.warning(warning)
            self.learned = facts["learned"]
            return Tokenizer(facts["tokenizer"]), arrays
        writer = cache.Writer(self.folder)
        try:
            tokenizer = tokenise(writer)
            if path and key and not writer.is_small:
                facts = {"key": key, "vocab_sizes": [asked, self.settings.vocab_size], "notes": self.notes}
                facts |= {
                    "warnings": self.warnings,
                    "learned": self.learned,
                    "tokenizer": tokenizer.specification,
                }
                writer.save(path, facts)
                if kept := cache.load(path, key):
                    return tokenizer, kept[1]
            return tokenizer, writer.arrays()
        except OSError as error:
            raise InputError(f"cannot tokenise into {self.folder or 'a file'}: {error.strerror}") from None

    def _key(self, data: Data, valid: Data | None) -> str | None:
        """Everything that shapes the ids, but for the vocabulary's size. Rows in memory have no key."""
        files, valid_files = paths_of(data), [] if valid is None else paths_of(valid)
        if self.folder is None or files is None or valid_files is None:
            return None
        settings, start = self.settings, self.start
        own = [] if settings.tokenizer in (None, "bpe", "characters") else [str(settings.tokenizer)]
        return cache.key_of(
            files + valid_files + own,
            (len(files), settings.exact_labels),
            (self.task, self.reading, self.max_length, settings.seed, settings.preset, settings.tokenizer),
            start and (start.task.tokenizer.to_json(), start.model.config.segments),
        )

    def tokenizer(self, texts: Callable[[], Iterable[str]], template: str) -> Tokenizer:
        """The start's, or a file's, or one learned from the training texts, which are gone over twice."""
        choice, size = self.settings.tokenizer or "", self.settings.vocab_size
        if self.resumed:
            return without_word_cuts(self.resumed.tokenizer)
        if self.start is not None:
            return self._checked(without_word_cuts(self.start.task.tokenizer), self.start.name, texts)
        if choice not in ("bpe", "characters"):
            if not Path(choice).exists():
                raise InputError(f"tokenizer must be bpe, characters or a file, but there is no {choice}")
            if size is not None:
                raise InputError("vocab_size applies to a learned vocabulary, not to a tokenizer from a file")
            return self._checked(without_word_cuts(Tokenizer.load(choice)), choice, texts)
        characters = sum(map(len, texts()))
        if characters <= _SAMPLE:
            sample = list(texts())
        else:
            log.info(f"Tokenising {characters:,} characters, which takes a while the first time.")
            sample = list(_sampled(texts(), _SAMPLE / characters, self.settings.seed))
            self.notes.append(
                f"Learned the vocabulary from a sample of {sum(map(len, sample)):,} characters."
            )
        # A merge for every 380 characters of text leaves the rarest token enough examples to be learned.
        unmerged = RESERVED + len(set().union(*sample, " "))
        size = size or unmerged + max(500, min(characters // 380, self.preset.vocab_size - unmerged))
        self.settings = self.settings.with_defaults(vocab_size=size)
        return Tokenizer.learn(sample, size, characters=choice == "characters", template=template)

    def _checked(self, tokenizer: Tokenizer, name: str, texts: Callable[[], Iterable[str]]) -> Tokenizer:
        """A model learns nothing from text that its vocabulary cannot spell."""
        if (unknown := tokenizer.unknown_id) is None:
            return tokenizer
        sample = list(_sampled(texts(), _CHECKED / max(1, sum(map(len, texts()))), self.settings.seed))
        ids = Packer(tokenizer).pack(sample)[0]
        share = np.count_nonzero(ids == unknown) / max(1, len(ids))
        found = f"{share:.0%} of the training text's tokens are unknown to the vocabulary of {name}"
        if share > _MOST_UNKNOWN:
            other = (
                "one that knows its language"
                if self.task == "lm"
                else f"a multilingual model, such as {MULTILINGUAL}"
            )
            raise InputError(
                f"{found}, so it cannot read that text. Start --from {other}, or train from scratch"
            )
        if share > _MOST_UNKNOWN / 10:
            self.notes.append(f"{found}.")
        return tokenizer

    def choose_recipe(self, train: Examples, tuning_lr: float = 1e-4, dropout: float = 0.1) -> None:
        """`tuning_lr` suits a start of width 384, and `dropout` a short run from scratch."""
        if self.start is None:
            self._scale_preset(train, dropout)
        else:
            self._fine_tune(train, tuning_lr * min(5.0, (384 / self.start.model.config.width) ** 1.5))
        rows, tokens = self.settings.batch_size, self.settings.batch_tokens
        self.batch_tokens = min(int(train.tokens.sum()), tokens or int((rows or 1) * train.tokens.mean()))

    def config(self, vocab_size: int, **own: Any) -> Config:
        """The start's, or one from the settings and the task's `own` fields, if the run can fit in memory."""
        config = self._config(vocab_size, **own)
        check_memory(config, self.settings, self.batch_tokens)
        return config

    def _config(self, vocab_size: int, **own: Any) -> Config:
        settings = self.settings
        if self.start is None:
            shape: dict[str, Any] = {name: getattr(settings, name) for name in _SHAPE}
            shape |= {"encoder_layers": settings.layers, "decoder_layers": settings.layers}
            shape |= {**self.preset.config, **own}
            return Config(vocab_size=vocab_size, dropout=settings.dropout or 0.0, **shape)
        config = self.start.model.config
        if vocab_size > config.vocab_size:
            raise InputError(
                f"the vocabulary of {self.start.name} lacks a special token that this task needs"
            )
        if settings.dropout is None:
            return config
        rates: dict[str, Any] = {
            name: settings.dropout
            for name, rate in vars(config).items()
            if name.endswith("_dropout") and rate
        }
        return replace(config, dropout=settings.dropout, **rates)

    def plan(
        self,
        task: Task,
        model: Model,
        examples: tuple[Examples, Examples],
        amount: str,
        example: str,
        selection_metric: Callable[[Engine], tuple[str, float]] | None = None,
    ) -> Plan:
        """`model` is untrained. `amount` says how much data there is, and `example` shows some of it."""
        if self.start is not None:
            self._adopt(model, self.start)
            self._freeze(model, self.settings.freeze or 0)
        size = sum(parameter.size for parameter in model.parameters().values() if parameter.trainable)
        self.notes.append(f"An example, as the model sees it: {example}")
        self.notes.append(
            f"Training {size / 1e6:.1f}M parameters on {amount}, with a vocabulary of "
            f"{model.config.vocab_size:,} and {examples[0].steps_per_epoch(self.settings):,} steps an epoch."
        )
        return Plan(self.resumed or task, model, *examples, self.settings, self.notes, selection_metric)

    def _scale_preset(self, train: Examples, dropout: float) -> None:
        """The preset's recipe, scaled down for little data and short runs."""
        settings, preset, tokens = self.settings, self.preset, int(train.tokens.sum())
        if settings.batch_size is None:
            # Little data needs steps more than it needs large batches, so an epoch gets a hundred if it can.
            settings = settings.with_defaults(batch_tokens=min(preset.batch_tokens, max(256, tokens // 100)))
        steps_per_epoch = train.steps_per_epoch(settings)
        steps = planned_steps(settings, steps_per_epoch)
        # Smaller batches are noisier and wider layers more sensitive; both call for a lower rate.
        noise = min(1.0, tokens / steps_per_epoch / preset.batch_tokens) ** 0.5
        lr = preset.lr * max(noise, 0.33) * min(1.0, preset.width / (settings.width or preset.width))
        # Dropout slows learning, and pays for that only where the model has time to memorise its data.
        lengthy = steps / steps_per_epoch > 15 if steps else settings.minutes is None or len(train) < 10_000
        self.settings = settings.with_defaults(
            lr=float(f"{lr:.2g}"),
            warmup=min(preset.warmup, steps // 3 if steps else max(100, 4 * steps_per_epoch)),
            dropout=dropout + 0.1 if lengthy and len(train) < 200_000 else dropout,
        )

    def _fine_tune(self, train: Examples, lr: float) -> None:
        settings = self.settings
        if settings.batch_size is None and settings.batch_tokens is None:
            rows, turns = _TUNING_ROWS, 1
            while rows > 4 and rows * 20 > len(train):  # little data needs steps
                rows //= 2
            while rows > 1 and rows * train.tokens.mean() > _TUNING_TOKENS:
                rows, turns = rows // 2, turns * 2
            settings = settings.with_defaults(batch_size=rows, accumulate=turns)
        steps_per_epoch = train.steps_per_epoch(settings)
        steps = planned_steps(settings, steps_per_epoch)
        self.settings = settings.with_defaults(
            lr=float(f"{lr:.2g}"),
            warmup=steps // 10 if steps else min(200, max(10, steps_per_epoch // 2)),
            patience=None if steps or settings.minutes else 2,
        )

    def _adopt(self, model: Model, start: BaseModel) -> None:
        """Take every weight that means the same in both models."""
        same_head = type(model) is type(start.model) and getattr(model, "labels", []) == getattr(
            start.model, "labels", []
        )
        trained, fresh = start.model.parameters(), dict[str, None]()
        for name, parameter in model.parameters().items():
            if name in trained and (same_head or not name.startswith("head.")):
                parameter.assign(trained[name].numpy())
            elif name in start.spare:
                parameter.assign(start.spare[name])
            else:
                fresh[name.partition(".")[0]] = None
        self.notes.append(
            f"Starting from {start.name}" + (f", with a new {', '.join(fresh)}." if fresh else ".")
        )

    def _freeze(self, model: Model, layers: int) -> None:
        if layers > (depth := max(model.config.encoder_layers, model.config.decoder_layers)):
            raise InputError(f"freeze must be at most the model's {depth} layers, not {layers}")
        for name, parameter in model.parameters().items():
            stack, _, block, *_ = *name.split("."), "", ""
            if layers and (stack == "embedding" or (block.isdecimal() and int(block) < layers)):
                parameter.trainable = False


def _sampled(texts: Iterable[str], share: float, seed: int) -> Iterator[str]:
    """Each text, or each part of a long one, with this chance."""
    parts = (
        text[at : at + _SAMPLED_AT_ONCE] for text in texts for at in range(0, len(text), _SAMPLED_AT_ONCE)
    )
    generator = np.random.default_rng([seed, 2])
    for block in in_blocks(parts, 256):
        yield from compress(block, (generator.random(len(block)) < share).tolist())
