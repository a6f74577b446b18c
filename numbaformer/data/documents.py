"""Whole documents, where other inputs are read a line at a time."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from numbaformer.data.inputs import TEXTS
from numbaformer.data.lines import decoded, read_text, unpacked
from numbaformer.data.readers import is_table
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import resolve
from numbaformer.data.sources import Reading
from numbaformer.data.table import all_rows
from numbaformer.errors import InputError

_MOST_CHARACTERS = 1 << 24


class Document(NamedTuple):
    file: str
    row: int | None  # if the file is a table
    text: str


def read_document(file: Path | None, encoding: str | None) -> str:
    """With its own line ends. With no file, it is the standard input."""
    if file is None or str(file) == "-":
        source: Iterator[str] = decoded(unpacked(sys.stdin.buffer, "the input"), "the input", encoding)  # type: ignore[arg-type]
    else:
        source = read_text(file, encoding)
    blocks, length = [], 0
    for block in source:
        blocks.append(block)
        if (length := length + len(block)) > _MOST_CHARACTERS:
            raise InputError(f"{file or 'the input'} is over the limit of {_MOST_CHARACTERS:,} characters")
    return "".join(blocks)


def read_documents(files: Sequence[Path], reading: Reading) -> Iterator[Document]:
    """Each text file, each one in a folder, or each row of a table. A line ends with a line feed alone."""
    for file in files or [Path("-")]:
        if file.is_dir():
            for row in all_rows(reading.table(file)):
                yield Document(str(file / row.stored["id"]), None, row.stored["text"])
        elif is_table(file) or reading.columns or reading.delimiter:
            for row, [text] in resolve(reading.table(file), TEXTS[1,], reading, LoadReport()).rows:
                yield Document(str(file), row.number, text)
        else:
            yield Document(str(file), None, read_document(file, reading.encoding).replace("\r\n", "\n"))
