import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from sentence_transformers import CrossEncoder

import numbaformer as nf
from tests.pretrained.checkpoints import assert_close, make
from tests.tasks.little_data import SMALL, assert_resumes_exactly, rated, readme_program

ROWS = [(text, score / 8) for text, score in rated(30)]


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    nf.train(
        "score", rated(200), out=(folder := tmp_path_factory.mktemp("run")), from_=encoder, progress=False
    )
    return folder


def test_it_predicts_on_the_datas_scale_and_is_scored_as_scipy_does(run):
    pipe, (texts, truth) = nf.load(run), zip(*rated(80, seed=1), strict=True)
    found, scores = pipe.predict(texts), pipe.evaluate(rated(80, seed=1))
    assert 25 > scores["rmse"] == pytest.approx(np.sqrt(np.mean(np.subtract(found, truth) ** 2)))
    assert 90 < scores["spearman"] == pytest.approx(100 * stats.spearmanr(found, truth).statistic)
    assert scores["pearson"] == pytest.approx(100 * stats.pearsonr(found, truth).statistic)
    assert scores["mistakes"][0]["error"] == pytest.approx(abs(np.subtract(found, truth)).max())


def test_it_learns_from_scratch_and_goes_on_from_a_scorer(run, tmp_path):
    for name, options in {"new": {**SMALL, "epochs": 12}, "on": {"from_": run, "steps": 2}}.items():
        assert (
            nf.train("score", rated(200), out=tmp_path / name, **options).evaluate(rated(50, 1))["rmse"] < 25
        )


def test_the_commands_write_numbers(run, command):
    [number] = nf.load(run).predict(["g g b b u v"])
    assert command("predict", run, stdin="g g b b u v\n\n").output == f"{number}\n\n"
    assert command("predict", run, "--out", "out.jsonl", stdin="g g b b u v\n").status == 0
    with open("out.jsonl") as file:
        assert json.load(file) == {"input": "g g b b u v", "prediction": number}
    assert command("export", run, "--out", "onnx").status == 0
    assert command("export", run, "--out", "out", "--format", "transformers").status == 0
    inputs = transformers.AutoTokenizer.from_pretrained("out")("g g b b u v", return_tensors="pt")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("out")(**inputs).logits.item()
    assert [theirs, *nf.load("onnx").predict(["g g b b u v"])] == pytest.approx([number] * 2, abs=0.05)


def test_a_reranker_gives_its_logits_and_ranks_and_can_be_tuned(tmp_path):
    make(tmp_path / "in", "Bert", "ForSequenceClassification", id2label={0: "LABEL_0"})
    documents = ["a b", "what is it? " * 20, "c", "好 d"]
    pairs = [("why a?", document) for document in documents]
    nf.train(
        "score",
        [("query", "passage", "label"), *((*pairs[i % 4], i % 2) for i in range(20))],
        out=tmp_path / "run",
        from_=tmp_path / "in",
        steps=2,
    )
    nf.load(tmp_path / "run").to_transformers(tmp_path / "out")
    nf.export.to_onnx(nf.load(tmp_path / "run"), tmp_path / "onnx")
    for ours, theirs, options in [
        ("in", "in", {"activation_fn": torch.nn.Identity()}),
        ("run", "out", {}),
        ("onnx", "out", {}),
    ]:
        expected, pipe = (
            CrossEncoder(str(tmp_path / theirs)).predict(pairs, **options),
            nf.load(tmp_path / ours),
        )
        assert_close(np.array(pipe.predict(pairs, truncate=True)), expected, 1e-3)
        assert [index for index, _ in pipe.rank("why a?", documents, top_k=3, truncate=True)] == np.argsort(
            -expected
        )[:3].tolist()


