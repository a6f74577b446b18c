"""The interface between a file and the reader of its format."""

import io
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

from numbaformer.data.lines import lines_in, open_file, read_text, unpacked
from numbaformer.data.table import Table
from numbaformer.errors import InputError
from numbaformer.files import FilePath

FOLDER = "/"  # stands for a folder among extensions
LARGEST_WHOLE = 1 << 28  # bytes or characters, of a file that cannot be read as a stream

_OPENING = 20_000  # characters


def suffix(path: FilePath) -> str:
    """A file's extension in lower case, looking through `.gz`."""
    return FOLDER if os.path.isdir(path) else Path(Path(path).name.lower().removesuffix(".gz")).suffix


class Source:
    """A file that is read once, so that it may be a pipe. Looking at its `opening` uses none of it up."""

    def __init__(self, path: FilePath, encoding: str | None, delimiter: str | None) -> None:
        self.delimiter = "\t" if delimiter in (r"\t", "tab") else delimiter
        if self.delimiter and (len(self.delimiter) > 1 or self.delimiter in '"\r\n'):
            raise InputError(rf"--delimiter must be one character, or \t for a tab, not {delimiter!r}")
        self.name, self.suffix, self.encoding = os.fspath(path), suffix(path), encoding
        self._text: Iterator[str] = read_text(path, encoding)

    @cached_property
    def opening(self) -> list[str]:
        """The first lines that are not blank. The last may be cut short."""
        text = ""
        while len(text) < _OPENING and (block := next(self._text, None)) is not None:
            text += block
        self._text = chain([text], self._text)
        return [line for lines in lines_in([text[:_OPENING]], self.name) for line in lines if line.strip()]

    def text(self) -> Iterator[str]:
        return self._text

    def blocks(self) -> Iterator[list[str]]:
        """The lines, a few thousand at a time."""
        return lines_in(self._text, self.name)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number."""
        return enumerate(chain.from_iterable(self.blocks()), 1)

    def binary(self) -> IO[bytes]:
        """The bytes, in a file that can seek."""
        file = open_file(self.name)
        if file.seekable() and not self.name.lower().endswith(".gz"):
            return file
        whole = io.BytesIO()
        with file:
            for block in unpacked(file, self.name):
                whole.write(block)
                self.check_whole(whole.tell(), "unpack it to a file")
        whole.seek(0)
        return whole

    def check_whole(self, size: int, advice: str) -> None:
        if size > LARGEST_WHOLE:
            limit = f"{LARGEST_WHOLE >> 20} MB"
            raise InputError(f"{self.name} must be read whole, and is over the limit of {limit}: {advice}")


class Format(NamedTuple):
    """A file is in this format if it has one of the `suffixes`, or none that any format has, and if
    `recognises` agrees. With no `recognises`, only the suffix counts.
    """

    suffixes: tuple[str, ...]
    read: Callable[[Source], Table]
    recognises: Callable[[Source], bool] | None = None
