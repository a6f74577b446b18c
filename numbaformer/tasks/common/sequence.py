"""What the tasks with one answer for a text, or for a pair, have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import cache
from numbaformer.data.labels import typed_label
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.spool import Spool, in_blocks
from numbaformer.errors import InputError
from numbaformer.inference.passes import sequence_logits
from numbaformer.inference.truncation import (
    Encode,
    cut_to_fit,
    kept,
    most_characters,
    room,
    truncated,
    truncation,
    unknown_text,
)
from numbaformer.inference.windows import CLIENT_WINDOWS, MOST_CHARACTERS, short_passage, windows_of
from numbaformer.models import Model
from numbaformer.notices import Notice, list_lines, warn_of, with_notices
from numbaformer.pretrained.embedders import write_cross_encoder
from numbaformer.pretrained.family import HubHead
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.writer import HubSettings
from numbaformer.recipes.few_shot import FewShot
from numbaformer.tasks.base import (
    NO_EXAMPLES,
    Corpus,
    Dataset,
    Encoded,
    Engine,
    Job,
    Prediction,
    Program,
    Task,
    Text,
    WebTask,
    quoted,
    stored_inputs,
    write_inputs,
)
from numbaformer.text.packing import Packer
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training import hyperparameters
from numbaformer.training.examples import Examples
from numbaformer.training.problem_types import ProblemType
from numbaformer.training.validation import ValidationResult

Texts = Sequence[str]  # one, or a pair

NO_LINE = 0  # of a row that is not from the data, and so is never held out

_ENOUGH_TO_SPLIT = 3000  # rows; 5% of fewer are too few to validate on
_LOGITS_AT_ONCE, _ROWS_AT_ONCE = 1 << 22, 8192

# Parts of the program in an export's README.
_READ_TEXT = """\
def read_text(text):  # [windows, outputs]
    a = encode({prefixed}text.strip())
    prompt, a = a[:{repeated}], a[{repeated}:]
    return np.array([run(prompt + a) for [a] in windows([a], [{room} - len(prompt)], {passage})])


"""
_READ_PAIR = """\
def read_pair(pair):  # [windows, outputs]
    a, b = encode({prefixed}pair[0].strip()), encode(pair[1].strip())
    prompt, a = a[:{repeated}], a[{repeated}:]
    room, shorter = {room} - len(prompt), min(len(a), len(b))
    shorter = shorter if shorter <= room * 3 // 4 else room // 2  # it stays whole if it can
    sizes, rows = [shorter, room - shorter] if len(a) <= len(b) else [room - shorter, shorter], []
    for a, b in windows([a, b], sizes, max({passage}, min(len(a), len(b)))):
        first, second = [{first}], [{second}]
        rows.append(run_ids(first + second, [0] * len(first) + [1] * len(second)))
    return np.array(rows)


