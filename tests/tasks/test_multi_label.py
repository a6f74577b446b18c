import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from sklearn.metrics import f1_score

import numbaformer as nf
from tests.tasks.little_data import SMALL, TOPICS, assert_resumes_exactly, topical

ROWS = topical(40)


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    nf.train(
        "classify",
        topical(200),
        out=(folder := tmp_path_factory.mktemp("run")),
        from_=encoder,
        progress=False,
    )
    return folder


def test_it_gives_lists_and_scores_them_as_scikit_learn_does(run, command):
    pipe, rows = nf.load(run), topical(100, seed=1)
    assert pipe.predict(["u v c f", "x y", ""]) == [["card", "fees"], [], []]
    assert command("predict", run, stdin="u v c 好\nx y\n").output == '["card", "好"]\n[]\n'
    rows[:9] = [(text, ["fees"]) for text, _ in rows[:9]]
    sides = [labels for _, labels in rows], pipe.predict([text for text, _ in rows])
    flags, scores = [[[t in each for t in TOPICS] for each in side] for side in sides], pipe.evaluate(rows)
    for kind in ("micro", "macro"):
        assert 80 < scores[f"{kind}_f1"] == pytest.approx(100 * f1_score(*flags, average=kind))
    assert scores["mistakes"][0]["line"] < 10


def test_both_exports_agree_and_load_again(run, tmp_path):
    nf.export.to_onnx(nf.load(run), tmp_path / "onnx")
    nf.load(run).to_transformers(tmp_path / "out")
    [theirs] = transformers.pipeline("text-classification", tmp_path / "out", top_k=None)(["u f 好"])
    for folder in (run, tmp_path / "onnx", tmp_path / "out"):
        [ours] = nf.load(folder).predict_details(["u f 好"])
        assert ours["probabilities"] == pytest.approx({s["label"]: s["score"] for s in theirs}, abs=5e-4)
        assert set(ours["prediction"]) == {s["label"] for s in theirs if s["score"] > 0.5}


def flags(labels, yes="1", no="0"):
    return [yes if topic in labels else no for topic in TOPICS]


@pytest.mark.parametrize(
    ("name", "top", "line", "options"),
    [
        ("a.jsonl", "", lambda t, ls: json.dumps({"text": t, "intents": ls}), {}),
        ("a.csv", "text,labels\n", lambda t, ls: f'{t},"{ls}"', {}),
        (
            "a.csv",
            "Tickets\n\nText;Tags\r\n",
            lambda t, ls: f"{t};{', '.join(ls)}\r\n",
            {"label_separator": ","},
        ),
        ("a.tsv", "text\tlabel\n", lambda t, ls: f"{t}\t{' '.join(ls)}", {"label_separator": " "}),
        ("a.csv", "id,text,card,fees,好\n", lambda t, ls: ",".join([t.replace(" ", ""), t, *flags(ls)]), {}),
        ("a.csv", "card,fees,好,body\n", lambda t, ls: ",".join([*flags(ls, "TRUE", "FALSE"), t]), {}),
        (
            "a.csv",
            "t,card,fees,好\n",
            lambda t, ls: ",".join([t, *flags(ls, "1.0", "")]),
            {"columns": "t,card,fees,好"},
        ),
    ],
)
def test_every_way_to_write_the_labels_trains_the_same_model(name, top, line, options, tmp_path):
    (path := tmp_path / name).write_text(top + "".join(f"{line(*row)}\n" for row in ROWS), "utf-8")
    found = nf.train("classify", path, out=tmp_path / "a", steps=2, **SMALL, **options)
    expected = nf.train("classify", ROWS, out=tmp_path / "b", steps=2, **SMALL)
    np.testing.assert_equal(found.model.weights(), expected.model.weights())
    assert (
        nf.load(tmp_path / "a").evaluate(path, columns=options.get("columns"))["labels"]
        == expected.evaluate(ROWS)["labels"]
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, ("x", [["card"]])], "row 41 of .* not a list of names"),
        ([*ROWS, ("x", '["card", "fe')], "row 41 of .* not a list of names"),
        (
            [("text", *TOPICS), *((t, *flags(ls)) for t, ls in ROWS), ("x", 0, 2, 1)],
            "row 42 .* '2' in the column fees",
        ),
    ],
)
def test_a_bad_label_is_named_by_its_row(rows, message, tmp_path):
    with pytest.raises(nf.InputError, match=message):
        nf.train("classify", rows, out=tmp_path / "run", steps=1, **SMALL)
    assert not Path(tmp_path / "run").exists()


def test_it_resumes_exactly(encoder, tmp_path, monkeypatch):
    rows = [(text, ";".join(labels)) for text, labels in ROWS]
    assert_resumes_exactly(
        "classify", rows, tmp_path, monkeypatch, from_=encoder, label_separator=";", epochs=1
    )
