"""A file a task. Each defines `TASK`, a subclass of `Task`, and is known by the file's name."""

import pkgutil
from importlib import import_module

from numbaformer.errors import InputError
from numbaformer.tasks.base import Task


def get_task(name: object) -> type[Task]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]
    if name not in names:
        raise InputError(f"there is no task {name!r}; the tasks are: {', '.join(names)}")
    task: type[Task] = import_module(f"{__name__}.{name}").TASK
    return task
