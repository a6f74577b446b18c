"""A file or a pipe of any length as text and as lines, a block at a time."""

import codecs
import gzip
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path

from numbaformer.errors import InputError
from numbaformer.files import FilePath

log = logging.getLogger(__name__)

BLOCK = 1 << 18  # bytes: a few thousand sentences, which is plenty to sort into batches
LONGEST_LINE = 1 << 24  # characters

_SURE = 0.1  # of the detector's confidence. Below it are its guesses from a word or two, which may be wrong


def open_file(path: FilePath) -> BufferedReader:
    try:
        return Path(path).open("rb")
    except FileNotFoundError:
        raise InputError(f"there is no file {path}") from None
    except OSError as error:
        cause = "it is a folder" if Path(path).is_dir() else error.strerror
        raise InputError(f"cannot read {path}: {cause}") from None


def read_lines(path: FilePath, encoding: str | None = None, longest: int = LONGEST_LINE) -> Iterator[str]:
    """Every line of a text file, blank ones included."""
    return chain.from_iterable(lines_in(read_text(path, encoding), str(path), longest))


def read_text(path: FilePath, encoding: str | None = None) -> Iterator[str]:
    with open_file(path) as file:
        yield from decoded(unpacked(file, str(path)), str(path), encoding)


def stream_lines(source: BufferedReader, name: str, encoding: str | None = None) -> Iterator[list[str]]:
    """Lines as soon as they arrive."""
    return lines_in(decoded(unpacked(source, name, eager=True), name, encoding), name)


def unpacked(source: BufferedReader, name: str, eager: bool = False) -> Iterator[bytes]:
    """The bytes, with any gzip undone, in blocks that end with a line if they can."""
    try:
        packed = source.peek(2)[:2] == b"\x1f\x8b"
        file = gzip.GzipFile(fileobj=source) if packed else source
        read = file.read1 if eager and not packed else file.read
        while block := read(BLOCK):
            yield block if block.endswith(b"\n") else block + file.readline(BLOCK)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from None


def decoded(blocks: Iterable[bytes], name: str, encoding: str | None = None) -> Iterator[str]:
    """Unless the encoding is given, the first block that is not plain ASCII settles it."""
    decoder, line, started, is_given = _decoder(encoding) if encoding else None, 1, False, bool(encoding)
    for block in chain(blocks, [b""]):
        if decoder is None and (not block.isascii() or b"\0" in block):
            decoder = _decoder(encoding := _detect(block, name))
        try:
            text = decoder.decode(block, final=not block) if decoder else block.decode()
        except UnicodeError as error:
            line += block.count(b"\n", 0, getattr(error, "start", 0))
            raise InputError(
                f"line {line} of {name} is not valid {encoding}. If the file is not damaged, give its "
                "--encoding, such as cp1252 (Western European) or gb18030 (Chinese)"
            ) from None
        if "\0" in text and not is_given:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"line {line} of {name} holds a NUL character. If it is text, give its --encoding"
            )
        yield text if started else text.removeprefix("\ufeff")
        line, started = line + text.count("\n"), started or bool(text)


def lines_in(texts: Iterable[str], name: str, longest: int = LONGEST_LINE) -> Iterator[list[str]]:
    """Lines as `wc -l` counts them, so that U+2028, a form feed or a stray CR cannot shift an alignment.

    Only in text with no line feed at all does a carriage return end a line.
    """
    unfinished, length, count = list[str](), 0, 0
    for text in texts:
        first, *lines = text.split("\n")
        unfinished.append(first)
        if (length := length + len(first)) > longest:
            raise InputError(f"line {count + 1} of {name} is over the limit of {longest:,} characters")
        if lines:
            lines.insert(0, "".join(unfinished))
            unfinished = [lines.pop()]
            length, count = len(unfinished[0]), count + len(lines)
            yield [line.rstrip("\r") for line in lines]
    if last := "".join(unfinished):
        yield [last.rstrip("\r")] if count else last.removesuffix("\r").split("\r")


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # which refuses codecs that are not for text, too
        return codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise InputError(f"there is no encoding called {encoding!r}") from None


def _detect(block: bytes, name: str) -> str:
    """When in doubt, UTF-8, whose decoder then names the first line that is not."""
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(block, encoding_era=era, prefer_superset=True, max_bytes=len(block))
    if (encoding := found["encoding"] or ("UTF-8" if block.isascii() else None)) is None:
        raise InputError(f"{name} does not look like text. If it is, give its --encoding")
    if encoding.lower().startswith("utf"):
        return encoding
    # The detector takes UTF-8 with one damaged character for a code page.
    foreign = re.findall(r"[^\0-\x7f]", block.decode(errors="replace"))
    if found["confidence"] < _SURE or 2 * foreign.count("\ufffd") < len(foreign):
        return "UTF-8"
    words = re.finditer(r"\w{0,12}[^\0-\x7f]\w{0,12}", block.decode(encoding, "ignore"))
    log.warning(
        f"{name} is not UTF-8, and was read as {encoding}. If these words are misspelled, "
        f"give --encoding: {' '.join(word[0] for word in islice(words, 4))}"
    )
    return encoding