@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("", "{t},{s}\n"),
        ("", "{s}\t{t}\n"),
        ("Ratings, 2024\n\n Text ; SCORE \r\n", "{t};{comma}\r\n\r\n"),
        ("id,stars,review,year,lang\n", "{i},{s},{t},2024,en\n"),
        ("Kritik;Note\n", "{t};{comma}\n"),
        ("评论,评分\n", "{t},{wide}\n"),
    ],
)
def test_a_table_as_users_save_it_trains_the_same_model(top, line, tmp_path):
    wide = {code: code + 0xFEE0 for code in b"-.0123456789"}
    lines = [
        line.format(i=i, t=t, s=s, comma=str(s).replace(".", ","), wide=str(s).translate(wide))
        for i, (t, s) in enumerate(ROWS)
    ]
    (path := tmp_path / "data.csv").write_text(top + "".join(lines))
    found, expected = (
        nf.train("score", data, out=tmp_path / str(i), steps=2, **SMALL)
        for i, data in enumerate([path, ROWS])
    )
    np.testing.assert_equal(found.model.weights(), expected.model.weights())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        *(
            ([*ROWS, ("x", bad)], "row 31 of .* not a number")
            for bad in ("high", "NaN", "inf", "1e99", "4/5")
        ),
        ([*ROWS, ("x", "1,250")], "row 31 of .* thousands or decimals"),
        ([*((t, t + "x", s) for t, s in ROWS), ("x", "", 1)], "row 31 of .* only one text"),
        ([(t, 3) for t, _ in ROWS], "every training row has the score 3"),
        ([(t, s, 2 * s) for t, s in ROWS], "give --columns TEXT,SCORE"),
    ],
)
def test_a_bad_score_is_named_by_its_row(rows, message, tmp_path):
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    with pytest.raises(nf.InputError, match=message):
        nf.train("score", tmp_path / "data.csv", out=tmp_path / "run", steps=1, **SMALL)


def test_a_spreadsheets_total_is_left_out_and_named(run, caplog):
    assert nf.load(run).evaluate([*ROWS, ("Total", 9999)]) == nf.load(run).evaluate(ROWS)
    assert "line 31 of the evaluation data: it is a spreadsheet's total" in caplog.text


def test_it_resumes_exactly(encoder, tmp_path, monkeypatch):
    assert_resumes_exactly("score", ROWS, tmp_path, monkeypatch, from_=encoder, epochs=2)


def test_scores_far_from_zero_keep_their_differences(encoder, run, tmp_path):
    def shifted(rows):
        return [(text, score + 1_700_000_000) for text, score in rows]

    texts = [text for text, _ in rated(20, 1)]
    pipe = nf.train("score", shifted(rated(200)), out=tmp_path / "run", from_=encoder, progress=False)
    expected = pytest.approx(np.add(nf.load(run).predict(texts), 1_700_000_000), abs=0.5)
    assert pipe.predict(texts) == expected
    assert list(map(readme_program(pipe, tmp_path / "onnx"), texts)) == expected
    assert nf.load(tmp_path / "onnx").predict(texts) == expected
    for name, change in {"far": shifted, "near": list}.items():
        tuned = nf.train("score", change(rated(200)), out=tmp_path / name, from_=tmp_path / "run", steps=2)
        assert tuned.evaluate(change(rated(50, 1)))["rmse"] < 25


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_cross_encoders_prompt_activation_and_side_are_obeyed(side, tmp_path):
    make(tmp_path / "in", "Bert", "ForSequenceClassification", id2label={0: "LABEL_0"})
    prompts, pipe = {"ask": "q: "}, nf.load(tmp_path / "in")
    theirs = CrossEncoder(str(tmp_path / "in"), prompts=prompts, default_prompt_name="ask")
    theirs.tokenizer.truncation_side = side
    fields = {"prompts": prompts, "default_prompt": "ask", "truncation_side": side}
    pipe.task = replace(pipe.task, activation="sigmoid", **fields)
    pairs = [("why a?", "b c"), ("why a?", "what is it? " * 20 + "z"), ("x y " * 40 + "z", "b")]
    assert_close(np.array(pipe.predict(pairs, truncate=True)), theirs.predict(pairs))
    assert pipe.rank("why a?", ["b c"]) == [(0, pytest.approx(theirs.predict(pairs)[0], abs=1e-5))]
    program = readme_program(pipe, tmp_path / "onnx")
    assert list(map(program, pairs)) == pytest.approx(pipe.predict(pairs), abs=1e-4)

    pipe.save(tmp_path / "saved")
    rows = [{"query": "why" + "?" * i, "passage": "b" * (1 + i % 2), "score": 10 + i % 2} for i in range(20)]
    tuned = nf.train("score", rows, out=tmp_path / "run", from_=tmp_path / "saved", steps=2)
    assert tuned.inspect(("a", "b")).tokens == ["[CLS]", "q", ":", "a", "[SEP]", "b", "[SEP]"]
    assert tuned.task.truncation_side == side
    assert tuned.evaluate(rows)["rmse"] < 2
