"""The signatures of `train` and `distil` for a type checker and an editor, made of the declared options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ParamSpec, TypeVar

from numbaformer.data.sources import ColumnChoice, Data
from numbaformer.files import FilePath
from numbaformer.pipeline.blueprint import Builder
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.recipes.student_options import StudentOptions
from numbaformer.training.records import Callback
from numbaformer.training.settings import Settings

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Settings):
    """A caller may give these in more forms than the text that `Settings` keeps."""

    from_: FilePath | None = None  # type: ignore[assignment]
    tokenizer: FilePath | None = None  # type: ignore[assignment]
    columns: ColumnChoice | None = None  # type: ignore[assignment]
    labels: FilePath | Sequence[str] | Mapping[str, str] | None = None  # type: ignore[assignment]


@dataclass(frozen=True)
class TrainArguments(TrainingOptions):
    task: str
    data: Data | None = None
    _: KW_ONLY
    out: FilePath
    valid: Data | None = None
    config: FilePath | None = None
    model: Builder | None = None
    resume: bool = False
    overwrite: bool = False
    progress: bool = True
    callback: Callback | None = None


@dataclass(frozen=True)
class DistilArguments(StudentOptions, TrainingOptions):
    teacher: Pipeline | FilePath
    texts: Data
    _: KW_ONLY
    out: FilePath
    valid: Data | None = None
    resume: bool = False
    overwrite: bool = False
    progress: bool = True
    callback: Callback | None = None


def takes(
    arguments: Callable[Arguments, Any],
) -> Callable[[Callable[..., Result]], Callable[Arguments, Result]]:
    """To a type checker, a function that has `**options` takes what this dataclass does."""
    return lambda function: function
