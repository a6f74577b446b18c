"""Sentence embeddings from any encoder, and training one to put texts that belong together close."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import pack
from numbaformer.data import cache
from numbaformer.data.matched import Matched, read_matched
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import in_blocks
from numbaformer.errors import InputError
from numbaformer.models import Encoder
from numbaformer.ops.pool import Pooling
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Prediction, Task, encoder_batches
from numbaformer.tasks.retrieval import score_embedder, similarities
from numbaformer.tasks.truncation import cut_to_fit, encode_rows, truncation
from numbaformer.text.packing import Packer
from numbaformer.text.pieces import shown
from numbaformer.text.tokenizer import Tokenizer, normalizers
from numbaformer.text.words import without_word_cuts
from numbaformer.training import recipe
from numbaformer.training.matches import Matches
from numbaformer.training.objectives import Verdict, correlation_error, standard_error

log = logging.getLogger(__name__)

_QUERY, _DOCUMENT = ("query",), ("document", "passage", "corpus")  # the usual names of their prompts


@dataclass(frozen=True)
class Embed(Task):
    """The task of an encoder with no head. Other tasks' models embed with its defaults."""

    name, model_class = "embed", Encoder
    own_options = "keep_start", "prefix"
    tuning_lr = 5e-5
    pooling: str = "mean"
    normalise: bool = False
    lower_case: bool = False
    features: int | None = None  # how many of a vector's first features are kept, if not all
    prompts: dict[str, str] = field(default_factory=dict)  # by name, what may be put before a text
    default_prompt: str | None = None
    similarity: str = "cosine"
    include_prompt: bool = True  # whether a prefix's tokens are pooled with the text's
    truncation_side: str = "right"  # the end that a cut text loses, or "left"

    def __post_init__(self) -> None:
        specification = self.tokenizer.specification
        if self.lower_case and {"type": "Lowercase"} not in (steps := normalizers(specification)):
            normalizer = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
            object.__setattr__(self, "tokenizer", Tokenizer({**specification, "normalizer": normalizer}))

    @classmethod
    def of(cls, task: Task) -> "Embed":
        return task if isinstance(task, Embed) else cls(without_word_cuts(task.tokenizer), task.max_length)

    @classmethod
    def tuning_epochs(cls, rows: int) -> int:
        return max(1, recipe.tuning_epochs(rows) - 1)

    @classmethod
    def read(cls, job: Job) -> Corpus:
        parts = job.loader.split(lambda data, report: read_matched(data, job.loader.reading, report), "rows")
        earlier = job.base and isinstance(job.base.task, Embed) and job.base.task.describe()["task_config"]
        fields = {**(earlier or {"normalise": True}), "max_length": job.max_length}
        if prefix := job.settings.prefix:
            fields |= {"prompts": dict.fromkeys(("query", "document"), prefix), "default_prompt": "query"}
        return Corpus(parts, lambda: (text for row in parts["training"] for text in row[0]), fields, "rows")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task, labels = cls(tokenizer, **corpus.fields), dict[str, int]()
        for role, rows in corpus.parts.items():
            job.loader.warnings += task._write(rows.blocks(), role, labels, writer)
        return task

    def _write(
        self, blocks: Iterator[list[Matched]], role: str, labels: dict[str, int], writer: cache.Writer
    ) -> list[str]:
        """Returns the warnings. The texts of a pair that matches are a query and a document."""
        packer, cut_lines = Packer(self.tokenizer), set[int]()
        for block in blocks:
            texts, values, lines = zip(*block, strict=True)
            for number, column in enumerate(zip(*texts, strict=True)):
                prefix = self._prefix_among(() if values[0] is not None else _DOCUMENT if number else _QUERY)
                sequences, cut = cut_to_fit(self, [[(prefix + t).strip()] for t in column], packer.encode)
                writer.append_sequences(f"{role} {number}", *pack(sequences), self.tokenizer.vocab_size)
                cut_lines.update(lines[i] for i in cut)
            if isinstance(values[0], str):
                indices = [labels.setdefault(label, len(labels)) for label in values]
                writer.append(f"{role} labels", np.array(indices, np.int32))
            elif values[0] is not None:
                writer.append(f"{role} scores", np.array(values, np.float64))
        return [truncation(self, sorted(cut_lines), role)] if cut_lines else []

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        train, valid = _matches(arrays, "training"), _matches(arrays, "validation")
        for name, values in (("label", train.labels), ("score", train.cosines)):
            if values is not None and not np.ptp(values):
                raise InputError(f"every training row has the same {name}, so there is nothing to learn")

        def selection_metric(engine: Engine) -> Verdict:
            # A few held-out texts seldom share a label, so they look for theirs among the training texts.
            scores = score_embedder(partial(self.vectors, engine), valid, self.similarity, train)
            name, error = ("mrr", standard_error) if "mrr" in scores else ("spearman", correlation_error)
            return Verdict(name, scores[name], error(scores[name], len(valid)) * (job.loader.valid is None))

        kinds = "texts with labels", "pairs" if train.cosines is None else "pairs with scores", "triplets"
        return Dataset(
            train,
            valid,
            f"{len(train):,} {kinds[len(train.columns) - 1]}",
            " ↔ ".join(shown(self.tokenizer, column[0]) for column in train.columns),
            selection_metric,
            {"sentence_pooling": self.pooler},
            has_in_batch_negatives=train.cosines is None,
        )

    def predict(
        self, engine: Engine, texts: Sequence[str], lines: Sequence[int], /, **options: Any
    ) -> NoReturn:
        raise InputError("this encoder has no head: use embed for its vectors, or train with --from")

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        self.check_options(options)
        report, writer = LoadReport(data, "evaluation"), cache.Writer(None)
        warnings = self._write(in_blocks(read_matched(data, reading, report), 2048), "evaluation", {}, writer)
        for warning in report.warnings() + warnings:
            log.warning(warning)
        rows = _matches(writer.arrays(), "evaluation")
        return score_embedder(partial(self.vectors, engine), rows, self.similarity)

    def rank(self, engine: Engine, query: str, documents: Sequence[str], **options: Any) -> list[Prediction]:
        self.check_options(options)
        sides = ([query], _QUERY), (documents, _DOCUMENT)
        asked, offered = (
            np.stack(
                self.embeddings(engine, texts, range(1, len(texts) + 1), prefix=self._prefix_among(names))
            )
            for texts, names in sides
        )
        return [{"prediction": score} for score in similarities(asked, offered, self.similarity)[0].tolist()]

    def prefix(self, prompt: str | None = None, prefix: str | None = None) -> str:
        """What is put before each text: the text of a `prompt`, or a `prefix` itself, or else the default."""
        if prefix is not None:
            if prompt is not None or not isinstance(prefix, str):
                raise InputError("give either the name of a prompt, or a prefix as text")
            return prefix
        if (name := self.default_prompt if prompt is None else prompt) is None:
            return ""
        if name not in self.prompts:
            offered = ", ".join(self.prompts) or "none"
            raise InputError(f"the model has no prompt {name!r}; it has {offered}. A prefix gives any text")
        return self.prompts[name]

    def _prefix_among(self, names: Sequence[str]) -> str:
        return self.prefix(next((name for name in names if self.prompts.get(name)), None))

    def details(
        self,
        engine: Engine,
        texts: Sequence[str],
        lines: Sequence[int],
        per_token: bool = False,
        prefix: str | None = None,
    ) -> list[Prediction]:
        """Each text's embedding as its `prediction`, with any notices."""
        return [{"prediction": each} for each in self.embeddings(engine, texts, lines, per_token, prefix)]

    def embeddings(
        self,
        engine: Engine,
        texts: Sequence[str],
        lines: Sequence[int],
        per_token: bool = False,
        prefix: str | None = None,
    ) -> list[NDArray[np.float32]]:
        prefix = self.prefix(prefix=prefix)
        return self.vectors(
            engine, encode_rows(self, [[(prefix + t).strip()] for t in texts], lines), per_token
        )

    def vectors(
        self, engine: Engine, sequences: Sequence[Any], per_token: bool = False
    ) -> list[NDArray[np.float32]]:
        found: dict[int, NDArray[np.float32]] = {}
        for indices, batch in encoder_batches(engine, sequences):
            each = np.split(engine.embeddings(batch), np.cumsum([len(ids) for ids in batch])[:-1])
            found.update(zip(indices, each if per_token else map(self.pooler.of, each), strict=True))
        return [found[i] for i in range(len(sequences))]

    @property
    def pooler(self) -> Pooling:
        return Pooling(self.pooling, self.normalise, self.features)


def _matches(arrays: cache.Arrays, role: str) -> Matches:
    """Scores become cosines from 0 to 1."""
    if f"{role} 0" not in arrays:
        raise InputError(f"no row of the {role} data has a label")
    columns = [cache.sequences(arrays, f"{role} {i}") for i in range(3) if f"{role} {i}" in arrays]
    if (scores := arrays.get(f"{role} scores")) is not None:
        scores = (scores - scores.min()) / (np.ptp(scores) or 1)
    return Matches.of(columns, arrays.get(f"{role} labels"), scores)
