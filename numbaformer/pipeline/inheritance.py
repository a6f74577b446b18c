"""What a run takes over from its base model: its weights, and for a classifier or a tagger its labels."""

import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.core.roles import Decodes
from numbaformer.models import Model
from numbaformer.pipeline.blueprint import Blueprint
from numbaformer.pretrained.family import Family
from numbaformer.recipes.base import Inherited
from numbaformer.tasks.base import LoadedModel, Task
from numbaformer.tasks.common.label_sets import starts_with

_UNLIKELY = -4.0  # the logit at which a new label starts, where each is a yes or a no of its own


def has_same_head(task: Task, base: LoadedModel) -> bool:
    is_same_kind = type(task) is type(base.task) or isinstance(base.model, Decodes)
    return is_same_kind and task.label_names == base.task.label_names


def family_of_base(base: LoadedModel | None) -> Family | None:
    return Blueprint(base.model.config, base.origin).family if base else None


def is_embedder(base: LoadedModel) -> bool:
    return "modules.json" in (base.origin or {})


def inherited(task: Task, base: LoadedModel) -> Inherited:
    earlier = base.task.label_names
    extends = type(task) is type(base.task) and starts_with(task.label_names, earlier)
    labels = len(earlier) if extends else 0
    return Inherited(base.name, labels, has_same_head(task, base), is_embedder(base), base.task.texts_at_once)


def adopt(model: Model, task: Task, base: LoadedModel, known_labels: int, is_exclusive: bool) -> str:
    """Take every weight that means the same in both models. Returns what the user should be told."""
    same_head = has_same_head(task, base)
    trained, fresh = base.model.parameters(), dict[str, None]()
    for name, parameter in model.parameters().items():
        if name in trained and (same_head or not name.startswith("head.")):
            parameter.take(trained[name])
        elif name in trained and known_labels:
            _extend(parameter, trained[name], is_exclusive)
        elif base.read_unused and (values := base.read_unused(name, parameter.shape)) is not None:
            parameter.assign(values)
        else:
            fresh[name.partition(".")[0]] = None

    note = f"Starting from {base.name}" + (f", with a new {', '.join(fresh)}." if fresh else ".")
    if known_labels:
        added = ", ".join(task.label_names[known_labels:])
        note += f" Its {known_labels:,} labels are kept" + (f", and {added:.200} added." if added else ".")
        note += " For the data's labels alone, give --no-keep-labels."
    elif "head" in fresh and task.name == base.task.name and base.task.label_names:
        advice = "; --keep-labels would add the data's to them" if task.takes("keep_labels") else ""
        note += f" Its labels are dropped{advice}."
    return note


def _extend(parameter: Parameter, trained: Parameter, is_exclusive: bool) -> None:
    """A new label starts as one that is never given. Among rivals, the mean of their logits cannot win."""
    known = trained.numpy()
    values = np.empty(parameter.shape, np.float32)
    values[: len(known)] = known
    if is_exclusive:
        values[len(known) :] = known.mean(0)
    else:
        values[len(known) :] = _UNLIKELY if known.ndim == 1 else 0.0  # a bias, or a weight
    parameter.assign(values)
