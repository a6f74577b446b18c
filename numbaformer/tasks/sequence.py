"""What the tasks with one answer for a text, or for a pair, have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest
from operator import itemgetter
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Paired, pack
from numbaformer.data import cache
from numbaformer.data.packed import Packed
from numbaformer.data.spool import Spool, in_blocks
from numbaformer.errors import InputError
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Prediction, Task, Text, encoder_batches
from numbaformer.tasks.metrics import SHOWN
from numbaformer.tasks.truncation import cut_to_fit, encode_rows, truncation
from numbaformer.text.packing import Packer
from numbaformer.text.pieces import shown
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training import recipe
from numbaformer.training.examples import Examples
from numbaformer.training.objectives import Objective, Verdict

_ENOUGH_TO_SPLIT = 3000  # rows; 5% of fewer are too few to validate on
_LOGITS_AT_ONCE, _ROWS_AT_ONCE = 1 << 22, 8192


@dataclass(frozen=True)
class SequenceTask(Task):
    """A row is its texts, its target and its line."""

    own_options: ClassVar[Sequence[str]] = "probe", "folds", "keep_start"
    pairs: bool | None = field(default=None, kw_only=True)  # a checkpoint does not say
    prompts: dict[str, str] = field(default_factory=dict, kw_only=True)  # a cross-encoder's, by name
    default_prompt: str | None = field(default=None, kw_only=True)  # which goes before a row's first text
    truncation_side: str = field(default="right", kw_only=True)  # the end that a cut text loses, or "left"

    @classmethod
    def tuning_epochs(cls, rows: int) -> int:
        return recipe.tuning_epochs(rows)

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task = cls.build(tokenizer, max_length=_max_length(job, corpus), **corpus.fields)
        packer = Packer(tokenizer)
        for role, rows in corpus.parts.items():
            cut_lines = []
            for block in rows.blocks():
                texts, targets, lines = zip(*block, strict=True)
                task.check_count(len(texts[0]), role)
                sequences, cut = cut_to_fit(task, texts, packer.encode)
                cut_lines += [lines[i] for i in cut]
                seconds = [getattr(ids, "second", 0) for ids in sequences]
                writer.append_sequences(role, *pack(sequences), tokenizer.vocab_size)
                task.write_targets(writer, f"{role} labels", targets)
                writer.append(f"{role} seconds", np.array(seconds, np.int32))
            job.loader.warnings += [truncation(task, cut_lines, role)] if cut_lines else []
        return task

    @abstractmethod
    def write_targets(self, writer: cache.Writer, name: str, targets: Sequence[Any]) -> None: ...

    @abstractmethod
    def decide(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
        """A prediction for each row, and `in_full` with all that there is to say."""

    @abstractmethod
    def blank(self) -> Prediction:
        """The prediction for a blank line."""

    def make_dataset(
        self,
        job: Job,
        arrays: cache.Arrays,
        targets: Callable[[str], Packed],
        objective: Objective,
        amount: str,
        first_target: str,
    ) -> Dataset:
        """`targets` reads what `write_targets` wrote under a name."""
        train, valid = (_examples(arrays, role, targets) for role in ("training", "validation"))

        def selection_metric(engine: Engine) -> Verdict:
            verdict = objective.judge(
                logits_of(engine, valid.inputs), objective.dense(list(valid.targets or ()))
            )
            if job.is_own_model:  # whose logits may not come straight from a head
                verdict = verdict._replace(scale=1.0, shift=0.0)
            return verdict if job.loader.valid is None else verdict._replace(error=0.0)

        example = f"{shown(self.tokenizer, train.inputs[0])} → {first_target}"
        objective = replace(objective, pairs=bool(self.pairs))
        return Dataset(train, valid, amount, example, selection_metric, objective=objective)

    @property
    def texts_at_once(self) -> tuple[int, ...]:
        return {None: (1, 2), False: (1,), True: (2,)}[self.pairs]

    def predict(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options)
        return self._predict(engine, texts, lines, in_full=True)

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options)
        return self._predict(engine, texts, lines, in_full=False)

    def logits_by_block(
        self, engine: Engine, rows: Iterable[Any], role: str = ""
    ) -> Iterator[tuple[list[Any], NDArray[np.float32]]]:
        at_once = min(_ROWS_AT_ONCE, _LOGITS_AT_ONCE // max(1, len(self.label_names)))
        for block in in_blocks(rows, at_once):
            texts, _, lines = zip(*block, strict=True)
            self.check_count(len(texts[0]), role)
            yield block, logits_of(engine, encode_rows(self, texts, lines, role))

    def check_count(self, texts: int, role: str) -> None:
        if texts not in self.texts_at_once:
            counts = f"{texts} text(s) a row, but the model takes {self.texts_at_once[0]}"
            raise InputError(f"the {role} data has {counts}: choose them with --columns")

    def _predict(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], in_full: bool
    ) -> list[Prediction]:
        rows = [
            (self._fields(text, line), i, line)
            for i, (text, line) in enumerate(zip(texts, lines, strict=True))
        ]
        found: dict[int, Prediction] = {}
        for block, logits in self.logits_by_block(engine, [row for row in rows if any(row[0])]):
            found.update(zip((index for _, index, _ in block), self.decide(logits, in_full), strict=True))
        return [found.get(i) or self.blank() for i in range(len(rows))]

    def _fields(self, text: Text, line: int) -> tuple[str, ...]:
        """A tab separates a pair's texts, and is only text to a model of single ones."""
        splits = isinstance(text, str) and (self.pairs or (self.pairs is None and text.count("\t") == 1))
        parts = (text.split("\t") if splits else [text]) if isinstance(text, str) else text
        fields = tuple(part.strip() for part in parts)
        if any(fields) and len(fields) not in self.texts_at_once:
            wanted = "a pair of texts, with one tab between them" if self.pairs else "one text"
            raise InputError(f"line {line} has {len(fields)} field(s), but the model takes {wanted}")
        return fields


