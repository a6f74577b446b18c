"""Classifiers and scorers read all of a long text, and results say what befell their texts."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbaformer as nf
from numbaformer.pipeline.pipeline import Pipeline
from tests.pretrained.checkpoints import make
from tests.tasks.little_data import SMALL, labelled, readme_program, topical

HEADS = {
    "classify": {},
    "nli": {"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}},
    "multi_label": {"problem_type": "multi_label_classification"},
    "score": {"id2label": {0: "LABEL_0"}},
}
THAI = "วันนี้อากาศดีมาก"


@pytest.fixture(scope="module")
def pipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    for name, changes in HEADS.items():
        make(folder / name, "Bert", "ForSequenceClassification", **changes)
    return {name: nf.load(folder / name) for name in HEADS}


class Counter:
    """An engine whose logits say how often a sequence has each of some letters, less a half."""

    def __init__(self, tokenizer, letters):
        self.ids, self.read = tokenizer.encode(letters, special_tokens=False), []

    def batch_scale(self, tokens):
        return 1

    def logits(self, sequences, chosen=None):
        self.read += sequences
        return np.float32([[ids.count(each) - 0.5 for each in self.ids] for ids in sequences])


def counting(pipe, letters, **fields):
    return Pipeline(replace(pipe.task, **fields), Counter(pipe.tokenizer, letters))


def codes(result):
    return [notice["code"] for notice in result.get("notices", ())]


def test_a_longer_rest_outweighs_the_start_unless_the_text_is_cut(pipes):
    pipe, text = counting(pipes["classify"], "a b c"), "a " * 46 + "b " * 80
    [whole], [cut] = pipe.predict_details([text]), pipe.predict_details([text], truncate=True)
    assert (whole["prediction"], codes(whole)) == ("B-x", [])
    assert 0.5 < whole["confidence"] < 0.9
    assert (cut["prediction"], codes(cut)) == ("O", ["truncated"])
    rows = [("text", "label"), (text, "B-x"), ("a", "O")]
    assert [pipe.evaluate(rows, truncate=cuts)["accuracy"] for cuts in (False, True)] == [100, 50]


def test_what_only_one_window_shows_is_found(pipes):
    filler = "x " * 200
    assert counting(pipes["multi_label"], "a b c").predict([f"a {filler} c {filler}"]) == [["O", "I-x"]]
    assert counting(pipes["score"], "a").rank("q", [filler, f"{filler} a", "x"])[0] == (1, 0.5)
    premises = [f"{filler} {'c ' * 40}", f"{'a ' * 40} {filler}", filler]
    found = counting(pipes["nli"], "a x c").predict([(premise, "q") for premise in premises])
    assert found == ["entailment", "contradiction", "neutral"]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=2), st.sampled_from([5, 6, 9, 48]), st.booleans())
def test_windows_hold_every_token_within_the_limit_at_a_linear_cost(pipes, lengths, limit, prompted):
    prompt = {"prompts": {"p": "p "}, "default_prompt": "p"} if prompted else {}
    pipe = counting(pipes["score"], "a", max_length=limit, **prompt)
    ids = iter(range(1000, 2000))
    texts = ["x" * length + "yz"[i] for i, length in enumerate(lengths)]
    known = {text: [next(ids) for _ in text] for text in texts}
    tokenizer = pipe.task.tokenizer
    with pytest.MonkeyPatch.context() as patch:  # so that no two tokens have one id
        patch.setattr(
            tokenizer,
            "encode_batch",
            lambda texts, **_: [[999] * t.startswith("p") + known.get(t.lstrip("p "), []) for t in texts],
        )
        pipe.predict([texts[0] if len(texts) == 1 else tuple(texts)])
    windows = pipe.engine.read
    assert max(map(len, windows)) <= limit
    assert set().union(*windows) >= set().union(*known.values())
    assert sum(map(len, windows)) <= 8 * (sum(lengths) + 3)
    assert not prompted or limit < 9 or all(window[1] == 999 for window in windows)


@pytest.mark.parametrize("head", HEADS)
def test_the_export_and_its_readme_program_read_long_texts_alike(head, tmp_path):
    make(tmp_path / "in", "Bert", "ForSequenceClassification", max_position_embeddings=200, **HEADS[head])
    random, pipe = np.random.default_rng(0), nf.load(tmp_path / "in")

    def text(length):
        return " ".join(random.choice(list("abcdefg?!1"), 1 + length // 30).repeat(30)[:length])

    texts = [text(n) for n in (5, 198, 199, 500)]
    texts += [(text(a), text(b)) for a, b in [(3, 4), (5, 192), (5, 400), (400, 140), (160, 400), (99, 99)]]
    expected = pipe.predict(texts)
    expected = pytest.approx(expected, abs=1e-4) if head == "score" else expected
    assert list(map(readme_program(pipe, tmp_path / "onnx"), texts)) == expected
    assert nf.load(tmp_path / "onnx").predict(texts) == expected


def test_a_text_past_the_limit_is_refused_unless_it_is_cut(pipes):
    texts = ["a", "a " * 500_001]
    with pytest.raises(nf.InputError, match=r"line 2\..*1,000,000 characters.*--truncate"):
        pipes["classify"].predict(texts)
    assert list(map(codes, pipes["classify"].predict_details(texts, truncate=True))) == [[], ["truncated"]]


def test_validation_reads_long_rows_as_evaluate_does(tmp_path):
    valid = [("u " * 20 + f"{text} " * 20, label) for text, label in labelled(30, 1)]
    pipe = nf.train("classify", labelled(90), valid=valid, out=tmp_path, max_length=16, steps=100, **SMALL)
    history = [json.loads(line) for line in (tmp_path / "history.jsonl").read_text().splitlines()]
    assert max(each.get("valid_accuracy", 0) for each in history) == pipe.evaluate(valid)["accuracy"] > 90
    assert pipe.evaluate(valid, truncate=True)["accuracy"] < 50


def test_several_labels_are_sought_in_passages_as_short_as_the_training_texts(tmp_path):
    pipe = nf.train("classify", topical(200), out=tmp_path, steps=300, **SMALL)
    filler = "u v w x y z " * 100
    assert pipe.predict([f"{filler} {'c ' * 24} {filler}", filler]) == [["card"], []]


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"])
def test_unknown_text_is_judged_by_its_characters_and_travels_with_the_result(head, tmp_path, caplog):
    make(tmp_path, "Bert", head)
    pipe, mask = nf.load(tmp_path), " [MASK]" * (head == "ForMaskedLM")
    texts = ["a b c", f"a b c d {THAI}", "今天很好", "good day 😀 😀 😀", "😀"]
    found = pipe.predict_details([text + mask for text in texts])
    assert [codes(each) == ["unknown_text"] for each in found] == [False, True, True, False, True]
    assert "multilingual" in found[1]["notices"][0]["message"]
    assert "multilingual" not in found[4]["notices"][0]["message"]
    assert not caplog.text


def test_an_embedder_cuts_with_a_notice_in_embed_rank_and_evaluate(encoder, caplog):
    pipe, texts = nf.load(encoder), ["a", "a " * 60, THAI]
    expected = [[], ["truncated"], ["unknown_text"]]
    assert list(map(codes, pipe.task.details(pipe.engine, texts, [1, 2, 3]))) == expected
    assert list(map(codes, pipe.task.rank(pipe.engine, "a", texts))) == expected
    [result] = pipe.task.rank(pipe.engine, texts[1], ["a"])
    assert "The query was truncated" in result["notices"][0]["message"]
    assert not caplog.text
    pipe.evaluate([("question", "answer"), ("a", "b"), (THAI, "c")])
    assert "Line 3 of the evaluation data: The model's vocabulary cannot spell" in caplog.text


def test_a_multilingual_model_is_not_advised_to_use_one(tmp_path):
    make(tmp_path, "Bert", "ForSequenceClassification", vocab_size=110_000)
    with (tmp_path / "vocab.txt").open("a") as file:
        file.writelines(f"word{i}\n" for i in range(105_000))
    [result] = nf.load(tmp_path).predict_details([THAI])
    assert "multilingual" not in result["notices"][0]["message"]
