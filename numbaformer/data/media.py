"""Inputs that are files, such as pictures or recordings: in folders, or named in a table's column."""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.data.columns import Column, columns_of
from numbaformer.data.inputs import Inputs
from numbaformer.data.lines import open_file, stream_lines, unpacked
from numbaformer.data.readers import is_table
from numbaformer.data.readers.base import suffix
from numbaformer.data.readers.folders import shown_files, text_files
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import Resolved, resolve
from numbaformer.data.roles import Role, Schema, Shape, as_text, never
from numbaformer.data.sources import Data, Reading, paths_of, rows_of
from numbaformer.data.table import Cell, Row, Table, all_rows, cell_text, tabulate
from numbaformer.errors import InputError

log = logging.getLogger(__name__)

_METADATA = "metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet"
_PATH = "(file )?(path|name)|file(name|path)?|路径|文件名?"
_CELLS_TRIED = 20  # of a column, to see whether it names files
_OPENING, _SMALL_TABLE = 1 << 16, 1 << 22  # bytes
_IN_MEMORY = "(in memory)"
_UNDECODED = re.compile("[\udc80-\udcff]")  # how Python holds a byte of a name that it cannot decode


class FileError(InputError):
    """One file is missing, damaged or too large. A run over many names it, and goes on."""


class Media(NamedTuple):
    """A kind of file that a task reads."""

    noun: str  # for one of them, such as "picture"
    suffixes: tuple[str, ...]  # in lower case, with their dots
    called: str  # a pattern for the name of a column of them
    subfolders: tuple[str, ...] = ()  # beside a table, where a bare name is looked for too
    is_object: Callable[[Any], bool] = lambda _: False  # whether a caller's cell is one, already in memory

    def files_in(self, folder: Path) -> list[Path]:
        """At any depth, in the order of their paths. Hidden files are passed over."""
        return self.among(shown_files(folder), folder)

    def among(self, files: list[Path], folder: Path) -> list[Path]:
        """Those of a folder's files that are of this kind."""
        own = [path for path in files if path.suffix.lower() in self.suffixes]
        if not own:
            raise InputError(f"the folder {folder} holds no {self.noun}s ({', '.join(self.suffixes[:5])}, …)")
        if others := sorted(path for path in set(files).difference(own) if path.name not in _METADATA):
            log.warning(
                f"Passed over {len(others):,} file(s) that are not {self.noun}s, such as {others[0]}."
            )
        return own

    def locate(self, name: str, base: Path) -> str:
        """The file that a table's cell names: beside the table, or else from the current folder.

        The name may lack its extension, or have Windows' slashes. If there is no such file, the result is
        where it should be.
        """
        if name.startswith((_IN_MEMORY, "http://", "https://")) or not name:
            return name
        if not os.path.isfile(base / name):
            name = name.replace("\\", "/")
        folders = [base, *(base / each for each in self.subfolders), Path()]
        endings = [""] if Path(name).suffix.lower() in self.suffixes else ["", *self.suffixes]
        for ending in endings:
            for folder in folders:
                if os.path.isfile(path := folder / (name + ending)):
                    return str(path)
        return str(base / name)

    def is_named_by(self, cell: str, base: Path) -> bool:
        has_suffix = cell.lower().endswith(self.suffixes)
        return has_suffix or cell.startswith(_IN_MEMORY) or os.path.isfile(self.locate(cell, base))

    def role(self, base: Path) -> Role:
        """Of the column that names the files, for a table in the folder `base`. It reads a cell as a path."""

        def holds_paths(column: Column) -> bool:
            cells = column.texts[:_CELLS_TRIED]
            return 2 * sum(self.is_named_by(cell, base) for cell in cells) > len(cells)

        def find(columns: list[Column]) -> list[Column]:
            return list(filter(holds_paths, columns))

        def read(cell: Cell) -> str:
            return self.locate(as_text(cell), base)

        return Role("file", (f"({self.called})( ({_PATH}))?", _PATH), read, find, never)


def resolve_files(
    data: Data,
    media: Media,
    schema_for: Callable[[Role], Schema],
    reading: Reading,
    report: LoadReport,
    labels: Collection[str] = (),
    objects: dict[str, Any] | None = None,
) -> Resolved:
    """`resolve`, for a schema that is made from the role of the column of files.

    A folder is read through its `metadata.csv`. Without one it is a table of `file` and `label`, where a
    label is a subfolder's name. Among rows in memory, a cell that is no path but the thing itself goes into
    `objects`, and its key there stands for its path.
    """
    table, base = _table(data, media, reading, {} if objects is None else objects)
    if reading.header is None and not table.names:  # a header is the row above the first that names a file
        tops = [
            any(media.is_named_by(cell_text(c).strip(), base) for c in row.cells) for row in table.rows[:2]
        ]
        if any(tops):
            reading = replace(reading, header=not tops[0])
    return resolve(table, schema_for(media.role(base)), reading, report, labels)


def names_files(data: Data, media: Media, reading: Reading) -> bool:
    """Whether the data is of such files, and not of texts. It uses up no pipe and no iterator.

    A table is if a column names files that exist, and no other that would be read holds sentences.
    """
    paths, base = paths_of(data), Path()
    if paths is None:
        listed = rows_of(data) if isinstance(data, Sized) or hasattr(data, "columns") else ()
        rows = [row for row in islice(listed, _CELLS_TRIED) if isinstance(row, Mapping | list | tuple)]
        cells = (cell for row in rows for cell in (row.values() if isinstance(row, Mapping) else row))
        if any(media.is_object(cell) for cell in cells):
            return True
        table = tabulate("the data", enumerate(rows, 1))
    elif len(paths) == 1 and os.path.isdir(paths[0]):
        suffixes = [path.suffix.lower() for path in shown_files(Path(paths[0]))]
        return sum(each in media.suffixes for each in suffixes) > sum(
            each in (".txt", ".md") for each in suffixes
        )
    elif len(paths) == 1 and _may_name_files(Path(paths[0]), media):
        table, base = reading.table(paths[0]), Path(paths[0]).parent
    else:
        return False
    return bool(table.rows) and _is_table_of_files(table, media, base, reading)


