"""Long texts: their passages, and ranking by stored embeddings."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbaformer as nf
from numbaformer.text.passages import cut_into_passages
from tests.pretrained.checkpoints import make

NOTES = "a b c. d e f g!\r\n\r\n" * 12 + "好" * 150


def words(texts):
    return [len(text.split()) for text in texts]


def cut(text, room, count=words):
    return [text[start:end] for start, end in cut_into_passages(text, count, room)]


def test_paragraphs_are_joined_while_they_fit_and_a_heading_goes_with_what_follows():
    text = "One two.\n\nThree four.\n\n# Five\n\nSix seven eight.\n"
    assert cut(text, 6) == ["One two.\n\nThree four.", "# Five\n\nSix seven eight."]


def test_a_long_paragraph_is_cut_between_sentences_and_not_where_it_is_wrapped():
    text = "Dr. Ada wrote\nit down. Then she\nleft the house."
    assert cut(text, 6) == ["Dr. Ada wrote\nit down.", "Then she\nleft the house."]
    assert cut("今天下雨。我们不出门，就在家里。", 6, lambda texts: list(map(len, texts))) == [
        "今天下雨。",
        "我们不出门，",
        "就在家里。",
    ]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab .,#\n\r好。\u0301", max_size=120), st.integers(1, 20))
def test_passages_fit_and_hold_all_but_the_white_space_in_order(text, room):
    passages = cut(text, room, lambda texts: list(map(len, texts)))
    assert all(0 < len(each) <= room for each in passages)
    assert "".join("".join(passages).split()) == "".join(text.split())


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    make(folder := tmp_path_factory.mktemp("embedder"), "Bert", "Model")
    pipe = nf.load(folder)
    pipe.folder = folder
    return pipe


@pytest.mark.parametrize("prefix", [None, "passage: "])
def test_no_passage_is_truncated(pipe, prefix, caplog):
    spans = pipe.passages(NOTES, prefix=prefix)
    pipe.embed([NOTES[start:end] for start, end in spans], prefix=prefix)
    assert (len(spans) > 5, caplog.text) == (True, "")
    assert len(pipe.passages(NOTES, max_tokens=5)) > len(spans)
    assert pipe.passages(" \n") == []


def test_a_folders_passages_are_stored_and_ranked(pipe, command):
    Path("notes/deep").mkdir(parents=True)
    Path("notes/a.md").write_bytes(NOTES.encode())
    Path("notes/deep/b.txt").write_text("x y z")
    Path("notes/empty.txt").touch()
    done = command("embed --passages --out notes.parquet", pipe.folder, "notes")
    assert done.status == 0, done.errors
    table = pandas.read_parquet("notes.parquet")
    assert list(table) == ["file", "start", "end", "text", "embedding"]
    assert all(
        Path(row.file).read_text("utf-8")[row.start : row.end] == row.text for row in table.itertuples()
    )

    by_texts = dict(pipe.rank("x y", table.text))
    for stored in (table.embedding, np.stack(table.embedding), [each.tolist() for each in table.embedding]):
        assert dict(pipe.rank("x y", stored)) == pytest.approx(by_texts, abs=1e-5)
    assert len(pipe.rank("x y", table.embedding, top_k=2)) == 2


def test_a_file_is_one_document_and_a_table_has_one_a_row(pipe, command):
    Path("a.txt").write_text("a b\nc d\n")
    Path("b.csv").write_text("id,text\n1,e f\n2,g h\n")
    found = list(
        map(json.loads, command("embed --passages", pipe.folder, "a.txt", "b.csv").output.splitlines())
    )
    assert [(each.get("row"), each["text"]) for each in found] == [(None, "a b\nc d"), (2, "e f"), (3, "g h")]
    assert json.loads(command("embed --passages", pipe.folder, stdin="a\nb").output)["text"] == "a\nb"


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [
        (np.ones((2, 3)), "have 3 features"),
        ([[1.0], [1.0, 2.0]], "one length"),
        ([[1.0], [np.nan]], "embedding 1"),
    ],
)
def test_bad_stored_embeddings_are_refused(pipe, vectors, cause):
    with pytest.raises(nf.InputError, match=cause):
        pipe.rank("a", vectors)
