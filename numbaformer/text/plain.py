"""Plain text, from files or from one column of a table."""

from collections.abc import Iterator
from itertools import chain, islice

from numbaformer.errors import InputError
from numbaformer.text.account import Account
from numbaformer.text.columns import choose
from numbaformer.text.data import Data, Reading, one_table, paths_of
from numbaformer.text.lines import read_blocks
from numbaformer.text.tables import TABLE_SUFFIXES, suffix


def stream_plain(data: Data, reading: Reading, account: Account) -> Iterator[str]:
    """The lines of each file in turn, with the blank ones between them. A table gives a line for each row."""
    paths = paths_of(data)
    for source in [data] if paths is None else paths:
        if paths is None or reading.columns is not None or suffix(str(source)) in TABLE_SUFFIXES:
            lines = _cells(source, reading, account)
        else:
            every = chain.from_iterable(read_blocks(str(source), reading.encoding))
            lines = islice(every, bool(reading.header), None)
        waiting = []  # blank lines count only if text follows them
        for line in lines:
            waiting.append(line)
            if line.strip():
                account.rows += len(waiting)
                yield from map(reading.spelled, waiting)
                waiting.clear()
    if not account.rows:
        raise InputError(f"there is no text in {' and '.join(paths or ['the data'])}")


def _cells(source: Data, reading: Reading, account: Account) -> Iterator[str]:
    choice = choose(one_table(source, reading), 1, reading.columns, reading.header)
    account.columns = list(dict.fromkeys(account.columns + choice.used))
    return (text for _, [text] in choice.rows)