def _is_table_of_files(table: Table, media: Media, base: Path, reading: Reading) -> bool:
    def exists(cell: str) -> bool:
        return cell.lower().endswith(media.suffixes) and os.path.isfile(media.locate(cell, base))

    columns = columns_of(table._replace(rows=table.rows[:_CELLS_TRIED]))
    of_files = [column for column in columns if any(map(exists, column.texts))]
    if reading.chosen:
        [first, *_] = reading.chosen[0]
        titles = {
            (each.name, str(each.number), *each.texts[:1]) for each in of_files
        }  # a header may be a cell
        return any(first.casefold() in map(str.casefold, each) for each in titles)
    others = [column for column in columns if column.filled and column not in of_files]
    return bool(of_files) and not any(each.holds_sentences and not each.could_be_labels for each in others)


def _may_name_files(path: Path, media: Media) -> bool:
    """A look that costs far less than reading a table of texts twice."""
    if not path.is_file() or not is_table(path):
        return False
    if suffix(path) in (".xlsx", ".parquet"):
        return path.stat().st_size <= _SMALL_TABLE
    with open_file(path) as file:
        opening = next(unpacked(file, str(path)), b"")[:_OPENING].replace(b"\0", b"").lower()
    return any(each.encode() in opening for each in media.suffixes)


def stamps(path: Path, media: Media, reading: Reading) -> str:
    """A digest that changes when a file that this table names does."""
    digest = hashlib.sha256()
    for row in all_rows(reading.table(path)):
        for cell in row.cells:
            if isinstance(cell, str) and cell.strip().lower().endswith(media.suffixes):
                with suppress(OSError, ValueError):
                    found = os.stat(media.locate(cell.strip(), path.parent))
                    digest.update(f"{row.number} {found.st_size} {found.st_mtime_ns} ".encode())
    return digest.hexdigest()


def read_files(arguments: Sequence[Path], media: Media, reading: Reading) -> Inputs:
    """The paths that `predict` is given: files and folders; or one table, or lines, that name files."""
    if not arguments or [str(each) for each in arguments] == ["-"]:
        return _as_inputs(_listed(None, media, reading))
    [first, *others] = arguments
    if not others and not first.is_dir() and (is_table(first) or reading.columns):
        return _from_table(first, media, reading)
    if not others and suffix(first) == ".txt":
        return _as_inputs(_listed(first, media, reading))
    for path in arguments:
        if not path.exists():
            raise InputError(f"there is no file {path}")
    return _as_inputs(expanded(arguments, media))


def expanded(paths: Iterable[Path], media: Media) -> list[str]:
    """Each folder gives way to the files in it."""
    return [str(file) for path in paths for file in (media.files_in(path) if path.is_dir() else [path])]


def _as_inputs(paths: list[str]) -> Inputs:
    return Inputs(["file"], [Row(number, [path]) for number, path in enumerate(paths, 1)], paths)


def _listed(file: Path | None, media: Media, reading: Reading) -> list[str]:
    """One path a line, as `find` prints them."""
    if file is None and sys.stdin.isatty():
        raise InputError(f"this model reads {media.noun}s: give their files, or a folder of them")
    base = Path() if file is None else file.parent
    source: Any = nullcontext(sys.stdin.buffer) if file is None else open_file(file)
    with source as opened:
        blocks = stream_lines(opened, str(file or "the input"), reading.encoding)
        return [media.locate(line.strip(), base) for lines in blocks for line in lines if line.strip()]


def _from_table(file: Path, media: Media, reading: Reading) -> Inputs:
    def schema_for(role: Role) -> Schema:
        return Schema([Shape([role], takes_first=True)], "FILE")

    resolved = resolve_files(file, media, schema_for, reading, LoadReport())
    rows = list(resolved.rows)
    return Inputs(resolved.table.names, [row for row, _ in rows], [path for _, [path] in rows])


def _table(data: Data, media: Media, reading: Reading, objects: dict[str, Any]) -> tuple[Table, Path]:
    """The table, and the folder from which its paths start."""
    paths = paths_of(data)
    if paths is None:
        rows = (_without_objects(row, media, objects) for row in rows_of(data))
        return tabulate("the data", enumerate(rows, 1)), Path()
    if len(paths) > 1:
        raise InputError(f"give one folder or one table, not {len(paths)} files")
    path = Path(paths[0])
    if not path.is_dir():
        return reading.table(path), path.parent
    for name in _METADATA:
        if (path / name).is_file():
            return reading.table(path / name), path
    records = []
    for file in media.among(text_files(path), path):
        within = file.relative_to(path)
        if _UNDECODED.search(str(within)):
            raise InputError(
                f"the name of {str(file)!a} is not UTF-8: rename it, or unzip it in its encoding"
            )
        records.append({"file": within.as_posix(), "label": within.parts[0] if within.parts[1:] else ""})
    return tabulate(str(path), enumerate(records, 1)), path


def _without_objects(row: Any, media: Media, objects: dict[str, Any]) -> Any:
    def cell(value: Any) -> Any:
        if not media.is_object(value):
            return value
        key = f"{_IN_MEMORY} {media.noun} {len(objects) + 1}"
        objects[key] = value
        return key

    if isinstance(row, Mapping):
        return {name: cell(value) for name, value in row.items()}
    return list(map(cell, row)) if isinstance(row, list | tuple) else row
