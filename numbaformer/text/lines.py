"""A file or a pipe of any length as lines, a block at a time."""

import codecs
import gzip
import logging
import math
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path
from typing import TypeAlias

from numbaformer.errors import InputError

log = logging.getLogger(__name__)

FilePath: TypeAlias = str | os.PathLike[str]

BLOCK = 1 << 20  # bytes
_LARGEST_SAMPLE = 1 << 22

# What editors and spreadsheets save. Given every code page, the detector picks obscure near misses.
_DETECTED = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251"]
_DETECTED += ["gb18030", "big5", "cp932", "cp949"]


def composed(text: str) -> str:
    """The text with each accent joined to its letter (NFC), however it was saved."""
    return unicodedata.normalize("NFC", text)


def open_file(path: FilePath) -> BufferedReader:
    try:
        return Path(path).open("rb")
    except FileNotFoundError:
        raise InputError(f"there is no file {path}") from None
    except OSError as error:
        cause = "it is a folder" if Path(path).is_dir() else error.strerror
        raise InputError(f"cannot read {path}: {cause}") from None


def read_bytes(path: FilePath) -> bytes:
    """A file's contents, unpacked if it is gzipped."""
    with open_file(path) as file:
        return b"".join(unpacked(file, str(path), BLOCK))


def read_lines(path: FilePath, encoding: str | None = None) -> list[str]:
    """Every line of a text file, blank ones included."""
    return list(chain.from_iterable(read_blocks(path, encoding)))


def read_blocks(path: FilePath, encoding: str | None = None) -> Iterator[list[str]]:
    """The same lines, about a megabyte at a time."""
    with open_file(path) as file:
        yield from lines_in(unpacked(file, str(path), BLOCK), str(path), encoding)


def unpacked(source: BufferedReader, name: str, size: int, eager: bool = False) -> Iterator[bytes]:
    """The bytes, with any gzip undone. If `eager`, what has arrived is given without waiting for more."""
    read = source.read1 if eager else source.read
    try:
        if source.peek(2)[:2] == b"\x1f\x8b":
            read = gzip.GzipFile(fileobj=source).read
        while block := read(size):
            yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from None


def lines_in(
    blocks: Iterator[bytes], name: str, encoding: str | None = None, longest: float = math.inf
) -> Iterator[list[str]]:
    """Lines as `wc -l` counts them, so that U+2028, a form feed or a stray CR cannot shift an alignment.

    Only in text with no line feed at all does a carriage return end a line. Unless the encoding is given,
    the first block that is not plain ASCII settles it.
    """
    decoder, guessed, text, count = _decoder(encoding) if encoding else None, not encoding, "", 0
    for block in chain(blocks, [b""]):
        if decoder is None and (not block.isascii() or b"\0" in block):
            block, sample = _sample(block, blocks)
            decoder = _decoder(encoding := _detect_encoding(sample, name))
        try:
            added = decoder.decode(block, final=not block) if decoder else block.decode()
        except UnicodeError as error:
            line = count + 1 + block.count(b"\n", 0, getattr(error, "start", 0))
            raise InputError(f"line {line} of {name} is not valid {encoding}: give its --encoding") from None
        if guessed and "\0" in added:
            line = count + 1 + added.count("\n", 0, added.index("\0"))
            raise InputError(
                f"line {line} of {name} holds a NUL character. If it is text, give its --encoding"
            )
        text += added if text or count else added.removeprefix("\ufeff")
        if text and not block:
            text = (text if count else text.removesuffix("\r").replace("\r", "\n")) + "\n"
        *lines, text = text.split("\n")
        if lines:
            yield [line.rstrip("\r") for line in lines]
        count += len(lines)
        if len(text) > longest:
            raise InputError(f"line {count + 1} of {name} is over the limit of {longest:,} characters")


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # which refuses codecs that are not for text, too
        return codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise InputError(f"there is no encoding called {encoding!r}") from None


def _sample(block: bytes, blocks: Iterator[bytes]) -> tuple[bytes, bytes]:
    """The block, with any more that had to be read, and a part of it that ends with a whole character."""
    if b"\0" in block or block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # a wide encoding
        return block, block[: len(block) // 4 * 4 if len(block) >= 4096 else None]
    while (lines := block[: block.rfind(b"\n") + 1]).isascii():
        if len(block) > _LARGEST_SAMPLE:  # one endless line: cut it before a byte that may begin a character
            return block, block.rstrip(bytes(range(0x80, 0xC0)))[:-1]
        if not (more := next(blocks, b"")):
            return block, block
        block += more
    return block, lines


def _detect_encoding(data: bytes, name: str) -> str:
    """A guess at anything but a Unicode encoding is reported."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=_DETECTED, threshold=math.inf, preemptive_behaviour=False)
    # The library's own ranking puts Cyrillic above UTF-8 for a line as short as 你好。
    best = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if best is None or data.startswith((b"PK\x03\x04", b"%PDF-")):
        raise InputError(f"{name} does not look like text. If it is, give its --encoding")
    if not any(charset.startswith(("utf", "ascii")) for charset in best.could_be_from_charset):
        found = re.finditer(r"\w{0,12}[^\x00-\x7f]\w{0,12}", str(best))
        log.warning(
            f"{name} is not UTF-8, and was read as {best.encoding}. If these words are misspelled, "
            f"give --encoding: {' '.join(word[0] for word in islice(found, 4))}"
        )
    return "utf_8" if "utf_8" in best.could_be_from_charset else str(best.encoding)