"""
_READS = {
    (1,): "read_text(text)",
    (2,): "read_pair(text)",
    (1, 2): "read_text(text) if isinstance(text, str) else read_pair(text)",
}


@dataclass(frozen=True)
class SequenceTask(Task):
    """A row is its texts, its target and its line."""

    own_options: ClassVar[Sequence[str]] = "probe", "folds", "keep_start"
    hub_head = HubHead("classify", "SEQ_CLS")

    pairs: bool | None = field(default=None, kw_only=True)  # a checkpoint does not say
    label_type: str | None = field(default=None, kw_only=True)  # if a caller's labels were not text
    prompts: dict[str, str] = field(default_factory=dict, kw_only=True)  # a cross-encoder's, by name
    default_prompt: str | None = field(default=None, kw_only=True)  # which goes before a row's first text
    truncation_side: str = field(default="right", kw_only=True)  # the end that a cut text loses, or "left"
    validates_in_windows: bool = field(default=True, kw_only=True)  # or else on cut rows, in training

    @classmethod
    def tuning_epochs(cls, rows: int) -> int:
        return hyperparameters.tuning_epochs(rows)

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task = cls.build(tokenizer, max_length=_max_length(job, corpus), **corpus.fields)
        packer = Packer(tokenizer)
        for role, rows in corpus.parts.items():
            cut_lines, done = [], 0
            for block in rows.blocks():
                texts, targets, lines = zip(*block, strict=True)
                task.check_count(len(texts[0]), role)
                sequences, cut = task.cut(texts, packer.encode)
                write_inputs(writer, role, sequences, task.tokenizer.vocab_size)
                task.write_targets(writer, f"{role} labels", targets)
                for i in cut:
                    if role == "validation" and task.validates_in_windows and not _is_too_long(texts[i]):
                        windows = task._windows(texts[i])
                        write_inputs(writer, "windows", windows, task.tokenizer.vocab_size)
                        writer.append("windows rows", np.full(len(windows), done + i, np.int64))
                    else:
                        cut_lines.append(lines[i])
                done += len(block)
            if cut_lines:
                job.loader.warnings.append(truncation(task, cut_lines, role))
        return task

    @abstractmethod
    def write_targets(self, writer: cache.Writer, name: str, targets: Sequence[Any]) -> None: ...

    @abstractmethod
    def decide(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
        """A prediction for each row, and `in_full` with all that there is to say."""

    @abstractmethod
    def combine(self, logits: NDArray[np.float32], is_pair: bool) -> NDArray[np.float32]:
        """A long row's logits, from `[windows, outputs]`."""

    def outputs(self, engine: Engine, sequences: Sequence[Any]) -> NDArray[np.float32]:
        """What `combine` and `decide` get: the logits, and any further columns that those expect."""
        return sequence_logits(engine, sequences)

    def passage(self, is_pair: bool) -> int:
        """The most tokens of a long text that one window holds, if it has room for them."""
        return short_passage(self) if is_pair else self.max_length

    @abstractmethod
    def blank(self) -> Prediction:
        """The prediction for a blank line."""

    def make_dataset(
        self,
        job: Job,
        arrays: cache.Arrays,
        targets: Callable[[str], Packed],
        problem_type: ProblemType,
        amount: str,
        first_target: str,
    ) -> Dataset:
        """`targets` reads what `write_targets` wrote under a name."""
        train, valid = (self._examples(arrays, role, targets) for role in ("training", "validation"))

        def selection_metric(engine: Engine) -> ValidationResult:
            logits = self._validation_logits(engine, arrays)
            result = problem_type.validate(logits, problem_type.dense(list(valid.targets or ())))
            if job.is_own_model:  # whose logits may not come straight from a head
                result = result._replace(scale=1.0, shift=0.0)
            return result if job.loader.valid is None else result._replace(error=0.0)

        example = f"{self.shown(train.inputs[0])} → {first_target}"
        recipe = self.recipe(job, replace(problem_type, pairs=bool(self.pairs)))
        return Dataset(train, valid, amount, example, selection_metric, recipe=recipe)

    def recipe(self, job: Job, problem_type: ProblemType) -> FewShot:
        return FewShot(problem_type, self.hints())

    def stored_inputs(self, arrays: cache.Arrays, role: str) -> Packed:
        """Those that `tokenise` wrote."""
        return stored_inputs(arrays, role)

    def _examples(self, arrays: cache.Arrays, role: str, targets: Callable[[str], Packed]) -> Examples:
        if role not in arrays:
            return NO_EXAMPLES
        inputs = self.stored_inputs(arrays, role)
        return Examples(inputs, targets(f"{role} labels"), np.ones(len(inputs), np.int64), inputs.lengths())

    def hints(self) -> list[list[int]]:
        """A sequence for each label, from which a linear probe learns too."""
        return []

    def _validation_logits(self, engine: Engine, arrays: cache.Arrays) -> NDArray[np.float32]:
        """Long rows are read as `evaluate` reads them."""
        logits = sequence_logits(engine, self.stored_inputs(arrays, "validation"))
        if "windows" in arrays:
            rows, starts = np.unique(arrays["windows rows"], return_index=True)
            found = np.split(sequence_logits(engine, stored_inputs(arrays, "windows")), starts[1:])
            logits[rows] = [self.combine(each, bool(self.pairs)) for each in found]
        return logits

    @property
    def texts_at_once(self) -> tuple[int, ...]:
        return {None: (1, 2), False: (1,), True: (2,)}[self.pairs]

    @property
    def prefix(self) -> str:
        """What is put before a row's first text."""
        return "" if self.default_prompt is None else self.prompts[self.default_prompt]

    @property
    def prefixes(self) -> list[str]:
        return [self.prefix]

    @property
    def prefix_length(self) -> int:
        return len(self.own_ids(self.prefix.rstrip()))

    def encode(self, example: Text) -> Encoded:
        return self.encode_texts(self._fields(example, 1), self.prefix)

    def predict(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        return self._predict(engine, texts, lines, self.truncates(options), in_full=True)

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        return self._predict(engine, texts, lines, self.truncates(options), in_full=False)

    def truncates(self, options: Mapping[str, Any], *others: str) -> bool:
        """The option `truncate`, after checking that there are none but it and the `others`."""
        self.check_options(options, "truncate", *others)
        truncate = options.get("truncate", False)
        if not isinstance(truncate, bool):
            raise InputError(f"truncate must be true or false, not {truncate!r:.40}")
        return truncate

    def predict_rows(
        self, engine: Engine, rows: Iterable[Any], truncate: bool, in_full: bool = False, role: str = ""
    ) -> Iterator[tuple[Any, Prediction]]:
        """Each row with its prediction."""
        at_once = min(_ROWS_AT_ONCE, _LOGITS_AT_ONCE // max(1, len(self.label_names)))
        for block in in_blocks(rows, at_once):
            texts, _, lines = zip(*block, strict=True)
            self.check_count(len(texts[0]), role)
            if not truncate:
                _check_lengths(texts, lines)
            logits, notices = self._read(engine, texts, truncate)
            yield from zip(block, map(with_notices, self.decide(logits, in_full), notices), strict=True)

    def evaluate_rows(
        self, engine: Engine, rows: Iterable[Any], truncate: bool, report: LoadReport
    ) -> Iterator[tuple[Any, Prediction]]:
        """`predict_rows`, whose notices become warnings at the end."""
        noticed, lines = [], []
        for row, prediction in self.predict_rows(engine, rows, truncate, role=report.role):
            if "notices" in prediction:
                noticed.append(prediction)
                lines.append(row[2])
            yield row, prediction
        warn_of(noticed, lines, f"the {report.role} data")

    def typed(self, result: Prediction) -> Prediction:
        """Labels have the type that they had in the training data."""
        if self.label_type is None or result["prediction"] == "":
            return result
        convert, found = partial(typed_label, kind=self.label_type), dict(result)
        given = result["prediction"]
        found["prediction"] = list(map(convert, given)) if isinstance(given, list) else convert(given)
        if "probabilities" in result:
            found["probabilities"] = {convert(label): p for label, p in result["probabilities"].items()}
        return found

    def check_count(self, texts: int, role: str) -> None:
        if texts not in self.texts_at_once:
            counts = f"{texts} text(s) a row, but the model takes {self.texts_at_once[0]}"
            raise InputError(f"the {role} data has {counts}: choose them with --columns")

    def cut(self, rows: Sequence[Texts], encode: Encode | None = None) -> tuple[list[list[int]], list[int]]:
        """One sequence for each row, and which rows were cut."""
        return cut_to_fit(self, list(map(self._prompted, rows)), self.truncation_side, encode)

    def _prompted(self, texts: Texts) -> Texts:
        return [self.prefix + texts[0], *texts[1:]]

    def _windows(self, texts: Texts) -> list[list[int]]:
        encoded = self.tokenizer.encode_batch(self._prompted(texts), special_tokens=False)
        return windows_of(self, encoded, self.prefix_length, self.passage(len(texts) == 2))

    def _read(
        self, engine: Engine, rows: Sequence[Texts], truncate: bool
    ) -> tuple[NDArray[np.float32], list[list[Notice]]]:
        """Each row's logits and notices."""
        sequences, cut = self.cut(rows)
        long = set() if truncate else set(cut)
        logits, notices = dict[int, NDArray[np.float32]](), [list[Notice]() for _ in rows]

        if short := [i for i in range(len(rows)) if i not in long]:
            logits.update(zip(short, self.outputs(engine, [sequences[i] for i in short]), strict=True))
        unknown, most = self.tokenizer.unknown_id, most_characters(self)
        for i in short:
            if unknown is not None and unknown in sequences[i]:
                read = [text[kept(text, most, self.truncation_side)] for text in rows[i]]
                notices[i] = self._unknown_text(read, sequences[i])
        if truncate:
            for i in cut:
                notices[i].append(truncated(self))

        for i in sorted(long):  # one at a time, since its windows fill a batch
            windows = self._windows(rows[i])
            found = self.outputs(engine, windows)
            logits[i] = found[0] if len(found) == 1 else self.combine(found, len(rows[i]) == 2)
            notices[i] = self._unknown_text(rows[i], list(chain.from_iterable(windows)))
        return np.array([logits[i] for i in range(len(rows))], np.float32), notices

    def _unknown_text(self, texts: Texts, ids: list[int]) -> list[Notice]:
        return list(chain.from_iterable(unknown_text(self, texts, [ids] * len(texts))))

    def _predict(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], truncate: bool, in_full: bool
    ) -> list[Prediction]:
        rows = []
        for index, (text, line) in enumerate(zip(texts, lines, strict=True)):
            fields = tuple(map(str.strip, self._fields(text, line)))
            if any(fields):
                rows.append((fields, index, line))
        found = {index: each for (_, index, _), each in self.predict_rows(engine, rows, truncate, in_full)}
        return [found.get(index) or self.blank() for index in range(len(texts))]

    def _fields(self, text: Text, line: int) -> tuple[str, ...]:
        """A tab separates a pair's texts, and is only text to a model of single ones."""
        if not isinstance(text, str):
            parts = tuple(text)
        elif self.pairs or (self.pairs is None and text.count("\t") == 1):
            parts = tuple(text.split("\t"))
        else:
            parts = (text,)
        if len(parts) not in self.texts_at_once and "".join(parts).strip():
            wanted = "a pair of texts, with one tab between them" if self.pairs else "one text"
            raise InputError(f"line {line} has {len(parts)} field(s), but the model takes {wanted}")
        return parts

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any] | None:
        return cls.input_fields(files)

    @classmethod
    def input_fields(cls, files: HubFiles) -> dict[str, Any]:
        """Those that say how a checkpoint reads an example."""
        side = files.vocabulary.truncation_side
        return {"max_length": files.max_length, "truncation_side": side, **files.modules.prompts()}

    def hub_settings(self) -> HubSettings:
        return super().hub_settings()._replace(tokenizer={"truncation_side": self.truncation_side})

    def add_hub_files(self, folder: Path, model: Model, origin: dict[str, Any]) -> None:
        if any(self.prompts.values()):
            write_cross_encoder(folder, self.describe()["task_config"])

    def sample_outputs(self, engine: Engine, text: str, ids: list[int]) -> dict[str, Any]:
        return {"logits": engine.logits([ids])[0].tolist()}

    def web_task_of(self, script: str, **settings: Any) -> WebTask:
        """With the settings by which it reads a text."""
        passages = [self.passage(is_pair=False), self.passage(is_pair=True)]
        reading = {"prefix": self.prefix, "prefix_length": self.prefix_length, "passages": passages}
        return WebTask(script, reading | settings)

    def program_that(self, decides: str) -> Program:
        """A client program, from the lines that make a prediction of `logits`, `[windows, outputs]`."""
        prefixed = f"{quoted(self.prefix)} + " if self.prefix else ""
        source = CLIENT_WINDOWS
        if 1 in self.texts_at_once:
            size = room(self)
            repeated = min(self.prefix_length, size // 3)
            source += _READ_TEXT.format(
                prefixed=prefixed, room=size, repeated=repeated, passage=self.passage(is_pair=False)
            )
        if 2 in self.texts_at_once:
            size = room(self, texts=2)
            ids, _, second = self.tokenizer.add_special_tokens([-1], [-2])
            spelled = [{-1: "*prompt, *a", -2: "*b"}.get(each, str(each)) for each in ids]
            source += _READ_PAIR.format(
                prefixed=prefixed,
                room=size,
                repeated=min(self.prefix_length, size // 3),
                passage=self.passage(is_pair=True),
                first=", ".join(spelled[:second]),
                second=", ".join(spelled[second:]),
            )
        source += f"def predict(text):\n    logits = {_READS[self.texts_at_once]}\n{decides}"
        return Program(source, ["math"])


def split_rows(
    job: Job,
    read: Callable[..., Iterable[Any]],
    is_kept: Callable[[Any], bool] = lambda _: False,
    **fields: Any,
) -> Corpus:
    """Few rows are all kept, for cross-validation. Otherwise some are held out, but none that `is_kept`."""
    settings = job.settings

    def eligible(rows: Spool[Any]) -> list[int] | None:
        if settings.folds == 0:
            return None
        is_few = len(rows) < _ENOUGH_TO_SPLIT and job.base and not (settings.steps or settings.minutes)
        cross_validates = is_few if settings.folds is None else settings.folds > 1
        if cross_validates and not job.is_own_model:
            return []
        return [
            i for i, (_, target, line) in enumerate(rows) if line != NO_LINE and not is_kept(target)
        ] or None

    return corpus_of(job, job.loader.split(read, "rows", eligible), **fields)


def corpus_of(job: Job, parts: Mapping[str, Spool[Any]], **fields: Any) -> Corpus:
    """With the fields that every such task has."""
    fields["label_type"] = job.loader.reports["training"].label_type
    fields["pairs"] = len(next(iter(parts["training"]))[0]) == 2
    # A run reads texts as it began to, and at first as its base model does.
    fields["truncation_side"] = getattr(job.earlier, "truncation_side", "right")
    if isinstance(job.earlier, SequenceTask):
        fields |= {"prompts": job.earlier.prompts, "default_prompt": job.earlier.default_prompt}
    if job.resumed:
        fields["validates_in_windows"] = job.resumed.validates_in_windows
    return Corpus(parts, lambda: (text for row in parts["training"] for text in row[0]), fields, "rows")


def _is_too_long(texts: Texts) -> bool:
    return max(map(len, texts)) > MOST_CHARACTERS


def _check_lengths(rows: Sequence[Texts], lines: Sequence[int]) -> None:
    if long := [line for texts, line in zip(rows, lines, strict=True) if _is_too_long(texts)]:
        raise InputError(
            f"too long: {list_lines(long)}. A text is read whole up to {MOST_CHARACTERS:,} characters: "
            "split it, or give --truncate (truncate=True in Python) to read only what fits the model"
        )


def _max_length(job: Job, corpus: Corpus) -> int:
    """An embedder's vectors drift on longer texts than it was trained on, which few rows cannot mend."""
    settings, base = job.settings, job.base
    if job.resumed:
        return int(job.resumed.max_length)
    is_few = len(corpus.parts["training"]) < hyperparameters.FEW_ROWS and not corpus.fields["pairs"]
    return base.task.max_length if base and is_few and not settings.max_length else job.max_length


def one_each(values: NDArray[Any], kind: type[int | float]) -> Packed:
    """Targets that are one number each."""
    return Packed(values, np.arange(1, len(values) + 1), lambda _, each: kind(each[0]))
