"""A file a task. Defining a subclass of `Task` with a `name` registers it."""

import pkgutil
from importlib import import_module

from numbaformer.errors import InputError
from numbaformer.tasks.base import TASKS, Task


def get_task(name: object) -> type[Task]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"there is no task {name!r}; the tasks are: {', '.join(sorted(TASKS))}")
    return TASKS[name]
