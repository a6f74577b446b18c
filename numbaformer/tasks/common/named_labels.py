"""The data of `train classify --labels`: texts with no label, any that have one, and the labels' names."""

from collections import Counter
from collections.abc import Iterator

from numbaformer.data import cache
from numbaformer.data.label_names import in_words, read_label_names
from numbaformer.data.labels import Labels, is_gap, one_label
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data
from numbaformer.errors import InputError
from numbaformer.inference.truncation import MULTILINGUAL, unknown_text
from numbaformer.recipes.self_training import PartlyLabelled, SelfTraining
from numbaformer.tasks.base import Corpus, Dataset, Job, Task, stored_inputs
from numbaformer.tasks.common.sequence import NO_LINE, split_rows
from numbaformer.tasks.schemas.partly_labelled import read_partly_labelled
from numbaformer.training.problem_types import ProblemType

UNLABELLED = "unlabelled"  # the part of a corpus, beside "training" and "validation"

Row = tuple[tuple[str, ...], int, int]
"""The text, its label's index, and the line."""

_NO_LABEL = -1
_FEWEST_TO_SPLIT = 20  # rows with a label


def read_with_names(job: Job) -> Corpus:
    """Each label's description, or else its name, is a training row too. So no label is without one."""
    _check_run(job)
    assert job.base
    loader, descriptions = job.loader, read_label_names(job.settings.labels)
    labels = Labels(list(descriptions))
    if job.resumed and job.resumed.labels != labels.names:
        raise InputError("the run was started with other labels, so it cannot resume with these")
    texts = [description or in_words(name) for name, description in descriptions.items()]
    check_readable(job.base.task, texts)

    training = loader.reports["training"]
    rows = loader.spool(_rows(job, loader.data, training, labels))
    if not len(rows):
        raise InputError("no row of the training data has a text")
    loader.holds_out = sum(training.labels.values()) >= _FEWEST_TO_SPLIT and job.settings.folds != 0

    def labelled(data: Data, report: LoadReport) -> Iterator[Row]:
        if report is training:
            yield from (((text,), index, NO_LINE) for index, text in enumerate(texts))
        own = rows if report is training else _rows(job, data, report, labels)
        # A row that only repeats its label's name would take that name with it, if it were held out.
        yield from (row for row in own if row[1] != _NO_LABEL and row[0] != (texts[row[1]],))
        if report is not training and not report.labels:
            raise InputError("no row of the validation data has a label")

    corpus = split_rows(job, labelled, labels=labels.names)
    unlabelled = loader.spool(row for row in rows if row[1] == _NO_LABEL)
    parts = {**corpus.parts, UNLABELLED: unlabelled}
    return corpus._replace(parts=parts, texts=lambda: (text for [text], _, _ in rows))


def with_unlabelled(dataset: Dataset, problem_type: ProblemType, arrays: cache.Arrays) -> Dataset:
    """The `dataset` has the names and the labelled rows."""
    labels, train = problem_type.outputs, dataset.train
    unlabelled = stored_inputs(arrays, UNLABELLED) if UNLABELLED in arrays else ()
    amount = (
        f"{labels} labels' names, {len(train) - labels:,} rows with a label and {len(unlabelled):,} without"
    )
    return dataset._replace(
        train=PartlyLabelled(train.inputs, train.targets, train.predictions, train.tokens, unlabelled),
        amount=amount,
        recipe=SelfTraining(problem_type, train.inputs[:labels]),
    )


def check_readable(task: Task, texts: list[str]) -> None:
    """Labels that the vocabulary cannot spell would all look alike."""
    notices = unknown_text(task, texts, task.tokenizer.encode_batch(texts))
    for text, own in zip(texts, notices, strict=True):
        if own:
            raise InputError(
                f"the model's vocabulary cannot spell the label {text!r:.60}. For another language, use a "
                f"multilingual model, such as {MULTILINGUAL}"
            )


def _check_run(job: Job) -> None:
    base, settings = job.base, job.settings
    if base is None or job.is_own_model or not base.task.reads_text:
        raise InputError(
            "labels needs --from a model that knows what their names mean, such as "
            "sentence-transformers/all-MiniLM-L6-v2, and no model= of yours"
        )
    if base.task.texts_at_once == (2,) or "entailment" in map(str.lower, base.task.label_names):
        raise InputError(
            f"{base.name} reads pairs, so it cannot start this run: give a sentence embedder. Or label the "
            "texts with predict --labels --out, and train on that table"
        )
    for name in ("label_separator", "keep_labels", "rehearse", "balance"):
        if getattr(settings, name):
            raise InputError(f"give only one of labels and {name}")
    if settings.probe is False:
        raise InputError("labels are learned by a linear probe, so they do not go with --no-probe")


def _rows(job: Job, data: Data, report: LoadReport, labels: Labels) -> Iterator[Row]:
    report.labels = counts = Counter[str]()
    for texts, cell, line in read_partly_labelled(data, job.loader.reading, report, labels.names):
        spelling = one_label(cell)
        index = labels.index(spelling) if spelling else None
        if not texts[0]:
            report.left_out["there is no text"].append(line)
        elif index is not None:
            counts[labels.names[index]] += 1
            yield texts, index, line
        elif spelling is not None and (not spelling or is_gap(spelling)):
            yield texts, _NO_LABEL, line
        else:
            raise InputError(
                f"{report.row(line)} has the label {cell!r:.80}, which is not one of --labels: correct it, "
                "or add it to them"
            )
