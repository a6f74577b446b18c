import csv
import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from openpyxl import Workbook

from numbaformer.data.lines import decoded, lines_in
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.data.table import Row
from numbaformer.data.writers import write_table
from numbaformer.errors import InputError
from numbaformer.tasks.schemas.pairs import stream_pairs

PAIRS = [("Hello, world.", "你好，世界。"), ('"Go," he said; 1.5', "他说：“走。”"), ("None", "没有")]
DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def read_pairs(data, reading):
    return list(stream_pairs(data, reading, LoadReport()))


@pytest.fixture
def read(tmp_path):
    def read(files, **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [pair[:2] for pair in read_pairs([tmp_path / name for name in files], Reading(**options))]

    return read


def decode(data, name, encoding=None):
    return [line for block in lines_in(decoded([data], name, encoding), name) for line in block]


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book, data = Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(data)
    return data.getvalue()


RAW_TABS = "".join(f"{english}\t{chinese}\tCC-BY\n" for english, chinese in PAIRS)
TABLES = {
    "raw.tsv": RAW_TABS,
    "tatoeba.txt": RAW_TABS,
    "packed.tsv.gz": gzip.compress(RAW_TABS.encode()),
    "old-mac.tsv": RAW_TABS.replace("\n", "\r"),
    "quoted.tsv": delimited(PAIRS, delimiter="\t"),
    "quoted-old-mac.tsv": delimited(PAIRS, delimiter="\t", lineterminator="\r"),
    "excel-unicode.txt": delimited([("English", "Chinese"), *PAIRS], delimiter="\t").encode("utf-16"),
    "plain.csv": delimited(PAIRS),
    "marked.csv": delimited([("source", "target"), *PAIRS]).encode("utf-8-sig"),
    "chinese-windows.csv": delimited([("英文", "中文"), *PAIRS]).encode("gb18030"),
    "semicolons.csv": "sep=;\r\n" + delimited([("en", "zh"), *PAIRS], delimiter=";"),
    "titled.csv": delimited([("My phrases", ""), (), ("en", "zh"), *PAIRS, ("", "")]),
    "pandas.csv": delimited([("", "en", "zh"), *((i, *pair) for i, pair in enumerate(PAIRS))]),
    "swapped.csv": delimited([("target", "source"), *(pair[::-1] for pair in PAIRS)]),
    "records.jsonl": "".join(json.dumps({"translation": {"en": e, "zh": z}}) + "\n" for e, z in PAIRS),
    "book.xlsx": workbook([("source", "target"), *PAIRS]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(read, name):
    assert read({name: TABLES[name]}) == PAIRS


def test_rows_in_memory_may_be_sequences_or_records():
    for rows in (PAIRS, iter(PAIRS), [{"a": english, "b": chinese} for english, chinese in PAIRS]):
        assert [pair[:2] for pair in read_pairs(rows, Reading())] == PAIRS


@pytest.mark.parametrize("mark", ["\u2028", "\u2029", "\x85", "\x0b", "\x0c", "\x1c", "\r"])
def test_only_a_line_feed_ends_a_line(read, mark):
    assert read({"a": f"one{mark}two\r\nthree\r\n", "b": "1\n2"}) == [(f"one{mark}two", "1"), ("three", "2")]


def test_a_blank_line_keeps_its_place(read):
    assert read({"a": "x\n\nz\n\n", "b": "1\n2\n3\n"}) == [("x", "1"), ("", "2"), ("z", "3")]


@pytest.mark.parametrize("text", ["你好。\n", "啥？", "🙂 ☃ ∑ x", "a\u200bb\ufeffc", "~{abc~}", ""])
def test_short_utf8_is_never_taken_for_a_code_page(text):
    assert decode(text.encode(), "file") == text.splitlines()


def test_a_guessed_code_page_is_reported_and_can_be_overruled(caplog):
    text = "Ein Mädchen in einem roten Kleid läuft mit einem Hund über die Straße.\n"
    assert decode(text.encode("cp1252"), "file") == text.splitlines()
    assert "Mädchen" in caplog.text
    assert decode(text.encode("mac_roman"), "file", "mac_roman") == text.splitlines()


def test_columns_are_chosen_by_name_or_number_and_joined(read):
    table = {"t.csv": "de,title,body\nx,a,b\n"}
    assert read(table, columns="title+body,de") == [("a b", "x")]
    assert read(table, columns=[3, 1], header=True) == [("b", "x")]


def test_row_one_is_data_unless_its_cells_are_column_names(read):
    assert read({"t.tsv": "English\tAnglais parlé\na\tb\n"})[0] == ("English", "Anglais parlé")
    assert read({"t.tsv": "source_text\tTarget Text\na\tb\n"}) == [("a", "b")]
    assert read({"t.tsv": "en\tde\na\tb\n"}, header=False)[0] == ("en", "de")


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"a": "1\n2\n3\n", "b": "1\n2\n"}, {}, "3 lines but .* has 2"),
        ({"a": "", "b": ""}, {}, "no sentence pairs"),
        ({"a": "x", "b": "x", "c": "x"}, {}, "not 3 files"),
        ({"a.tsv": "x\ty", "b.tsv": "x"}, {}, "b.tsv has one column"),
        ({"a": b"x\n\xff\n", "b": "1\n2\n"}, {"encoding": "utf-8"}, "line 2 .* not valid utf-8"),
        ({"a": "x", "b": "x"}, {"encoding": "klingon"}, "no encoding"),
        ({"a": "one\ntwo\0\n", "b": "1\n2\n"}, {}, "line 2 .* NUL"),
        ({"t.txt": "One sentence.\nAnother.\n"}, {}, "one column"),
        ({"t.csv": "en,de\nHello, you,Hallo\na,b\n"}, {}, "row 2 .* 3 cell"),
        ({"t.tsv": "a\tb\nc\nd\te\n"}, {}, "row 2 .* 1 cell"),
        ({"t.csv": 'en,de\nx,y\n"open,b\nc,d\n'}, {}, "row 3 .* quotes"),
        ({"t.csv": "en,de\na,b\n"}, {"columns": "en,fr"}, "no column 'fr'.*en, de"),
        ({"t.csv": "en,de\n"}, {}, "no rows"),
        ({"t.jsonl": '{"a": "x", "b": "y"}\n{"a"\n'}, {}, "line 2"),
        ({"t.tsv.gz": gzip.compress(b"a\tb\n")[:-6]}, {}, "damaged gzip"),
        ({"t.xlsx": "a,b"}, {}, "not an .xlsx"),
        ({"t.xlsx": workbook(PAIRS, PAIRS)}, {}, "several sheets"),
        ({"t.csv": workbook(PAIRS)}, {}, "does not look like text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_names_its_cause(read, files, options, cause):
    with pytest.raises(InputError, match=cause):
        read(files, **options)


@pytest.mark.parametrize("name", ["t.csv", "t.tsv.gz", "t.jsonl", "t.json", "t.parquet", "t.xlsx"])
def test_a_written_table_reads_back(tmp_path, name):
    rows = [*map(list, PAIRS), ["1+1=2", "two\nlines"]]
    sources, targets = zip(*rows, strict=True)
    write_table(tmp_path / name, ["source"], [Row(1, [text]) for text in sources], {"target": targets})
    assert [list(pair[:2]) for pair in read_pairs(tmp_path / name, Reading())] == rows


def test_line_aligned_files_need_no_table_library(tmp_path):
    (tmp_path / "a").write_bytes("é\n".encode())
    code = (
        "import sys; sys.modules.update(clevercsv=None, openpyxl=None)\n"
        "from numbaformer.tasks.schemas.pairs import *\n"
        "assert list(stream_pairs([sys.argv[1]] * 2, Reading(), LoadReport())) == [('\\xe9', '\\xe9', 1)]"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=True)


@pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not beside the checkout")
def test_tatoeba_and_multi30k_are_read_as_they_are():
    tatoeba = read_pairs(DATA / "tatoeba_cmn_eng" / "train.tsv.gz", Reading())
    assert (len(tatoeba), sum(pair[0].startswith('"') for pair in tatoeba)) == (27_371, 81)
    multi30k = read_pairs([DATA / "multi30k" / f"train.{side}.gz" for side in ("en", "de")], Reading())
    assert len(multi30k) == 29_000
    assert "\t" in multi30k[7365][1]
