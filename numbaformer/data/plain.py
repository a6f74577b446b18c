"""Plain text, from files or from one column of a table."""

from collections.abc import Iterator
from itertools import islice

from numbaformer.data.columns import ANSWERS, PROMPTS, choose
from numbaformer.data.conversations import MESSAGES, IsConversationError
from numbaformer.data.lines import read_lines
from numbaformer.data.readers import is_table
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading, one_table, paths_of
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

LONGEST_IN_A_CORPUS = 1 << 27  # characters; a corpus such as text8 is all one line


def stream_plain(data: Data, reading: Reading, report: LoadReport, answers: bool = True) -> Iterator[str]:
    """The lines of each file in turn, with the blank ones between them. A table gives a line for each row.

    Unless `answers` allows it, a table of prompts and their answers needs its column to be chosen.
    """
    paths = paths_of(data)
    for source in [data] if paths is None else paths:
        if paths is None or reading.columns is not None or is_table(str(source)):
            lines = _cells(source, reading, report, answers)
        else:
            every = read_lines(str(source), reading.encoding, LONGEST_IN_A_CORPUS)
            lines = islice(every, bool(reading.header), None)
        blanks = []  # they count only if text follows them
        for line in lines:
            blanks.append(line)
            if line.strip():
                report.rows += len(blanks)
                yield from map(composed, blanks)
                blanks.clear()
    if not report.rows:
        raise InputError(f"there is no text in {' and '.join(paths or ['the data'])}")


def _cells(source: Data, reading: Reading, report: LoadReport, answers: bool) -> Iterator[str]:
    table = one_table(source, reading)
    choice = choose(table, 1, reading.columns, reading.header)
    report.columns = list(dict.fromkeys(report.columns + choice.used))
    names = {name.casefold(): name for name in choice.names or ()}
    asked, answered = ([names[name] for name in names if name in usual] for usual in (PROMPTS, ANSWERS))
    guessed = reading.columns is None and choice.used[0].casefold() != "text"
    if guessed and not answers and asked and answered:
        raise IsConversationError(
            f"{table.origin} holds prompts and answers ({', '.join(asked + answered)}). Learning to answer "
            "is the task chat: use train chat. To learn them as running text, give "
            f"--columns {'+'.join(asked + answered)}"
        )
    for row, [text] in choice.rows:
        if any(map(MESSAGES.match, row.cells if guessed else [text])):
            raise IsConversationError(
                f"row {row.number} of {table.origin} holds a conversation. Learning to answer is the task "
                "chat: use train chat"
            )
        yield text
