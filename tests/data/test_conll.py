import pytest

from numbaformer import InputError
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.tasks.schemas.tagged import read_tagged
from numbaformer.text.words import WordRule, word_spans

CLEAN = '#tag\tO\nNew\tB-loc\nYork\tI-loc\n\n#\tO\n"\tO\n,\tO\nAda\tB-per\n'
EXPECTED = [
    (["#tag", "New", "York"], ["O", "B-loc", "I-loc"]),
    (["#", '"', ",", "Ada"], ["O", "O", "O", "B-per"]),
]


def words_and_tags(data, **reading):
    sentences = read_tagged(data, Reading(**reading), LoadReport())
    return [([text[a:b] for a, b, _ in marks], [tag for *_, tag in marks]) for text, marks in sentences]


def read(tmp_path, text, **reading):
    (tmp_path / "data.conll").write_bytes(text.encode())
    return words_and_tags(tmp_path / "data.conll", **reading)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\t", "  ").replace("\n", " \r\n").rstrip(),
        CLEAN.replace("\n\n", "\n\t\n\n"),
        "-DOCSTART- -X- -X- O\n\n" + CLEAN.replace("\t", " NN I-NP "),
        "My corpus\nword\ttag\n" + CLEAN.replace("\n\n", "\n\n# sent_id = 2\n"),
        CLEAN.replace("I-", "e-").replace("B-per", "S-per").replace("\tO", "\to"),
        CLEAN.replace('"', '""""').replace(",", '","').replace("\t", ",").replace("\n\n", "\n,\n"),
        CLEAN.replace("\t", ";"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, tmp_path):
    assert read(tmp_path, text) == EXPECTED


def test_columns_pick_a_tag_that_is_not_last(tmp_path):
    assert read(tmp_path, "1\tAda\tB-per\t_\n", columns="2,3") == [(["Ada"], ["B-per"])]


@pytest.mark.parametrize(
    ("text", "line"), [(CLEAN + "lonely\n", 9), (CLEAN + "a\tNOUN\n", 9), ("a\t3\n" * 9, 1)]
)
def test_a_line_with_no_bio_tag_is_named(text, line, tmp_path):
    with pytest.raises(InputError, match=f"line {line} of .* is not a word and a BIO tag"):
        read(tmp_path, text)


def test_a_stored_taggers_rule_keeps_handles_links_and_endings_whole():
    text = "@a_b's  café,\u00a0नमस्ते 北京2020😀 https://x.org/a."
    words = ["@a_b", "'s", "café", ",", "नमस्ते", "北", "京", "2020", "😀", "https://x.org/a", "."]
    assert [
        text[start:end] for start, end in word_spans(text, WordRule(groups_posts=True).pattern())
    ] == words
