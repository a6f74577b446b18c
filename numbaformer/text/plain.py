"""Plain text, from files or from one column of a table."""

from numbaformer.errors import InputError
from numbaformer.text.columns import select
from numbaformer.text.data import Data, Reading, one_table, paths_of
from numbaformer.text.lines import read_lines
from numbaformer.text.tables import TABLE_SUFFIXES, suffix


def read_plain(data: Data, reading: Reading) -> list[str]:
    """The lines of each file in turn, with the blank ones between them. A table gives a line for each row."""
    paths, lines = paths_of(data), []
    for source in [data] if paths is None else paths:
        if paths is None or reading.columns is not None or suffix(str(source)) in TABLE_SUFFIXES:
            lines += [
                text
                for [text] in select(one_table(source, reading), 1, reading.columns, reading.header).values
            ]
        else:
            lines += read_lines(str(source), reading.encoding)[1 if reading.header else 0 :]
        while lines and not lines[-1].strip():
            lines.pop()
    if not lines:
        raise InputError(f"there is no text in {' and '.join(paths or ['the data'])}")
    return lines
