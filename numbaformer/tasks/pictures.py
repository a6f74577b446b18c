"""`classify`, `score` and `embed` on pictures. Only the reading differs from that of texts."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from numbaformer.data import cache
from numbaformer.data.media import FileError
from numbaformer.data.packed import Packed
from numbaformer.data.preprocessing import Patches
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import in_blocks
from numbaformer.data.stored_pictures import StoredPictures, write_pictures
from numbaformer.errors import InputError
from numbaformer.inference.passes import sequence_logits, sequences_at_once
from numbaformer.pretrained.family import HubHead
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.writer import HubSettings
from numbaformer.recipes.few_pictures import FewPictures
from numbaformer.recipes.few_shot import FewShot
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Prediction, Program, Task, View
from numbaformer.tasks.classify import Classify, MultiLabel
from numbaformer.tasks.common.picture_client import picture_program
from numbaformer.tasks.common.picture_task import PictureTask, or_first_error, with_defaults
from numbaformer.tasks.common.sequence import SequenceTask
from numbaformer.tasks.embed import Embed
from numbaformer.tasks.schemas.pictured import (
    read_labelled_pictures,
    read_matched_pictures,
    read_scored_pictures,
)
from numbaformer.tasks.score import Score
from numbaformer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OneAnswerEach(PictureTask, SequenceTask):
    """What a classifier and a scorer share."""

    hub_head = HubHead("classify_pictures")

    @classmethod
    def read(cls, job: Job) -> Corpus:
        """Folds would multiply the time of a fine-tuning that is certain to happen, so it holds rows out."""
        settings = job.settings
        if settings.epochs or settings.lora or settings.probe is False:
            job = with_defaults(job, folds=1)
        return super().read(with_defaults(job, keep_labels=False))

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task = cls.build(tokenizer, **corpus.fields, **cls.picture_fields(job))
        for role, rows in corpus.parts.items():
            for (_, target, _), pictures in task.rows_to_store(job, role, rows):
                write_pictures(writer, role, pictures)
                task.write_targets(writer, f"{role} labels", [target])
        return task

    def stored_inputs(self, arrays: cache.Arrays, role: str) -> Packed:
        return StoredPictures(arrays, role, self.preprocessor)

    def make_dataset(self, job: Job, *others: Any, **named: Any) -> Dataset:
        found = super().make_dataset(job, *others, **named)
        assert isinstance(found.recipe, FewShot)
        return self.augmented(job, found._replace(recipe=FewPictures(found.recipe.problem_type)))

    def hints(self) -> list[list[int]]:
        return []

    def predict(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        return or_first_error(self.predict_files(engine, texts, lines, **options))

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        return or_first_error(self.predict_files(engine, texts, lines, True, **options))

    def predict_files(
        self,
        engine: Engine,
        paths: Sequence[str],
        lines: Sequence[int],
        briefly: bool = False,
        /,
        **options: Any,
    ) -> Iterator[Prediction | FileError]:
        self.check_options(options)

        def run(batch: list[Patches]) -> list[Prediction]:
            return self.decide(sequence_logits(engine, batch), in_full=not briefly)

        return self.for_each_picture(engine, paths, run)

    def evaluate_rows(
        self, engine: Engine, rows: Iterable[Any], truncate: bool, report: LoadReport
    ) -> Iterator[tuple[Any, Prediction]]:
        readable = self.readable_rows(rows, report, report.role, log.warning)
        for batch in in_blocks(readable, sequences_at_once(engine, self.max_length)):
            logits = sequence_logits(engine, [picture for _, [picture] in batch])
            yield from zip([row for row, _ in batch], self.decide(logits, in_full=False), strict=True)

    def rank(self, engine: Engine, query: str, documents: Sequence[str], **options: Any) -> list[Prediction]:
        raise InputError("this model reads one picture at a time, so it cannot rank them for a query")

    @classmethod
    def input_fields(cls, files: HubFiles) -> dict[str, Any]:
        return {**cls.picture_fields_of(files), "pairs": False}

    def program_that(self, decides: str) -> Program:
        return picture_program(self.preprocessor, "logits", f"    logits = run(file)[None]\n{decides}")


@dataclass(frozen=True)
class ClassifyPictures(OneAnswerEach, Classify):
    view = View("labels", "Picture")
    read_rows = staticmethod(read_labelled_pictures)

    @classmethod
    def with_several_labels(cls) -> type[MultiLabel]:
        return MultiLabelPictures

    @property
    def evidence(self) -> list[int]:
        return []


@dataclass(frozen=True)
class MultiLabelPictures(ClassifyPictures, MultiLabel):
    pass


@dataclass(frozen=True)
class ScorePictures(OneAnswerEach, Score):
    view = View("score", "Picture")
    read_rows = staticmethod(read_scored_pictures)
    client_logit = "logits[0, 0]"


@dataclass(frozen=True)
class EmbedPictures(PictureTask, Embed):
    """A picture's embedding is its class token's."""

    hub_head = HubHead("embed_pictures")
    view = View("pictures")
    read_rows = staticmethod(read_matched_pictures)

    pooling: str = "first"

    @classmethod
    def of(cls, task: Task) -> Embed:
        if isinstance(task, Embed):
            return task
        assert isinstance(task, PictureTask)
        own: dict[str, Any] = {"image_processor": task.image_processor, "patch_size": task.patch_size}
        return cls(task.tokenizer, task.max_length, columns=task.columns, **own)

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task, labels = cls(tokenizer, **corpus.fields | cls.picture_fields(job)), dict[str, int]()
        for role, rows in corpus.parts.items():
            task._store(task.rows_to_store(job, role, rows), role, labels, writer)
        return task

    def _store(
        self,
        rows: Iterable[tuple[Any, list[Patches]]],
        role: str,
        labels: dict[str, int],
        writer: cache.Writer,
    ) -> None:
        for (_, value, _), pictures in rows:
            for column, picture in enumerate(pictures):
                write_pictures(writer, f"{role} {column}", [picture])
            self.write_values(writer, role, [value], labels)

    def stored_column(self, arrays: cache.Arrays, name: str) -> Packed:
        return StoredPictures(arrays, name, self.preprocessor)

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        found = super().dataset(job, arrays)
        return self.augmented(job, found._replace(amount=found.amount.replace("texts", "pictures")))

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        self.check_options(options)
        report, writer = LoadReport(data, "evaluation"), cache.Writer(None)
        rows = self.readable_rows(self.read_rows(data, reading, report), report, report.role, log.warning)
        self._store(rows, report.role, {}, writer)
        report.warn()
        return self._score(engine, self.matches(writer.arrays(), report.role))

    def prefix(self, prompt: str | None = None, prefix: str | None = None) -> str:
        if prompt or prefix:
            raise InputError("a prompt or a prefix goes before a text, and this model reads pictures")
        return ""

    def embed_files(
        self, engine: Engine, paths: Sequence[Any], per_token: bool = False
    ) -> Iterator[Prediction | FileError]:
        def run(batch: list[Patches]) -> list[Prediction]:
            return [{"prediction": vector} for vector in self.vectors(engine, batch, per_token)]

        return self.for_each_picture(engine, paths, run)

    def _embed(
        self, engine: Engine, texts: Sequence[Any], prefix: str, per_token: bool = False, noun: str = "text"
    ) -> list[Prediction]:
        self.prefix(prefix=prefix)
        return or_first_error(self.embed_files(engine, texts, per_token))

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any]:
        return cls.picture_fields_of(files)

    def hub_settings(self) -> HubSettings:
        note = "A picture's embedding is the first row of last_hidden_state, divided by its length."
        return HubSettings(notes=[note] if self.normalise else [])

    def client_program(self) -> Program:
        return picture_program(self.preprocessor, "sentence_embedding", "    return run(file)\n")
