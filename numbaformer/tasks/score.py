"""Regression: a number for a text, such as its rating, or for a pair, such as a reranker's relevance."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import cache
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.scored import Scored, read_scored
from numbaformer.data.sources import Data, Reading
from numbaformer.data.survey import open_table
from numbaformer.errors import InputError
from numbaformer.models import Scorer
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Prediction
from numbaformer.tasks.metrics import correlations
from numbaformer.tasks.sequence import SequenceTask, mistake, one_each, split_rows, worst
from numbaformer.training.objectives import Number

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score(SequenceTask):
    name, model_class = "score", Scorer
    activation: str | None = None  # "sigmoid", if a score is the probability and not the logit

    @classmethod
    def read(cls, job: Job) -> Corpus:
        def rows_of(data: Data, report: LoadReport) -> Iterator[Scored]:
            return read_scored(open_table(data, job.loader.reading), job.loader.reading, report)

        return split_rows(job, rows_of)

    def write_targets(self, writer: cache.Writer, name: str, targets: Sequence[Any]) -> None:
        writer.append(name, np.array(targets, np.float64))

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        scores = arrays["training labels"]
        if not np.ptp(scores):
            raise InputError(f"every training row has the score {scores[0]:g}, so there is nothing to learn")
        mean, deviation = (0.0, 1.0) if job.is_own_model else (float(scores.mean()), float(scores.std()))

        def targets(name: str) -> Packed:  # as their bits, since a digest reads only integers
            standardised = ((arrays[name] - mean) / deviation).astype(np.float32)
            return one_each(standardised.view(np.int32), lambda bits: float(bits.view(np.float32)[0]))

        amount = f"{len(scores):,} rows with scores from {scores.min():g} to {scores.max():g}"
        return self.make_dataset(job, arrays, targets, Number(1, mean, deviation), amount, f"{scores[0]:g}")

    def decide(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
        return [{"prediction": float(str(score))} for score in logits[:, 0]]  # with float32's digits only

    def blank(self) -> Prediction:
        return {"prediction": None}

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        self.check_options(options)
        report, pairs, mistakes = LoadReport(data, "evaluation"), list[tuple[float, float]](), []
        rows = read_scored(open_table(data, reading), reading, report)
        for block, logits in self.logits_by_block(engine, rows, "evaluation"):
            found = [
                (row[1], each["prediction"])
                for row, each in zip(block, self.decide(logits, False), strict=True)
            ]
            pairs += found
            mistakes += worst(
                (mistake(row, a, b, error=abs(a - b)) for row, (a, b) in zip(block, found, strict=True)),
                "error",
            )
        for warning in report.warnings():
            log.warning(warning)
        truth, scores = np.array(pairs).T
        rmse = float(np.sqrt(np.square(truth - scores).mean()))
        return {**correlations(truth, scores), "rmse": rmse, "mistakes": worst(mistakes, "error")}

    def rank(self, engine: Engine, query: str, documents: Sequence[str], **options: Any) -> list[Prediction]:
        self.check_options(options)
        if 2 not in self.texts_at_once:
            raise InputError("this model scores single texts, so it cannot rank documents for a query")
        scores = self.score_pairs(engine, [(query, each) for each in documents])
        return [{"prediction": score} for score in scores.tolist()]

    def score_pairs(self, engine: Engine, pairs: Sequence[tuple[str, str]]) -> NDArray[np.float32]:
        rows = [
            ((first.strip(), second.strip()), None, line) for line, (first, second) in enumerate(pairs, 1)
        ]
        return np.concatenate([logits[:, 0] for _, logits in self.logits_by_block(engine, rows)])
