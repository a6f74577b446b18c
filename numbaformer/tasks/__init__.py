"""A file a task. Defining a subclass of `Task` with a `name` registers it."""

import pkgutil
from importlib import import_module

from numbaformer.errors import InputError
from numbaformer.tasks.base import TASKS, Task
from numbaformer.tasks.embed import Embed


def all_tasks() -> list[type[Task]]:
    """Ours come first, so that a user's task takes no checkpoint that one of ours can load."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return sorted(TASKS.values(), key=lambda kind: not kind.__module__.startswith(__name__))


def get_task(name: object) -> type[Task]:
    for kind in all_tasks():
        if kind.name == name:
            return kind
    raise InputError(f"there is no task {name!r}; the tasks are: {', '.join(sorted(TASKS))}")


def embedder_of(task: Task) -> Embed:
    """What embeds texts with the encoder of this task's model."""
    return Embed.of(task)
