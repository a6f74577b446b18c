"""Every reader, on its file as people save it."""

import csv
import gzip
import io
import json
import unicodedata

import pytest
from openpyxl import Workbook, load_workbook

from numbaformer import InputError
from numbaformer.data import lines, table
from numbaformer.data.inputs import TEXTS, read_inputs
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.data.table import Row
from numbaformer.data.writers import write_table
from numbaformer.tasks.schemas.labelled import read_labelled
from numbaformer.tasks.schemas.plain import stream_plain
from numbaformer.text.unicode import composed
from numbaformer.text.words import WordRule, word_spans
from tests.data.test_conll import words_and_tags
from tests.data.test_pairs import read_pairs

WESTERN = [
    ("Ein Mädchen läuft über die Straße", "schön"),
    ("Das Café ist geöffnet", "übel"),
    ("Wir mögen [red]es[/red] für $x$", "schön"),
    ("=Zwei Männer </s> sitzen", "übel"),
]
GERMAN = [  # enough for its code page to be told
    (f"{who} {does} {where}", "schön" if len(does) % 2 else "übel")
    for who in ("Ein Mädchen", "Der Mann mit dem grünen Hut", "Eine ältere Frau", "Ein großer Hund")
    for does in ("läuft schnell", "wartet am Morgen", "geht mit einem Kind")
    for where in ("über die Straße", "vor dem Gebäude", "in der Nähe des Hauses", "auf einer Brücke")
]
CHINESE = [
    ("我们今天去公司工作", "很好"),
    ("这家酒店的房间太小了", "不好"),
    ("他们喜欢在家里喝茶", "很好"),
    ("服务员的态度非常差", "不好"),
]


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def delimited(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def workbook(rows):
    book, data = Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for cell in book.active["A"]:
        cell.data_type = cell.data_type.replace("f", "s")  # text, not a formula
    book.save(data)
    return data.getvalue()


def firsts(rows):
    return [text for text, _ in rows]


def one_a_line(rows):
    return "".join(f"{text}\n" for text, _ in rows)


def predicted(path, columns=None):
    """The command shows texts as they were typed; a task composes them."""
    found = read_inputs(path, TEXTS[1,], Reading(columns), whole=False)
    return [composed(text) for block in found for text in block.texts]


# How each reader's clean file is written, how it is read, and what that should give.
TABLE_READERS = {
    "pairs": (delimited, lambda path: [pair[:2] for pair in read_pairs(path, Reading())], list),
    "labelled": (
        delimited,
        lambda path: [(*r[0], r[1]) for r in read_labelled(path, Reading(), LoadReport())],
        list,
    ),
    "column": (delimited, lambda path: list(stream_plain(path, Reading("1"), LoadReport())), firsts),
    "predict table": (delimited, lambda path: predicted(path, "1"), firsts),
}
LINE_READERS = {
    "aligned": (one_a_line, lambda path: [p[1] for p in read_pairs([path, path], Reading())], firsts),
    "plain": (one_a_line, lambda path: list(stream_plain(path, Reading(), LoadReport())), firsts),
    "predict": (one_a_line, predicted, firsts),
    "conll": (
        lambda rows: "".join(f"{text}\tB-{label}\n" for text, label in rows),
        lambda path: [(word, tag[2:]) for word, tag in zip(*words_and_tags(path)[0], strict=True)],
        list,
    ),
}
READERS = TABLE_READERS | LINE_READERS
SAVED = {
    "utf-8": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "excel's utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gbk": lambda text: text.encode("gbk"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "decomposed": lambda text: decomposed(text).encode(),
}


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="data.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return saved


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("reader", READERS)
def test_the_bytes_may_be_saved_in_any_usual_way(reader, way, saved):
    (write, read, expected), rows = (
        READERS[reader],
        {"gbk": CHINESE * 10, "windows-1252": GERMAN}.get(way, WESTERN),
    )
    assert read(saved(SAVED[way](write(rows)))) == expected(rows)


ROWS = [*WESTERN, ('"Ja," sagt er; gut', "schön")]
HEADED = [("text", "target"), *ROWS]
LAYOUTS = {
    "book.xlsx": workbook([("My data",), (), *HEADED]),
    "commas.csv": delimited(HEADED),
    "semicolons.csv": delimited(HEADED, ";"),
    "tabs.csv": delimited(HEADED, "\t"),
    "all-quoted.tsv": delimited(HEADED, "\t", quoting=csv.QUOTE_ALL),
    "unquoted.tsv": "".join(f"{text}\t{label}\n" for text, label in HEADED),
    "no-header.csv": delimited(ROWS),
    "title.csv": "My data\n\n" + delimited(HEADED),
    "title-with-a-comma.csv": "My data, May\n" + delimited(HEADED),
    "spaced-header.csv": delimited([(" TEXT ", " Target"), *ROWS]),
    "gaps.csv": delimited([each for row in HEADED for each in ((*row, "", ""), (), ("",) * 4)]),
    "stray-spaces.csv": delimited([HEADED[0], *((text, f" {label}\u00a0") for text, label in ROWS)]),
    "escaped.jsonl": "".join(json.dumps({"text": decomposed(t), "target": b}) + "\n" for t, b in ROWS),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("reader", TABLE_READERS)
def test_a_table_may_be_laid_out_in_any_usual_way(reader, name, saved):
    _, read, expected = TABLE_READERS[reader]
    assert read(saved(LAYOUTS[name], name)) == expected(ROWS)


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("reader", TABLE_READERS)
def test_quoted_line_breaks_hold_in_a_table_that_is_read_in_blocks(reader, delimiter, saved, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK", 211)
    monkeypatch.setattr(table, "_HEAD", 8)
    rows = [(f'Row {i}\n"of" {"this " * (i % 7)}\ntable', "ab"[i % 2]) for i in range(60)]
    _, read, expected = TABLE_READERS[reader]
    text = delimited([HEADED[0], *rows[:30], HEADED[0], *rows[30:]], delimiter)
    assert read(saved(text.replace("\n", "\r\n"), "t.csv" if delimiter == "," else "t.tsv")) == expected(rows)


@pytest.mark.parametrize(
    "rows",
    [
        [('"Go on', "a"), ('and on."', "b")],
        [('"Go."', "a"), *[("And so on", "b")] * 40, ('"No," he said', "a")],
    ],
)
def test_quotation_marks_in_unquoted_tsv_neither_join_rows_nor_vanish(rows, saved, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK", 64)
    path = saved("".join(f"{text}\t{label}\n" for text, label in rows), "t.tsv")
    assert TABLE_READERS["pairs"][1](path) == rows


@pytest.mark.parametrize("mark", "\u2028\x85\x0c\r")
@pytest.mark.parametrize("reader", LINE_READERS)
def test_no_mark_inside_a_line_ends_it_even_in_the_last(reader, mark, saved):
    write, read, expected = LINE_READERS[reader]
    rows = [(f"one{mark}two", "a"), ("three", "b"), (f"four{mark}five", "a")]
    assert read(saved(write(rows)[:-1])) == expected(rows)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("reader", LINE_READERS)
def test_the_first_accent_may_come_after_many_blocks(reader, encoding, saved, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK", 4096)
    (write, read, expected), rows = (
        LINE_READERS[reader],
        [("a line with nothing but plain ASCII letters in it", "a")] * 1000 + GERMAN,
    )
    assert read(saved(write(rows).encode(encoding))) == expected(rows)


@pytest.mark.parametrize(
    ("top", "columns"),
    [(decomposed("Résumé,Été"), "résumé,été"), ("My  Text,Été", decomposed("my text,Été"))],
)
def test_a_column_is_found_whatever_its_accents_case_and_spaces(top, columns, saved):
    assert read_pairs(saved(f"{top}\na,b\n", "t.csv"), Reading(columns)) == [("a", "b", 2)]


def test_a_decomposed_language_name_is_a_header(saved):
    assert read_pairs(saved(decomposed("Français,Español\na,b\n"), "t.csv"), Reading()) == [("a", "b", 2)]


def test_a_comma_in_a_table_of_one_column_loses_no_row_above_it(saved):
    with pytest.raises(InputError, match=r"row 2 .* not quoted"):
        predicted(saved("Hello\nGood, thanks\nBye\nSoon\n", "t.csv"), "1")


def test_a_cell_may_hold_a_long_document(saved):
    assert predicted(saved(f'text\tid\n"{"x" * 140_000}"\t1\n', "t.tsv"), "text") == ["x" * 140_000]


def test_tagged_words_may_be_in_a_workbook(saved):
    path = saved(workbook([("word", "tag"), ("#a", "O"), (1815, "B-year"), (), ("Ada", "B-per")]), "t.xlsx")
    assert words_and_tags(path) == [(["#a", "1815"], ["O", "B-year"]), (["Ada"], ["B-per"])]


def test_decomposed_text_has_the_same_words_at_its_own_places():
    text = "Zoë's café ≠ がっこう 한국 l'śa."
    other = decomposed(text)
    words = WordRule().pattern()
    assert [other[a:b] for a, b in word_spans(other, words)] == [
        decomposed(text[a:b]) for a, b in word_spans(text, words)
    ]


def test_no_cell_of_a_written_table_is_a_formula(tmp_path, caplog):
    cells = ["=1+1", "+SUM(A1)", "-1", "@ada :(", "#N/A"]
    for name in ("t.xlsx", "t.csv"):
        write_table(tmp_path / name, ["=name"], [Row(1, [cell]) for cell in cells], {"n": [1] * 5})
    found = [(cell.value, cell.data_type) for cell in load_workbook(tmp_path / "t.xlsx").active["A"]]
    assert found == [(cell, "s") for cell in ("=name", *cells)]
    written = (tmp_path / "t.csv").read_text("utf-8-sig").splitlines()
    written = [line.rpartition(",")[0] for line in written]
    assert written == ["'=name", "'=1+1", "'+SUM(A1)", *cells[2:]]
    assert "In 3 row(s)" in caplog.text


def test_predictions_do_not_hide_a_column_of_the_same_name(tmp_path):
    write_table(tmp_path / "t.tsv", ["prediction"], [Row(1, ["a"])], {"prediction": ["b"], "confidence": [1]})
    assert (tmp_path / "t.tsv").read_text().splitlines() == [
        "prediction\tprediction 2\tconfidence",
        "a\tb\t1",
    ]
