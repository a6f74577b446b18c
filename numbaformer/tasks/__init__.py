"""A file a task. Each defines `TASK`, a subclass of `Task`, and is known by the file's name."""

import pkgutil
from importlib import import_module

from numbaformer.errors import InputError
from numbaformer.tasks.base import Task


def get_task(name: object) -> type[Task]:
    modules = {
        module.name: import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)
    }
    tasks: dict[object, type[Task]] = {
        key: module.TASK for key, module in modules.items() if hasattr(module, "TASK")
    }
    if not isinstance(name, str) or name not in tasks:
        raise InputError(f"there is no task {name!r}; the tasks are: {', '.join(map(str, tasks))}")
    return tasks[name]
