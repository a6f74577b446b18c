"""What the tasks that read pictures have in common. Each stands before a task of texts among its bases."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice, tee
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np

from numbaformer.data.media import FileError
from numbaformer.data.patches import Patching
from numbaformer.data.pictures import PICTURES
from numbaformer.data.preprocessing import Patches, Preprocessor
from numbaformer.data.report import LoadReport
from numbaformer.data.spool import in_blocks
from numbaformer.errors import InputError
from numbaformer.files import write_json
from numbaformer.inference.passes import sequences_at_once
from numbaformer.models import Model
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.preprocessors import (
    PREPROCESSOR,
    make_preprocessor,
    plain_settings,
    read_settings,
)
from numbaformer.tasks.base import Dataset, Encoded, Engine, Job
from numbaformer.tasks.common.files import FileTask
from numbaformer.tasks.common.picture_client import SAMPLE, sample_picture
from numbaformer.training import hyperparameters
from numbaformer.training.augmentation import Augmented
from numbaformer.training.hyperparameters import Preset

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_PRESETS = {
    "tiny": Preset(128, 4, 512, 4, 65, 0, batch_tokens=2048, lr=1e-3, warmup=200, positions="learned"),
    "small": Preset(256, 4, 1024, 6, 197, 0, batch_tokens=8192, lr=7e-4, warmup=500, positions="learned"),
    "base": Preset(768, 12, 3072, 12, 197, 0, batch_tokens=8192, lr=3e-4, warmup=2000, positions="learned"),
}
_PATCH_SIZES = {"tiny": 8, "small": 8, "base": 16}  # so their pictures have 64, 112 and 224 pixels a side
_NOT_FOR_PICTURES = "keep_labels", "rehearse", "prefix"  # the first two need made-up examples
_ROWS_BETWEEN_REPORTS = 5000


@dataclass(frozen=True)
class PictureTask(FileTask):
    """A row's first item is its pictures' paths, or the names that a report gives to those in memory."""

    media = PICTURES
    reads_text = False
    needs = "a model of pictures, such as ViT"
    presets = _PRESETS
    config: ClassVar[Mapping[str, Any]] = {"decoder_layers": 0, "pooling": "first"}
    defaults: ClassVar[Mapping[str, Any]] = {"augment": True}

    image_processor: dict[str, Any] = field(kw_only=True)  # as `preprocessor_config.json` has it
    patch_size: int = field(kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.patch_size, int) or self.patch_size < 1:
            raise InputError(f"patch_size must be a whole number of at least 1, not {self.patch_size!r:.40}")
        if (patching := self.patching).length != self.max_length:
            raise InputError(
                f"the size of its pictures, {patching.height} by {patching.width}, gives {patching.length} "
                f"tokens, but the model reads {self.max_length}"
            )

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return make_preprocessor(self.image_processor, self.patch_size)

    @property
    def patching(self) -> Patching:
        return self.preprocessor.patching

    # Training

    @classmethod
    def takes(cls, option: str) -> bool:
        return option == "augment" or (option not in _NOT_FOR_PICTURES and super().takes(option))

    @classmethod
    def tuning_epochs(cls, rows: int) -> int:
        return max(2, hyperparameters.tuning_epochs(rows) // 2)

    @classmethod
    def picture_fields(cls, job: Job) -> dict[str, Any]:
        """A run reads pictures as its base model does. Otherwise `max_length` says in how many patches."""
        if job.earlier:
            settings, size = job.earlier.image_processor, job.earlier.patch_size
        else:
            size, side = _PATCH_SIZES[job.settings.preset or "tiny"], math.isqrt(job.max_length - 1)
            if 1 + side**2 != job.max_length:
                raise InputError(
                    f"for pictures, max_length is 1 and a square number of patches, such as {1 + side**2}"
                )
            settings = plain_settings(side * size)
        return {"image_processor": settings, "patch_size": size, "max_length": job.max_length}

    @property
    def shape(self) -> Mapping[str, Any]:
        return {"input_width": self.patching.features}

    def readable_rows(
        self, rows: Iterable[Any], report: LoadReport, role: str, warn: Callable[[str], object]
    ) -> Iterator[tuple[Any, list[Patches]]]:
        """Each row with its pictures. One that cannot be read is left out, and named."""
        rows, ahead = tee(rows)
        named = ((report.objects.get(name, name), name) for row in ahead for name in row[0])
        pictures, failures, kept = self.preprocessor.read_all(named), list[str](), 0
        for row in rows:
            own = list(islice(pictures, len(row[0])))
            if errors := [each for each in own if isinstance(each, FileError)]:
                failures.append(f"Left out row {row[2]} of the {role} data: {errors[0]}.")
                continue
            yield row, [each for each in own if isinstance(each, Patches)]
            if (kept := kept + 1) % _ROWS_BETWEEN_REPORTS == 0:
                log.info(f"Decoded {kept:,} rows of the {role} data.")
        if failures and not kept and role == report.role:
            raise InputError(f"no picture of the {role} data can be read. {failures[0][:-1]}")
        for failure in failures:
            warn(failure)

    def rows_to_store(self, job: Job, role: str, rows: Iterable[Any]) -> Iterator[tuple[Any, list[Patches]]]:
        report = job.loader.reports["training" if job.loader.valid is None else role]  # that read them
        return self.readable_rows(rows, report, role, job.loader.warnings.append)

    def augmented(self, job: Job, dataset: Dataset) -> Dataset:
        if job.settings.augment is False:
            return dataset
        return dataset._replace(train=Augmented.of(dataset.train))

    def imitation(self) -> NoReturn:
        raise InputError("a student learns from a model of texts, and this one reads pictures")

    # Inputs

    def encode(self, example: Any) -> Encoded:
        return Encoded(np.asarray(self.read_picture(example)))

    def read_picture(self, example: Any) -> Patches:
        return self.preprocessor.read(example, _name(example, 1))

    def shown(self, inputs: Any) -> str:
        height, width, size = self.patching
        return f"{width} by {height} pixels, in {self.max_length - 1} patches of {size} by {size}"

    def sample(self, text: str) -> Any:
        return sample_picture(text)

    # Predictions

    def for_each_picture(
        self, engine: Engine, pictures: Iterable[Any], run: Callable[[list[Patches]], Iterable[Result]]
    ) -> Iterator[Result | FileError]:
        """What `run` gives for each picture of a batch, as soon as it is known; or why there is nothing."""
        named = ((each, _name(each, number)) for each, number in zip(pictures, count(1)))
        for batch in in_blocks(self.preprocessor.read_all(named), sequences_at_once(engine, self.max_length)):
            readable = [each for each in batch if isinstance(each, Patches)]
            results = iter(run(readable) if readable else ())
            for each in batch:
                yield each if isinstance(each, FileError) else next(results)

    # Files

    @classmethod
    def picture_fields_of(cls, files: HubFiles) -> dict[str, Any]:
        family: Any = files.family
        settings, patching = read_settings(files.overlay, family.preprocessor_class), family.patching()
        found = make_preprocessor(settings, patching.size, warns=True).patching
        if found != patching:
            raise InputError(
                f"size and crop_size give {found.height} by {found.width} pixels ({PREPROCESSOR}), but "
                f"image_size is {patching.height} by {patching.width} (config.json)"
            )
        return {"image_processor": settings, "patch_size": patching.size, "max_length": patching.length}

    def add_hub_files(self, folder: Path, model: Model, origin: dict[str, Any]) -> None:
        write_json(folder / PREPROCESSOR, self.image_processor)

    def add_client_files(self, folder: Path) -> None:
        write_json(folder / PREPROCESSOR, self.image_processor)
        (folder / SAMPLE).write_bytes(sample_picture("").getvalue())


def or_first_error(results: Iterable[Result | FileError]) -> list[Result]:
    found = []
    for result in results:
        if isinstance(result, FileError):
            raise result
        found.append(result)
    return found


def with_defaults(job: Job, **defaults: Any) -> Job:
    """The job as reading should see it. The run's own settings stay as they are."""
    return job._replace(settings=job.settings.with_defaults(**defaults))


def _name(picture: Any, number: int) -> str:
    if isinstance(picture, str | os.PathLike):
        return os.fspath(picture) or "a blank path"
    return str(getattr(picture, "name", None) or f"picture {number}")
