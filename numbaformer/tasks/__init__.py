"""A file a task. Defining a subclass of `Task` with a `name` registers it."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any

from numbaformer.data.label_names import Descriptions
from numbaformer.pretrained.loader import find_task
from numbaformer.tasks.base import TASKS, Task
from numbaformer.tasks.embed import Embed
from numbaformer.tasks.zero_shot import zero_shot

Embedder = Embed  # any model with an encoder has one, whatever its task


def all_tasks() -> list[type[Task]]:
    """Ours come first, so that a user's task takes no checkpoint that one of ours can load."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return sorted(TASKS.values(), key=lambda kind: not kind.__module__.startswith(__name__))


def get_task(name: object) -> type[Task]:
    return find_task(all_tasks(), name)


def embedder_of(task: Task) -> Embedder:
    """What embeds texts, or pictures, with the encoder of this task's model."""
    return Embed.variant_with(task.describe()["task_config"]).of(task)


def asked_for(task: Task, options: dict[str, Any], read: Callable[[Any], Descriptions]) -> Task:
    """The task, or with the option `labels` a zero-shot classifier. That option is `read` and taken out."""
    labels = options.pop("labels", None)
    return task if labels is None else zero_shot(task, read(labels))
