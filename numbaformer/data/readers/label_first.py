"""Lines of a label, a space and a text, as SST-2 and TREC are published."""

from numbaformer.data.readers import fasttext
from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, tabulate


def recognises(source: Source) -> bool:
    """First words that recur and that do not look like words, in a file with no other delimiter."""
    lines = source.opening
    firsts = [line.split()[0] for line in lines if " " in line.strip() and "\t" not in line]
    coded = [word for word in firsts if word.lstrip("+-").isdecimal() or ":" in word[1:-1]]
    plain = not any(mark in word for word in coded for mark in ',;|"')
    recur = 1 < len(set(coded)) <= len(coded) / 2
    return len(coded) >= 0.9 * len(lines) and plain and recur and not fasttext.recognises(source)


def read(source: Source) -> Table:
    parts = ((number, line.strip().partition(" ")) for number, line in source.lines())
    return tabulate(
        source.name, ((number, {"text": text, "label": label}) for number, (label, _, text) in parts)
    )


FORMAT = Format((), read, recognises)
