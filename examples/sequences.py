"""A task of your own, in one file: a classifier of numeric sequences, with no tokenizer and its own loss.

Usage: python examples/sequences.py              trains on synthetic signals, and predicts
       python examples/sequences.py COMMAND ...  is the numbaformer command, with the task `sequences`

Its data is a table with a `label`, and a `sequence` such as [[0.1, 2], [0.3, 1]]: a row for each step.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import numbaformer as nf
from numbaformer import cli, ops
from numbaformer.data import cache
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import resolve
from numbaformer.data.roles import Role, Schema, Shape
from numbaformer.data.sources import Data, Reading, one_table
from numbaformer.inference.passes import log_probabilities, sequence_logits
from numbaformer.tasks.base import Corpus, Dataset, Encoded, Engine, Job, Prediction, Program, Task, View
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.metrics import label_scores

Rows = NDArray[np.float32]  # [steps, channels]

SEQUENCE = Role("sequence", ("sequence|signal",), read=lambda cell: cell)
LABEL = Role("label", ("label|class",))
PROGRAM = """\
def predict(rows):
    return config["id2label"][str(run(rows).argmax())]
"""


def as_rows(sequence: Any, place: str) -> Rows:
    """From an array, lists, or their JSON. Plain numbers are one channel."""
    try:
        rows = np.array(json.loads(sequence) if isinstance(sequence, str) else sequence, np.float32)
    except (TypeError, ValueError):
        raise nf.InputError(f"{place} is {sequence!r:.40}, not rows of numbers") from None
    if rows.ndim not in (1, 2) or not rows.size or not np.isfinite(rows).all():
        raise nf.InputError(f"{place} is {sequence!r:.40}, not rows of finite numbers")
    return rows.reshape(len(rows), -1)


def read_sequences(data: Data, reading: Reading, report: LoadReport) -> Iterator[tuple[Any, str]]:
    """As plain lists, which a run can keep on the disk."""
    schema = Schema([Shape([SEQUENCE, LABEL])], "SEQUENCE,LABEL")
    for row, (sequence, label) in resolve(one_table(data, reading), schema, reading, report).rows:
        report.rows += 1
        yield as_rows(sequence, f"row {row.number} of {report.origin}").tolist(), label


def brier_score(
    model: Any, run: nf.Run, inputs: Any, targets: Any, label_smoothing: float, total: int | None
) -> nf.Loss:
    """The squared error of the probabilities. Unlike cross-entropy, a wrong label cannot make it large."""
    probabilities = ops.softmax(model(run.inputs(inputs)))
    return ops.squared_error(probabilities, np.eye(len(model.labels))[targets], total=total)


@dataclass(frozen=True)
class ClassifySequences(Task):
    name, model_class = "sequences", nf.Classifier
    reads_text = False
    view = View("labels", "Rows of numbers, as JSON")

    labels: list[str]
    channels: int

    @classmethod
    def read(cls, job: Job) -> Corpus:
        loader = job.loader
        parts = loader.split(lambda data, report: read_sequences(data, loader.reading, report), "sequences")
        labels = sorted({label for part in parts.values() for _, label in part})
        first, _ = next(iter(parts["training"]))
        fields = {"labels": labels, "channels": len(first[0])}
        return Corpus(parts, texts=lambda: (), fields=fields, noun="sequences")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task = cls(tokenizer, job.max_length, **corpus.fields)
        for role, part in corpus.parts.items():
            for block in part.blocks():
                writer.append_rows(role, task.checked([rows for rows, _ in block]))
                writer.append(f"{role} labels", np.array([task.labels.index(label) for _, label in block]))
        return task

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        def examples(role: str) -> Examples:
            inputs, targets = cache.rows(arrays, role), arrays[f"{role} labels"].tolist()
            return Examples(inputs, targets, np.ones(len(inputs), np.int64), inputs.lengths())

        train = examples("training")
        example = f"{len(train.inputs[0])} steps of {self.channels} channels"
        return Dataset(train, examples("validation"), f"{len(train):,} sequences", example, loss=brier_score)

    @property
    def shape(self) -> Mapping[str, Any]:
        return {"input_width": self.channels}

    @property
    def inputs(self) -> Schema:
        return Schema([Shape([SEQUENCE], takes_first=True)], "SEQUENCE")

    def checked(self, examples: Any) -> list[Rows]:
        found = [as_rows(each, f"sequence {number}") for number, each in enumerate(examples, 1)]
        for number, rows in enumerate(found, 1):
            if rows.shape[1] != self.channels or len(rows) > self.max_length:
                raise nf.InputError(
                    f"sequence {number} has {len(rows)} steps of {rows.shape[1]} channels, "
                    f"but the model takes up to {self.max_length} of {self.channels}"
                )
        return found

    def encode(self, example: Rows) -> Encoded:
        return Encoded(example)

    def sample(self, text: str) -> list[list[float]]:
        return [[step / 4] * self.channels for step in range(min(4, self.max_length))]

    def predict(
        self, engine: Engine, texts: Sequence[Rows], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options)
        if not texts:
            return []
        predictions = []
        for row in np.exp(log_probabilities(sequence_logits(engine, texts))):
            probabilities = dict(zip(self.labels, row.tolist(), strict=True))
            best = self.labels[row.argmax()]
            predictions.append(
                {"prediction": best, "confidence": probabilities[best], "probabilities": probabilities}
            )
        return predictions

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        sequences, truth = zip(*read_sequences(data, reading, LoadReport(data, "evaluation")), strict=True)
        found = self.predict(engine, self.checked(sequences), range(1, len(truth) + 1), **options)
        return label_scores(truth, [each["prediction"] for each in found], self.labels)

    def client_program(self) -> Program:
        return Program(PROGRAM)


def signals(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Two noisy waves, which move together, or against each other, or of which the second is still."""
    rng, records = np.random.default_rng(seed), []
    for i in range(count):
        label, gain = [("together", 1), ("against", -1), ("still", 0)][i % 3]
        wave = np.sin(rng.uniform(0, 6) + 0.7 * np.arange(rng.integers(8, 20)))
        rows = np.stack([wave, gain * wave], 1) + rng.normal(0, 0.1, (len(wave), 2))
        records.append({"sequence": rows.round(3).tolist(), "label": label})
    return records


def main() -> None:
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        pipe = nf.train("sequences", signals(600), out=folder, width=32, layers=1, steps=200)
        print("accuracy:", pipe.evaluate(signals(90, seed=1))["accuracy"])
        print("it says:", *pipe.predict([[[1, -1], [0, 0], [-1, 1]] * 3]))


if __name__ == "__main__":
    if sys.argv[1:]:
        cli.main()
    else:
        main()
