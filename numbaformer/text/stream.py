"""Lines to predict from, as soon as they arrive."""

from collections.abc import Iterator
from io import BufferedReader

from numbaformer.text.lines import lines_in, unpacked

_BLOCK = 1 << 18  # bytes: a few thousand sentences, which is plenty to sort into batches
LONGEST_LINE = 1 << 24  # characters


def stream_lines(source: BufferedReader, name: str, encoding: str | None = None) -> Iterator[list[str]]:
    return lines_in(unpacked(source, name, _BLOCK, eager=True), name, encoding, LONGEST_LINE)
