"""Lines from a file or a pipe of any length, a block at a time, and as soon as they arrive."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from io import BufferedReader

from numbaformer.errors import InputError
from numbaformer.text.lines import detect_encoding, split_lines

_BLOCK = 1 << 18  # bytes: a few thousand sentences, which is plenty to sort into batches
LONGEST_LINE = 1 << 24  # characters


def stream_lines(source: BufferedReader, name: str, encoding: str | None = None) -> Iterator[list[str]]:
    """The first block settles the encoding, unless it is given."""
    try:
        yield from _blocks(
            gzip.GzipFile(fileobj=source) if source.peek(2)[:2] == b"\x1f\x8b" else source, name, encoding
        )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from None


def _blocks(source: BufferedReader | gzip.GzipFile, name: str, encoding: str | None) -> Iterator[list[str]]:
    read = source.read if isinstance(source, gzip.GzipFile) else source.read1
    block = read(_BLOCK)
    # The sample must not end inside a character. Wide encodings, which have NULs, are cut to whole units.
    whole = len(block) // 4 * 4 if b"\0" in block else block.rfind(b"\n") + 1 if len(block) >= 4096 else 0
    encoding = encoding or detect_encoding(block[: whole or None], name)
    try:
        decoder = codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise InputError(f"there is no encoding called {encoding!r}") from None
    text, count = "", 0
    while True:
        try:
            text += decoder.decode(block, final=not block)
        except UnicodeError as error:
            line = count + 1 + block.count(b"\n", 0, getattr(error, "start", 0))
            raise InputError(f"line {line} of {name} is not valid {encoding}: give its --encoding") from None
        cut = text.rfind("\n") + 1 if block else len(text)
        if lines := split_lines(text[:cut] if count else text[:cut].removeprefix("\ufeff")):
            yield lines
        text, count = text[cut:], count + len(lines)
        if len(text) > LONGEST_LINE:
            raise InputError(f"line {count + 1} of {name} is over the limit of {LONGEST_LINE:,} characters")
        if not block:
            return
        block = read(_BLOCK)
