"""What a run takes over from its base model: its weights, and for a classifier or a tagger its labels."""

import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.core.roles import Decodes
from numbaformer.errors import InputError
from numbaformer.models import Classifier, Model, Tagger
from numbaformer.recipes.corrections import ENOUGH_EXAMPLES, Labelling, Tagging, count_examples
from numbaformer.tasks.base import BaseModel, Dataset, Job, Task
from numbaformer.tasks.label_sets import starts_with
from numbaformer.training.settings import Settings

_UNLIKELY = -4.0  # the logit at which a new label starts, where each is a yes or a no of its own


def has_same_head(task: Task, base: BaseModel) -> bool:
    is_same_kind = type(task) is type(base.task) or isinstance(base.model, Decodes)
    return is_same_kind and task.label_names == base.task.label_names


def count_known_labels(task: Task, base: BaseModel | None, settings: Settings) -> int:
    """How many of the task's labels, from the first on, take the base model's rows of the head."""
    return len(base.task.label_names) if base and settings.keep_labels and _extends(task, base) else 0


def settle_rehearsal(task: Task, dataset: Dataset, job: Job) -> Settings:
    """Record that the base model's labels are kept, and whether the data is too thin to keep them known."""
    settings, base = job.settings, job.base
    if job.resumed:
        return settings
    if base is None or job.is_own_model or settings.keep_labels is False or not _extends(task, base):
        if settings.rehearse:
            raise InputError("rehearse needs --from a classifier or a tagger whose labels are kept")
        return settings
    counts = count_examples(dataset.train, getattr(task, "tags", None), len(task.label_names))
    fewest = counts[: len(base.task.label_names)].min()
    # With validation data of its own, a run's ids may come from the cache, and then no labels were read.
    is_thin = not job.loader.holds_out or (job.loader.valid is not None and fewest < ENOUGH_EXAMPLES)
    settings = settings.with_defaults(keep_labels=True, rehearse=True if is_thin else None)
    if settings.rehearse and not fewest:  # a budget alone is no request to risk the labels that are absent
        settings = settings.with_defaults(keep_start=True)
    if settings.rehearse and (settings.probe or (settings.folds or 0) > 1):
        raise InputError(
            f"probe and folds need examples of every label of {base.name}: leave them out to correct that "
            "model, or give --no-keep-labels"
        )
    if settings.rehearse and not set(task.texts_at_once) & set(base.task.texts_at_once):
        counts_of_texts = (
            f"{base.task.texts_at_once[0]} text(s) a row, but the data has {task.texts_at_once[0]}"
        )
        raise InputError(f"{base.name} reads {counts_of_texts}: check --columns, or give --no-keep-labels")
    return settings


def labelling_of(task: Task, model: Model) -> Labelling:
    if isinstance(model, Tagger):
        return Tagging(model, getattr(task, "tags", task.label_names))
    assert isinstance(model, Classifier)
    return Labelling(model, task.label_names)


def adopt(model: Model, task: Task, base: BaseModel, known_labels: int) -> str:
    """Take every weight that means the same in both models. Returns what the user should be told."""
    same_head = has_same_head(task, base)
    trained, fresh = base.model.parameters(), dict[str, None]()
    for name, parameter in model.parameters().items():
        if name in trained and (same_head or not name.startswith("head.")):
            parameter.take(trained[name])
        elif name in trained and known_labels:
            _extend(parameter, trained[name], is_exclusive=not getattr(model, "multi_label", False))
        elif base.spare and (values := base.spare(name, parameter.shape)) is not None:
            parameter.assign(values)
        else:
            fresh[name.partition(".")[0]] = None

    note = f"Starting from {base.name}" + (f", with a new {', '.join(fresh)}." if fresh else ".")
    if known_labels:
        added = ", ".join(task.label_names[known_labels:])
        note += f" Its {known_labels:,} labels are kept" + (f", and {added:.200} added." if added else ".")
        note += " For the data's labels alone, give --no-keep-labels."
    elif "head" in fresh and task.name == base.task.name and base.task.label_names:
        note += " Its labels are dropped; --keep-labels would add the data's to them."
    return note


def _extends(task: Task, base: BaseModel) -> bool:
    earlier = base.task.label_names
    return type(task) is type(base.task) and bool(earlier) and starts_with(task.label_names, earlier)


def _extend(parameter: Parameter, trained: Parameter, is_exclusive: bool) -> None:
    """A new label starts as one that is never given. Among rivals, the mean of their logits cannot win."""
    known = trained.numpy()
    is_bias = known.ndim == 1
    values = np.empty(parameter.shape, np.float32)
    values[: len(known)] = known
    values[len(known) :] = known.mean(0) if is_exclusive else _UNLIKELY if is_bias else 0.0
    parameter.assign(values)
