"""Several tables are read as one data set."""

import json
import logging

import pytest

import numbaformer as nf
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.tasks.schemas.conversations import read_conversations
from numbaformer.tasks.schemas.labelled import complete, read_labelled
from numbaformer.tasks.schemas.matched import read_matched
from numbaformer.tasks.schemas.matched import read_scored_or_matched as read_scored
from numbaformer.tasks.schemas.pairs import stream_pairs
from tests.tasks.little_data import SMALL, labelled


@pytest.fixture
def save(tmp_path):
    def save(**files):
        paths = [tmp_path / name.replace("_", ".") for name in files]
        for path, text in zip(paths, files.values(), strict=True):
            path.write_text(text, "utf-8")
        return paths

    return save


def read(reader, paths):
    return [row[:-1] for row in reader(paths, Reading(), LoadReport(paths, "training"))]


def test_each_table_has_its_own_format_and_order_of_columns(save):
    paths = save(
        a_csv="text,label\ngood,pos\n",
        b_tsv="id\tlabel\ttext\n7\tneg\tbad\n",
        c_jsonl='{"label": "pos", "text": "fine"}\n',
    )
    assert read(read_labelled, paths) == [(("good",), "pos"), (("bad",), "neg"), (("fine",), "pos")]


def test_a_later_table_is_read_by_the_first_ones_names(save):
    paths = save(a_csv="en,de\nyes,ja\n", b_csv="de,en\nnein,no\n")
    assert read(stream_pairs, paths) == [("yes", "ja"), ("no", "nein")]


@pytest.mark.parametrize("reader", [read_scored, read_matched, read_conversations])
def test_the_other_readers_give_what_one_table_would(reader, save):
    header, rows = "question,answer,score\n", ["Why is it so?,It is so.,1\n", "Who was it?,It was Ada.,2\n"]
    if reader is read_conversations:
        header, rows = "question,answer\n", [row[:-3] + "\n" for row in rows]
    *parts, whole = save(a_csv=header + rows[0], b_csv=header + rows[1], c_csv=header + "".join(rows))
    assert read(reader, parts) == read(reader, [whole]) != []


def test_a_row_that_is_left_out_is_named_with_its_table(save):
    paths = save(a_csv="text,label\ngood,pos\nodd,\n", b_csv="text,label\nbad,neg\nfine,pos\nodd,\n")
    report = LoadReport(paths, "training")
    assert len(list(complete(read_labelled(paths, Reading(), report), report))) == 3
    assert report.warnings() == ["Left out lines 3, 4 (table 2) of the training data: there is no label."]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("premise,hypothesis,score\na b,c d,1\n", "b.csv has the columns premise.* another kind"),
        ("text,score\n,1\n", "b.csv: no row of the training data"),
        ("text,score\ngood,1\nbad,2\nodd,x\n", "row 4 of .*b.csv"),
    ],
)
def test_an_error_names_its_table(second, cause, save):
    with pytest.raises(nf.InputError, match=cause):
        read(read_scored, save(a_csv="text,score\ngood,1\n", b_csv=second))


def test_a_file_that_is_given_twice_is_refused_and_a_test_set_is_pointed_out(save, caplog):
    paths = save(train_csv="text,score\ngood,1\n", test_csv="text,score\nbad,0\n")
    with pytest.raises(nf.InputError, match="given twice"):
        read(read_scored, [paths[0], paths[0]])
    with caplog.at_level(logging.WARNING):
        read(read_scored, paths)
    assert "test.csv is trained on too" in caplog.text


def test_train_and_evaluate_take_several_tables(save, command):
    rows = [f"{text},{label}\n" for text, label in labelled(60)]
    header = "text,label\n"
    *parts, whole = save(
        a_csv=header + "".join(rows[:20]), b_csv=header + "".join(rows[20:]), c_csv=header + "".join(rows)
    )
    models = [
        nf.train("classify", data, out=f"run{len(data)}", steps=30, **SMALL) for data in (parts, [whole])
    ]
    assert models[0].predict_details(["u c c"]) == models[1].predict_details(["u c c"])

    [wrong] = save(d_csv=header + "u f f,fees\nu c c,fees\n")
    [mistake] = json.loads(command("evaluate run2 --json", parts[0], wrong).output)["mistakes"]
    assert (mistake["table"], mistake["line"]) == (2, 3)