def split_rows(
    job: Job,
    read: Callable[..., Iterable[Any]],
    spared: Callable[[Any], bool] = lambda _: False,
    **fields: Any,
) -> Corpus:
    """Few rows are all kept, for cross-validation. Otherwise some are held out, but no `spared` target."""
    settings = job.settings

    def eligible(rows: Spool[Any]) -> list[int] | None:
        is_few = len(rows) < _ENOUGH_TO_SPLIT and bool(job.base) and not (settings.steps or settings.minutes)
        if settings.folds == 0:
            return None
        if (settings.folds or 1 + is_few) > 1 and not job.is_own_model:
            return []
        return [i for i, (_, target, _) in enumerate(rows) if not spared(target)] or None

    parts = job.loader.split(read, "rows", eligible)
    fields["pairs"] = len(next(iter(parts["training"]))[0]) == 2
    return Corpus(parts, lambda: (text for row in parts["training"] for text in row[0]), fields, "rows")


def _max_length(job: Job, corpus: Corpus) -> int:
    """An embedder's vectors drift on longer texts than it was trained on, which few rows cannot mend."""
    settings, base = job.settings, job.base
    if job.resumed:
        return int(job.resumed.max_length)
    is_few = len(corpus.parts["training"]) < recipe.FEW_ROWS and not corpus.fields["pairs"]
    return base.task.max_length if base and is_few and not settings.max_length else job.max_length


def logits_of(engine: Engine, sequences: Sequence[Any]) -> NDArray[np.float32]:
    batches = encoder_batches(engine, sequences)
    rows, parts = zip(*((rows, engine.logits(batch)) for rows, batch in batches), strict=True)
    logits = np.concatenate(parts)[np.argsort(np.concatenate(rows))]
    if np.isnan(logits).any():
        raise InputError("the model's scores are not numbers: its weights are damaged or have diverged")
    return np.asarray(logits)


def worst(mistakes: Iterable[dict[str, Any]], by: str) -> list[dict[str, Any]]:
    return nlargest(SHOWN, mistakes, itemgetter(by))


def mistake(row: Any, true: object, predicted: object, **how_bad: float) -> dict[str, Any]:
    texts, _, line = row
    return {"line": line, "true": true, "predicted": predicted, **how_bad, "text": "\t".join(texts)}


def one_each(values: NDArray[np.int32], wrap: Callable[[Any], Any]) -> Packed:
    return Packed(values, np.arange(1, len(values) + 1), lambda _, each: wrap(each))


def _examples(arrays: cache.Arrays, role: str, targets: Callable[[str], Packed]) -> Examples:
    if role not in arrays:
        return Examples([], [], np.zeros(0, np.int64), np.zeros(0, np.int64))
    inputs, seconds = cache.sequences(arrays, role), arrays[f"{role} seconds"]
    if seconds.any():
        inputs = Packed(inputs.ids, inputs.ends, lambda i, ids: Paired(ids.tolist(), int(seconds[i])))
    return Examples(inputs, targets(f"{role} labels"), np.ones(len(inputs), np.int64), inputs.lengths())
