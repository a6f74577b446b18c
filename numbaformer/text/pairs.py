"""Sentence pairs, from two line-aligned files, one table or rows in memory."""

from typing import NamedTuple

from numbaformer.errors import InputError
from numbaformer.text.columns import select
from numbaformer.text.data import Data, Reading, one_table, paths_of
from numbaformer.text.lines import read_lines
from numbaformer.text.tables import TABLE_SUFFIXES, suffix


class Pair(NamedTuple):
    source: str
    target: str
    line: int  # counted from 1


def read_pairs(data: Data, reading: Reading) -> list[Pair]:
    """Every pair that has text on either side, without the white space round it."""
    paths = paths_of(data)
    if paths is not None and len(paths) > 2:
        raise InputError(f"give two line-aligned files or one table, not {len(paths)} files")
    if paths is not None and len(paths) == 2:
        pairs = _read_aligned(paths, reading)
    else:
        _, rows, values = select(one_table(data, reading), 2, reading.columns, reading.header)
        pairs = [Pair(cells[0], cells[1], row.number) for row, cells in zip(rows, values, strict=True)]
    pairs = [pair for pair in pairs if pair.source or pair.target]
    if not pairs:
        raise InputError(f"there are no sentence pairs in {' and '.join(paths or ['the data'])}")
    return pairs


def _read_aligned(paths: list[str], reading: Reading) -> list[Pair]:
    if reading.columns is not None:
        raise InputError("--columns applies to one table, not to two line-aligned files")
    if all(suffix(path) in TABLE_SUFFIXES for path in paths):
        raise InputError(
            f"{paths[0]} and {paths[1]} are named as tables: give one table, and any validation data after "
            "--valid. If they are line-aligned text, name them .txt"
        )
    sources, targets = ([line.strip() for line in read_lines(path, reading.encoding)] for path in paths)
    shorter = min(len(sources), len(targets))
    if any(sources[shorter:]) or any(targets[shorter:]):
        raise InputError(
            f"{paths[0]} has {len(sources)} lines but {paths[1]} has {len(targets)}: "
            "each line of one must translate the same line of the other"
        )
    pairs = [Pair(sources[i], targets[i], i + 1) for i in range(shorter)]
    return pairs[1:] if reading.header else pairs
