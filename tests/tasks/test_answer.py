import gzip
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import numbaformer as nf
from numbaformer.cli import main
from numbaformer.server.service import Service
from tests.data.examples import save
from tests.pretrained.checkpoints import make
from tests.server.clients import codes, post
from tests.tasks.little_data import SMALL, assert_resumes_exactly

XQUAD = Path(__file__).resolve().parents[3] / "shared/data/xquad"
PAIRS = [("who?", "ada, 36, wrote it."), ("what is 好?", " it is good, or so " * 9 + "they say")]


def made_up(count, seed=0, length=6):
    """The answer is the two letters after the mark that the question names. Some passages lack the mark."""
    random, rows = np.random.default_rng(seed), []
    for i in range(count):
        mark, words = "#好"[i % 2], list(random.choice(list("bcdefg"), length))
        at = int(random.integers(length))
        answer = "".join(random.choice(list("xyz"), 1)) + " " + "".join(random.choice(list("uvw"), 1))
        words[at:at] = [mark, answer] if i % 5 else []
        rows.append({"question": f"{mark} ?", "passage": " ".join(words), "answer": answer if i % 5 else ""})
    return rows


def pairs_of(rows):
    return [(row["question"], row["passage"]) for row in rows]


def their_span(model, tokenizer, question, passage, length):
    """The start and the end that transformers' own windows and logits give."""
    size = (
        length - len(tokenizer(question, "")["input_ids"]) - (tokenizer(question, "") == tokenizer(question))
    )
    options = {"truncation": "only_second", "max_length": length, "stride": min(128, size // 2)}
    windows = tokenizer(
        question, passage, return_overflowing_tokens=True, return_offsets_mapping=True, **options
    )
    spans = []
    for number, offsets in enumerate(windows["offset_mapping"]):
        inputs = {name: torch.tensor([windows[name][number]]) for name in tokenizer.model_input_names}
        with torch.no_grad():
            starts, ends = (each[0].tolist() for each in model(**inputs).to_tuple()[:2])
        inside = [i for i, part in enumerate(windows.sequence_ids(number)) if part == 1]
        spans += [
            (starts[i] + ends[j], offsets[i][0], offsets[j][1])
            for i in inside
            for j in inside
            if 0 <= j - i < 30
        ]
    return max(spans, key=lambda span: span[0])[1:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answer")
    nf.train("answer", made_up(400), out=folder, max_length=24, epochs=12, **SMALL)
    return folder


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "MPNet", "ModernBert"])
def test_a_checkpoint_gives_transformers_spans_in_one_window_and_in_many(family, tmp_path):
    theirs = make(tmp_path, family, "ForQuestionAnswering")
    pipe, tokenizer = nf.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for (question, passage), found in zip(PAIRS, pipe.predict_details(PAIRS), strict=True):
        start, end = their_span(theirs, tokenizer, question, passage, pipe.task.max_length)
        assert found["prediction"] == passage[found["start"] : found["end"]] == passage[start:end].lstrip()
        assert found["end"] == end


def test_it_learns_spans_and_no_answer_and_slides_over_a_long_passage(run):
    pipe, short, long = nf.load(run), made_up(40, seed=1), made_up(40, seed=2, length=200)
    for rows in (short, long):
        assert pipe.evaluate(rows)["exact_match"] >= 90
    assert pipe.predict(pairs_of(short[:3])) == ["", short[1]["answer"], short[2]["answer"]]
    assert pipe.predict(pairs_of(short[:1]), no_answer=False) != [""]


@pytest.mark.parametrize(
    ("answers", "exact_match", "f1"),
    [(["x u, The"], 100, 100), (["u, The b 好"], 0, 40), (["b", "# x u"], 100, 100), ([], 0, 0)],
)
def test_the_scores_are_squads(answers, exact_match, f1, run):
    pipe, row = nf.load(run), {"question": "# ?", "passage": "c d # x u, The b 好好"}
    assert pipe.predict(pairs_of([row])) == ["x u"]
    rows = [{**row, "answer": answers}, {**row, "answer": ["x u"]}]
    assert pipe.evaluate(rows) == pytest.approx({"exact_match": 50 + exact_match / 2, "f1": 50 + f1 / 2})


def test_squads_json_and_tables_train_the_same_model(tmp_path):
    rows = made_up(12)

    def spans(row):
        return (
            [{"text": row["answer"], "answer_start": row["passage"].find(row["answer"])}]
            if row["answer"]
            else []
        )

    qas = [
        {"question": row["question"], "answers": spans(row), "is_impossible": not spans(row)} for row in rows
    ]
    paragraphs = [{"context": row["passage"], "qas": [asked]} for row, asked in zip(rows, qas, strict=True)]
    (tmp_path / "a.json").write_text(
        json.dumps({"version": "2", "data": [{"title": "t", "paragraphs": paragraphs}]})
    )
    flat = [
        {
            "context": row["passage"],
            "question": row["question"],
            "answers": {key: [span[key] for span in spans(row)] for key in ("text", "answer_start")},
        }
        for row in rows
    ]
    listed = [{**record, "answers": spans(row)} for record, row in zip(flat, rows, strict=True)]
    files = (
        save(tmp_path / "a.jsonl", flat),
        save(tmp_path / "b.jsonl", listed),
        save(tmp_path / "a.csv", rows),
    )
    sources = rows, listed, tmp_path / "a.json", *files
    first, *others = (
        nf.train("answer", data, out=tmp_path / str(i), steps=2, **SMALL) for i, data in enumerate(sources)
    )
    for other in others:
        np.testing.assert_equal(other.model.weights(), first.model.weights())


@pytest.mark.parametrize(
    ("answer", "start", "said"),
    [("q", "", "'q', which is not in its passage"), ("c", 0, "'c' at 0, where its passage has 'b'")],
)
def test_a_span_that_is_not_in_its_passage_names_its_row(answer, start, said, tmp_path):
    rows = [
        ("question", "passage", "answer", "answer_start"),
        ("?", "b c", "c", 2),
        ("why?", "b c", answer, start),
    ]
    with pytest.raises(
        nf.InputError, match=rf"row 3 of the data has the question 'why\?', with the answer {said}"
    ):
        nf.train("answer", rows, out=tmp_path, steps=1, **SMALL)


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=["whole", "lora"])
def test_a_tuned_model_gives_the_same_spans_in_onnx_transformers_and_peft(options, tmp_path):
    make(tmp_path / "base", "Bert", "Model")
    run, ours = tmp_path / "run", {"from_": tmp_path / "base", "steps": 3, "lr": 1e-2, "progress": False}
    pipe = nf.train("answer", [row for row in made_up(20) if row["answer"]], out=run, **ours, **options)
    nf.export.to_onnx(nf.load(run), tmp_path / "onnx")
    nf.load(run).to_transformers(tmp_path / "out")
    expected = pipe.predict(PAIRS)
    assert [nf.load(tmp_path / name).predict(PAIRS) for name in ("run", "onnx", "out")] == [expected] * 3

    models = [transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "out")]
    if options:
        base = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "base")
        models.append(peft.PeftModel.from_pretrained(base, run).merge_and_unload())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for model in models:
        spans = [their_span(model.eval(), tokenizer, *pair, pipe.task.max_length) for pair in PAIRS]
        assert [passage[a:b] for (_, passage), (a, b) in zip(PAIRS, spans, strict=True)] == expected


