"""Files to text, and text to lines."""

import gzip
import logging
import math
import os
import re
import zlib
from io import BufferedReader
from pathlib import Path
from typing import TypeAlias

from numbaformer.errors import InputError

log = logging.getLogger(__name__)

FilePath: TypeAlias = str | os.PathLike[str]

# What editors and spreadsheets save. Given every code page, the detector picks obscure near misses.
_DETECTED = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251"]
_DETECTED += ["gb18030", "big5", "cp932", "cp949"]


def read_bytes(path: FilePath) -> bytes:
    """A file's contents, unpacked if it is gzipped."""
    with open_file(path) as file:
        return unpack(file.read(), str(path))


def open_file(path: FilePath) -> BufferedReader:
    try:
        return Path(path).open("rb")
    except FileNotFoundError:
        raise InputError(f"there is no file {path}") from None
    except OSError as error:
        cause = "it is a folder" if Path(path).is_dir() else error.strerror
        raise InputError(f"cannot read {path}: {cause}") from None


def unpack(data: bytes, name: str) -> bytes:
    """Undo gzip, if it was applied."""
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from None


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text, without a byte-order mark."""
    try:
        return data.decode(encoding or detect_encoding(data, name)).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"there is no encoding called {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} of {name} is not valid {encoding}: check --encoding") from None


def detect_encoding(data: bytes, name: str) -> str:
    """A guess at anything but a Unicode encoding is reported."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=_DETECTED, threshold=math.inf, preemptive_behaviour=False)
    # The library's own ranking puts Cyrillic above UTF-8 for a line as short as 你好。
    best = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if best is None or data.startswith((b"PK\x03\x04", b"%PDF-")):
        raise InputError(f"{name} does not look like text. If it is, give its --encoding")
    if (nul := str(best).find("\0")) >= 0:
        line = str(best).count("\n", 0, nul) + 1
        raise InputError(f"line {line} of {name} holds a NUL character. If it is text, give its --encoding")
    if not any(charset.startswith(("utf", "ascii")) for charset in best.could_be_from_charset):
        sample = " ".join(re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", str(best)[:100_000])[:4])
        log.warning(
            f"{name} is not UTF-8, and was read as {best.encoding}. "
            f"If these words are misspelled, give --encoding: {sample}"
        )
    return "utf_8" if "utf_8" in best.could_be_from_charset else str(best.encoding)


def split_lines(text: str) -> list[str]:
    """Lines as `wc -l` counts them, so that U+2028, a form feed or a stray CR cannot shift an alignment.

    Only in text with no line feed at all does a carriage return end a line.
    """
    lines = re.split("\r*\n" if "\n" in text else "\r", text)
    return lines if lines[-1] else lines[:-1]


def read_lines(path: FilePath, encoding: str | None = None) -> list[str]:
    """Every line of a text file, blank ones included."""
    return split_lines(decode(read_bytes(path), str(path), encoding))
