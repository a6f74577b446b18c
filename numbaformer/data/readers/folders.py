"""A folder of text files, each one a row. Its subfolders' names are the labels."""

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
    """In order. Beside subfolders, a file such as a README has no label, and is passed over."""
    labels = [path for path in sorted(root.iterdir()) if path.is_dir() and _is_shown(path.name)]
    if splits := [path for path in labels if path.name.casefold() in _SPLITS]:
        raise InputError(f"{root} holds the parts of a data set: give one of them, such as {splits[-1]}")
    files = [path for folder in labels or [root] for path in sorted(folder.rglob("*")) if path.is_file()]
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
