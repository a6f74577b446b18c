"""One task's name may stand for several classes: `classify` reads texts, and its variant pictures."""

from numbaformer.data.media import names_files
from numbaformer.data.sources import Data, Reading
from numbaformer.errors import InputError
from numbaformer.tasks.base import LoadedModel, Task
from numbaformer.tasks.common.files import FileTask
from numbaformer.training.settings import Settings


def variant_for_run(kind: type[Task], data: Data, settings: Settings, base: LoadedModel | None) -> type[Task]:
    """The one that reads what the base model reads, or else what the data holds."""
    reading = Reading(settings.columns, settings.header, settings.encoding, settings.delimiter)
    for variant in kind.variants():
        if not issubclass(variant, FileTask):
            continue
        if base and isinstance(base.task, FileTask) and base.task.media == variant.media:
            return variant
        if names_files(data, variant.media, reading):
            if base:
                raise InputError(f"the data is of {variant.media.noun}s, which {base.name} does not read")
            return variant
    return kind