def test_the_commands_the_exports_program_and_the_server_answer_alike(run, command, monkeypatch):
    rows = made_up(5, seed=4, length=60)
    expected = nf.load(run).predict(pairs_of(rows))
    lines = "".join(f"{question}\t{passage}\n" for question, passage in pairs_of(rows))
    assert command("predict", run, stdin=lines + "\n").output.splitlines() == [*expected, ""]
    assert "line 1 is not a question and a passage" in command("predict", run, stdin="why?\n").errors
    assert command("predict", run, save("in.csv", rows), "--out", "out.jsonl").status == 0
    written = json.loads(Path("out.jsonl").read_text().splitlines()[1])
    assert written["passage"][written["start"] : written["end"]] == written["prediction"] == expected[1]

    with closing(Service(nf.load(run), "answer")) as service:
        status, reply = post(service, "/predict", {"texts": [*pairs_of(rows), ["# " * 40, "b"]]})
    assert (status, [each["prediction"] for each in reply["results"][:-1]]) == (200, expected)
    assert codes(reply["results"][-1]) == ["truncated"]

    assert command("export", run, "--out", "onnx").status == 0
    monkeypatch.chdir("onnx")
    program = {}
    exec(Path("README.md").read_text("utf-8").split("```python")[1].split("```")[0], program)
    assert list(map(program["predict"], pairs_of(rows))) == expected


