"""What the tasks whose inputs are files, such as pictures or recordings, have in common."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from numbaformer.data.media import FileError, Media, expanded
from numbaformer.errors import InputError
from numbaformer.tasks.base import Engine, Prediction, Task


class OutFormat(NamedTuple):
    """A kind of file, other than a table, that `predict --out` writes."""

    render: Callable[[Sequence[Prediction]], str]  # from the results, each with its path as `input`
    holds_one: bool = False  # whether it has room for only one file's result, as subtitles have


@runtime_checkable
class EmbedsFiles(Protocol):
    """An embedder that is a `FileTask`."""

    @property
    def media(self) -> Media: ...

    def embed_files(
        self, engine: Engine, paths: Sequence[Any], per_token: bool = False
    ) -> Iterator[Prediction | FileError]:
        """As `predict_files`, with an embedding as each `prediction`."""


@dataclass(frozen=True)
class FileTask(Task):
    """An example is a path, a file's bytes, or an object that the `media` knows.

    A file that cannot be used raises a `FileError` that names it.
    """

    media: ClassVar[Media]
    out_formats: ClassVar[Mapping[str, OutFormat]] = {}  # by their extensions, which prevail over a table's

    def checked(self, examples: Any) -> list[Any]:
        """A folder stands for the files in it."""
        noun = self.media.noun
        is_one = isinstance(examples, str | bytes | os.PathLike) or self.media.is_object(examples)
        if is_one or not hasattr(examples, "__iter__"):
            raise InputError(f"give a list of {noun}s, such as [path], not a {type(examples).__name__}")
        found: list[Any] = []
        for index, example in enumerate(examples):
            if isinstance(example, str | os.PathLike):
                found += expanded([Path(example)], self.media) if os.fspath(example) else [""]
            elif isinstance(example, bytes) or self.media.is_object(example):
                found.append(example)
            else:
                raise InputError(f"{noun} {index + 1} is {example!r:.40}, not a path or a {noun}")
        return found

    def predict_files(
        self,
        engine: Engine,
        paths: Sequence[str],
        lines: Sequence[int],
        briefly: bool = False,
        /,
        **options: Any,
    ) -> Iterator[Prediction | FileError]:
        """For each file in order, as soon as it is known: its result, or why it has none.

        `briefly` is for a caller that needs only the `out_columns`. This takes the files one by one.
        A task whose files share batches has its own.
        """
        for path, line in zip(paths, lines, strict=True):
            try:
                yield from self.predict(engine, [path], [line], **options)
            except FileError as error:
                yield error
