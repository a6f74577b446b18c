"""One task's name may stand for several classes: `classify` reads texts, and a variant of it reads pictures.

A variant is a `FileTask` that subclasses the named task, and has no name of its own.
"""

from collections.abc import Collection
from dataclasses import fields

from numbaformer.data.media import names_files
from numbaformer.data.sources import Data, Reading
from numbaformer.errors import InputError
from numbaformer.tasks.base import LoadedModel, Task
from numbaformer.tasks.common.files import FileTask
from numbaformer.training.settings import Settings


def variants_of(kind: type[Task]) -> list[type[FileTask]]:
    if issubclass(kind, FileTask):
        return []
    return [each for each in kind.__subclasses__() if issubclass(each, FileTask) and "name" not in vars(each)]


def variant_for_run(kind: type[Task], data: Data, settings: Settings, base: LoadedModel | None) -> type[Task]:
    """The one that reads what the base model reads, or else what the data holds."""
    reading = Reading(settings.columns, settings.header, settings.encoding, settings.delimiter)
    for variant in variants_of(kind):
        if base and isinstance(base.task, FileTask) and base.task.media == variant.media:
            return variant
        if names_files(data, variant.media, reading):
            if base:
                raise InputError(f"the data is of {variant.media.noun}s, which {base.name} does not read")
            return variant
    return kind


def variant_with(kind: type[Task], stored: Collection[str]) -> type[Task]:
    """The one whose own fields are among the `stored` names."""
    usual = {each.name for each in fields(kind)}
    for variant in variants_of(kind):
        if any(each.name in stored and each.name not in usual for each in fields(variant)):
            return variant
    return kind