def test_it_resumes_exactly(tmp_path, monkeypatch):
    assert_resumes_exactly("answer", made_up(40), tmp_path, monkeypatch, steps=9, **SMALL)


@pytest.mark.skipif(not XQUAD.is_dir(), reason="the public data sets are not beside the checkout")
@pytest.mark.parametrize("language", ["en", "zh"])
def test_distilbert_gives_transformers_logits_and_spans_on_xquad(language, request):
    if not request.config.getoption("--downloads"):
        pytest.skip("it downloads a model: give --downloads")
    name = "distilbert/distilbert-base-cased-distilled-squad"
    pipe, theirs = nf.load(name), transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    articles = json.loads(gzip.decompress((XQUAD / f"valid.{language}.json.gz").read_bytes()))["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    pairs = [(asked["question"].strip(), each["context"]) for each in paragraphs for asked in each["qas"]]
    found = [(each["start"], each["end"]) for each in pipe.predict_details(pairs)]
    assert found == [their_span(theirs, tokenizer, *pair, 512) for pair in pairs]
    ids = tokenizer(*pairs[0], return_tensors="pt")["input_ids"]
    logits = torch.stack(theirs(ids).to_tuple()[:2], -1)[0].detach().numpy()
    np.testing.assert_allclose(pipe.engine.logits(ids.tolist()), logits, atol=2e-4)


def test_offsets_count_a_passages_carriage_returns(run):
    answers = {"text": ["x u"], "answer_start": [8]}
    row = {"question": "# ?", "context": "c\r\nd\r\n# x u b", "answers": answers}
    assert nf.load(run).evaluate([row]).keys() == {"exact_match", "f1"}


def test_a_row_that_is_marked_impossible_has_no_answer(run):
    row = {"question": "# ?", "context": "c d # x u b", "answers": {"text": ["x u"], "answer_start": [6]}}
    pipe = nf.load(run)
    assert [pipe.evaluate([{**row, "is_impossible": each}])["f1"] for each in (False, True)] == [100, 0]


def test_inspect_takes_a_tab_for_the_end_of_the_question(run):
    pipe = nf.load(run)
    assert pipe.inspect("# ?\tc # x u").ids == pipe.inspect(("# ?", "c # x u")).ids


def test_each_question_of_an_article_is_a_row_of_the_predictions(run, tmp_path):
    paragraph = {"context": "c # x u b 好 y v", "qas": [{"question": "# ?"}, {"question": "好 ?"}]}
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"title": "t", "paragraphs": [paragraph]}]}))
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(run), str(tmp_path / "a.json"), "--out", str(tmp_path / "b.json")])
    rows = json.loads((tmp_path / "b.json").read_bytes())
    assert [(row["question"], row["context"]) for row in rows] == [
        (asked["question"], paragraph["context"]) for asked in paragraph["qas"]
    ]
    with pytest.raises(nf.InputError, match="holds several examples"):
        nf.load(run).predict({"paragraphs": [[paragraph]]})


def test_a_passage_with_no_question_is_named(run):
    with pytest.raises(nf.InputError, match="line 2 has a passage but no question"):
        nf.load(run).predict([("# ?", "c # x u"), ("", "c # x u")])
