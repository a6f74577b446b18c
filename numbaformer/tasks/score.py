"""Regression: a number for a text, such as its rating, or for a pair, such as a reranker's relevance."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import cache
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.errors import InputError
from numbaformer.losses.labels import relevance_loss
from numbaformer.models import Scorer
from numbaformer.pretrained.embedders import activation_settings
from numbaformer.pretrained.heads import MULTI_LABEL, HubFiles
from numbaformer.pretrained.writer import HubSettings, label_settings
from numbaformer.recipes.base import Recipe
from numbaformer.recipes.imitation import Imitation, Numbers
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Prediction, Program, View, WebTask
from numbaformer.tasks.common.reranking import (
    RIVALS,
    Rivals,
    queries_of,
    rank_of_match,
    split_queries,
    validation_ranks,
)
from numbaformer.tasks.common.sequence import SequenceTask, corpus_of, one_each, split_rows
from numbaformer.tasks.schemas.matched import Matched, read_scored_or_matched
from numbaformer.tasks.schemas.scored import Scored
from numbaformer.tasks.views import Pass
from numbaformer.training.metrics import Mistakes, correlations, retrieval_scores
from numbaformer.training.problem_types import Regression
from numbaformer.training.statistics import standard_error
from numbaformer.training.validation import ValidationResult

_FAR = 10_000  # standard deviations. That far from 0, float32 takes steps of a thousandth of one


@dataclass(frozen=True)
class Score(SequenceTask):
    name, model_class = "score", Scorer
    out_columns = ("prediction",)
    read_rows = staticmethod(read_scored_or_matched)
    client_logit = "logits.mean() if isinstance(text, str) else logits.max()"  # `combine`, in its program

    activation: str | None = None  # "sigmoid", if a score is the probability and not the logit
    offset: float = 0.0  # added to the model's output, in float64
    learns_matches: bool = False  # whether its data was of pairs that match, and had no scores

    @classmethod
    def read(cls, job: Job) -> Corpus:
        loader = job.loader
        first = loader.spool(cls.read_rows(loader.data, loader.reading, loader.reports["training"]))
        if next(iter(first))[1] is None:
            parts = {role: loader.spool(rows) for role, rows in split_queries(job, first).items()}
            return corpus_of(
                job, parts, learns_matches=True, activation=getattr(job.earlier, "activation", None)
            )

        def rows_of(data: Data, report: LoadReport) -> Iterator[Matched]:
            for row in first if report.role == "training" else cls.read_rows(data, loader.reading, report):
                if row[1] is None:
                    raise InputError(
                        "the validation data has pairs that match, but the training data has scores"
                    )
                yield row

        corpus = split_rows(job, rows_of)
        offset = job.resumed.offset if job.resumed else _offset(corpus.parts["training"])
        return corpus._replace(fields={**corpus.fields, "offset": offset})

    def write_targets(self, writer: cache.Writer, name: str, targets: Sequence[Any]) -> None:
        writer.append(name, np.array(targets, np.float64))

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        if self.learns_matches:
            return self._ranking_dataset(job, arrays)
        scores = arrays["training labels"]
        if not np.ptp(scores):
            raise InputError(f"every training row has the score {scores[0]:g}, so there is nothing to learn")
        mean, deviation = float(scores.mean()), float(scores.std())
        if job.is_own_model:  # which is saved with no calibration
            mean, deviation = self.offset, 1.0

        def targets(name: str) -> Packed:
            return one_each((arrays[name] - mean) / deviation, float)

        amount = f"{len(scores):,} rows with scores from {scores.min():.10g} to {scores.max():.10g}"
        problem_type = Regression(1, mean - self.offset, deviation)
        return self.make_dataset(job, arrays, targets, problem_type, amount, f"{scores[0]:.10g}")

    def _ranking_dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        """The logit is that of the pair being a match."""

        def selection_metric(engine: Engine) -> ValidationResult:
            ranks = validation_ranks(
                self._validation_logits(engine, arrays)[:, 0], arrays["validation labels"]
            )
            mrr = retrieval_scores(ranks)["mrr"]
            return ValidationResult(
                "mrr", mrr, standard_error(mrr, len(ranks)) if job.loader.valid is None else 0.0
            )

        targets = arrays["training labels"]
        amount = f"{int(targets.sum()):,} pairs that match and {int((1 - targets).sum()):,} that do not"
        found = self.make_dataset(
            job, arrays, lambda name: one_each(arrays[name], float), Regression(1), amount, "1"
        )
        return found._replace(selection_metric=selection_metric, loss=relevance_loss, recipe=Recipe())

    def imitation(self) -> Imitation:
        return Numbers(prefixes=[self.prefix], truncation_side=self.truncation_side)

    def decide(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
        scores = np.array([float(str(logit)) for logit in logits[:, 0]])  # with float32's digits only
        if self.activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        return [{"prediction": score} for score in (scores + self.offset).tolist()]

    def combine(self, logits: NDArray[np.float32], is_pair: bool) -> NDArray[np.float32]:
        """A document answers a query as well as its best window does. A single text gets the mean."""
        return np.asarray(logits.max(0) if is_pair else logits.mean(0))

    def blank(self) -> Prediction:
        return {"prediction": None}

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        truncate = self.truncates(options)
        report = LoadReport(data, "evaluation")
        pairs, mistakes = list[tuple[float, float]](), Mistakes("error")
        rows: Iterator[Any] = iter(self.read_rows(data, reading, report))
        first = next(rows)
        rows = chain([first], rows)
        if first[1] is None:
            return self._ranking_scores(engine, rows, truncate, report)
        for row, result in self.evaluate_rows(engine, rows, truncate, report):
            true, found = row[1], result["prediction"]
            pairs.append((true, found))
            mistakes.add(row, true, found, abs(true - found))
        report.warn()
        truth, scores = np.array(pairs).T
        rmse = float(np.sqrt(np.square(truth - scores).mean()))
        return {**correlations(truth, scores), "rmse": rmse, "mistakes": mistakes.worst()}

    def _ranking_scores(
        self, engine: Engine, rows: Iterable[Matched], truncate: bool, report: LoadReport
    ) -> dict[str, Any]:
        """Reading every document with every query would take quadratic time, so each has a few rivals."""
        queries = queries_of(rows, report.role)
        report.warn()
        rivals = Rivals(queries)
        offered = [
            (list(dict.fromkeys(each.matches)), rivals.of(each, RIVALS[report.role])) for each in queries
        ]
        pairs = (
            ((query.text, text), None, query.line)
            for query, (matches, others) in zip(queries, offered, strict=True)
            for text in matches + others
        )
        scores = iter([each["prediction"] for _, each in self.evaluate_rows(engine, pairs, truncate, report)])
        ranks = [rank_of_match(*(list(islice(scores, len(texts))) for texts in own)) for own in offered]
        candidates = float(np.mean([len(matches + others) for matches, others in offered]))
        return retrieval_scores(np.array(ranks)) | {"candidates": candidates}

    def rank(self, engine: Engine, query: str, documents: Sequence[str], **options: Any) -> list[Prediction]:
        truncate = self.truncates(options)
        if 2 not in self.texts_at_once:
            raise InputError("this model scores single texts, so it cannot rank documents for a query")
        rows = [((query.strip(), each.strip()), None, line) for line, each in enumerate(documents, 1)]
        return [found for _, found in self.predict_rows(engine, rows, truncate)]

    def ranking_passes(self, query: str, documents: Sequence[str]) -> list[Pass]:
        return [
            Pass(self.encode((query, text)).placed(0, number)) for number, text in enumerate(documents, 1)
        ]

    @property
    def view(self) -> View:
        """A published checkpoint does not say what it scores, but most are rerankers."""
        if self.learns_matches or self.pairs is None:
            return View("ranking", also="score")
        return View("score")

    def relevance(self, score: float) -> float:
        return min(max(score, 0.0), 1.0) if self.activation == "sigmoid" else super().relevance(score)

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any] | None:
        if not files.has_one_output:
            return None
        files.labels("regression", MULTI_LABEL, fewest=1)
        activation = files.modules.activation(files.settings, "Identity", "Sigmoid")
        is_probability = activation == "Sigmoid" or (activation is None and files.modules.is_cross_encoder)
        fields = super().from_hub(files) or {}
        fields["activation"] = "sigmoid" if is_probability else None
        fields["offset"] = files.settings.get("_score_offset", 0.0)
        return fields

    def hub_settings(self) -> HubSettings:
        config = label_settings(["score"]) | activation_settings(self.activation)
        if self.activation is None:  # or transformers' pipeline would add a sigmoid
            config["problem_type"] = "regression"
        settings = super().hub_settings()._replace(config=config)
        if not self.offset:
            return settings
        note = (
            f"transformers gives these scores less {self.offset!r}, since float32 cannot hold them: "
            "add config.json's _score_offset."
        )
        return settings._replace(learned={"_score_offset": self.offset}, notes=[note])

    def client_program(self) -> Program:
        score = "(1 + math.tanh(score / 2)) / 2" if self.activation == "sigmoid" else "score"
        if self.offset:
            score += f" + {self.offset!r}"
        return self.program_that(f"    score = float({self.client_logit})\n    return {score}\n")

    def web_task(self) -> WebTask:
        return self.web_task_of("score", is_probability=self.activation == "sigmoid", offset=self.offset)


def _offset(rows: Iterable[Scored]) -> float:
    """The mean of scores, such as timestamps, that lie too far from 0 for float32 to tell them apart."""
    scores = np.fromiter((score for _, score, _ in rows), np.float64)
    return float(scores.mean()) if abs(scores.mean()) > _FAR * scores.std() else 0.0
