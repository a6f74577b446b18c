"""A folder of text files, each one a row. A file in a subfolder has that folder's name as its label."""

import logging
from collections.abc import Iterator
from pathlib import Path

from numbaformer.data.lines import read_lines
from numbaformer.data.readers.base import FOLDER, Format, Source, suffix
from numbaformer.data.table import Table, tabulate
from numbaformer.errors import InputError

log = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".eml", "")
_SPLITS = {"train", "training", "test", "dev", "val", "valid", "validation"}


def read(source: Source) -> Table:
    return tabulate(source.name, enumerate(_records(Path(source.name), source.encoding), 1))


def text_files(root: Path) -> list[Path]:
    """The `shown_files` of one part of a data set."""
    entries = sorted(root.iterdir())
    splits = [path for path in entries if path.is_dir() and path.name.casefold() in _SPLITS]
    has_own_texts = any(suffix(path) in (".txt", ".md") and path.stem.lower() != "readme" for path in entries)
    if splits and not has_own_texts:
        raise InputError(f"{root} holds the parts of a data set: give one of them, such as {splits[-1]}")
    return shown_files(root)


def shown_files(root: Path) -> list[Path]:
    """Every file that is not hidden, in the order of their paths."""
    files = []
    for entry in sorted(root.iterdir()):  # which may be a link to a folder
        files += sorted(filter(Path.is_file, entry.rglob("*"))) if entry.is_dir() else [entry]
    return [path for path in files if all(map(_is_shown, path.relative_to(root).parts))]


def _records(root: Path, encoding: str | None) -> Iterator[dict[str, str]]:
    files = text_files(root)
    texts = [path for path in files if suffix(path) in _TEXT_SUFFIXES or suffix(path)[1:].isdecimal()]
    if not texts:
        raise InputError(
            f"the folder {root} holds no .txt files. If your data is a table in it, give that file"
        )
    if len(texts) < len(files):
        other = min(set(files).difference(texts))
        log.warning(f"Passed over {len(files) - len(texts):,} file(s) that are not text, such as {other}.")
    for path in texts:
        name = path.relative_to(root)
        label = {"label": name.parts[0]} if name.parts[1:] else {}
        yield {"id": name.as_posix(), "text": "\n".join(read_lines(path, encoding)), **label}


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX")) and name.casefold() not in ("thumbs.db", "desktop.ini")


FORMAT = Format((FOLDER,), read)
