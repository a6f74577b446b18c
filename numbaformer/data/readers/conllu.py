"""CoNLL-U, of Universal Dependencies: a row for each word, with its part of speech as the tag."""

from collections.abc import Iterator

from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, tabulate
from numbaformer.errors import InputError

_COLUMNS = "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"


def read(source: Source) -> Table:
    return tabulate(source.name, _words(source))


def _words(source: Source) -> Iterator[tuple[int, dict[str, str]]]:
    """A token of several words, such as French `du`, is what a text shows, so it takes their place."""
    sentence, token, covered = 1, "", 0
    for number, line in source.lines():
        if not line.strip() or line.startswith("#"):
            sentence, covered = sentence + 1, 0
            continue
        cells = line.strip().split("\t" if "\t" in line else None)
        first, _, last = cells[0].partition("-") if cells else ("", "", "")
        if len(cells) != len(_COLUMNS) or not (first + last).replace(".", "").isdecimal():
            raise InputError(
                f"line {number} of {source.name} is not an id and nine more columns: {line!r:.60}"
            )
        if last:
            token, covered = cells[1], int(float(last))
        elif "." not in first and (token or int(first) > covered):  # an id such as 8.1 is an unspoken word
            record = dict(zip(_COLUMNS, cells, strict=True))
            yield number, {**record, "form": token or cells[1], "sentence_id": str(sentence)}
            token = ""


FORMAT = Format((".conllu",), read)
