"""Recordings with their texts, from a folder with a `metadata.csv`, a table of paths, or rows in memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numbaformer.data.media import resolve_files
from numbaformer.data.report import LoadReport
from numbaformer.data.roles import Role, Schema, Shape, never
from numbaformer.data.sound import RECORDINGS, Recording
from numbaformer.data.sources import Data, Reading, paths_of
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

_TEXT = Role("text", ("transcript(ion)?", "text|sentence", "label|target|文本|内容"))
_LANGUAGE = Role("language", ("language|lang|locale|语言",), suits=never)


class Clip(NamedTuple):
    path: str  # or a key among the recordings in memory
    text: str
    language: str  # or nothing
    line: int


def _schema(file: Role) -> Schema:
    shapes = [Shape([file, _LANGUAGE, _TEXT]), Shape([file, _TEXT], takes_first=True)]
    return Schema(shapes, "FILE,TEXT or FILE,LANGUAGE,TEXT")


class ClipReader:
    def __init__(self) -> None:
        self._in_memory: dict[str, Any] = {}

    def read(self, data: Data, reading: Reading, report: LoadReport) -> Iterator[Clip]:
        """Rows that have no text are left out."""
        resolved = resolve_files(data, RECORDINGS, _schema, reading, report, objects=self._in_memory)
        [texts, *_] = resolved.binding.columns[_TEXT.name]
        if texts.is_called(_LANGUAGE.called[0]) and not reading.chosen:
            raise InputError(f"{resolved.table.origin} has a column of languages, but none of texts")
        kept = 0
        for row, (path, *language, text) in resolved.rows:
            report.rows += 1
            if text:
                kept += 1
                yield Clip(path, composed(text), "".join(language), row.number)
            else:
                report.left_out["it has no text"].append(row.number)
        if not kept:
            raise InputError(
                f"no recording of {' and '.join(paths_of(data) or ['the data'])} has a text: a folder needs "
                "a metadata.csv, with the columns file_name and transcription"
            )

    def recording(self, clip: Clip) -> Recording:
        return Recording(self._in_memory.get(clip.path, clip.path), clip.path)
