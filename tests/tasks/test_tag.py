import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval import metrics

import numbaformer as nf
from numbaformer.tasks.metrics import entity_scores
from numbaformer.tasks.tag import Tag
from numbaformer.text.tokenizer import Tokenizer

NAMES = {"Ada Lovelace": "PER", "Noether": "PER", "New York": "LOC", "北 京": "LOC", "St.Ives": "LOC"}


def sentences(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        words, tags = [], []
        for name in random.choice(list(NAMES), 2):
            filler = random.choice(
                ["we", "met", "in", "saw", ",", "the", "在"], random.integers(1, 4)
            ).tolist()
            words += filler + name.split()
            tags += ["O"] * len(filler) + [f"{p}-{NAMES[name]}" for p in "BI"[: len(name.split())]]
        yield words, tags


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    shape = {"width": 32, "heads": 2, "ffn_width": 64, "layers": 1, "max_length": 16}
    out = tmp_path_factory.mktemp("tag")
    nf.train("tag", list(sentences(300)), out=out, epochs=12, progress=False, **shape)
    return nf.load(out)


def test_raw_text_gives_entities_with_character_offsets(pipe):
    text = "we met  Ada Lovelace, in St.Ives, 在北京"
    found, blank = pipe.predict([text, " "])
    assert [(e["text"], e["type"]) for e in found] == [
        ("Ada Lovelace", "PER"),
        ("St.Ives", "LOC"),
        ("北京", "LOC"),
    ]
    assert [text[e["start"] : e["end"]] for e in found] == [e["text"] for e in found]
    assert blank == []


def test_text_past_the_limit_is_covered_natively_and_by_the_export(pipe, tmp_path):
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    for each in (pipe, nf.load(tmp_path / "onnx")):
        [found] = each.predict(["we saw New York , " * 40])
        assert [(e["start"], e["end"]) for e in found] == [(7 + 18 * i, 15 + 18 * i) for i in range(40)]


def test_an_unknown_type_lowers_the_recall_and_is_reported(pipe, caplog):
    rows = [(["we", "met", "Noether"], ["o", "O", "b-per"]), (["we", "saw"], ["O", "B-ACT"])]
    scores = pipe.evaluate(rows)
    assert (scores["precision"], scores["recall"]) == (100, 50)
    assert "type(s) ACT" in caplog.text


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("abc", min_size=1, max_size=12), max_size=30), st.integers(3, 20))
def test_each_word_is_read_once_at_its_first_token_in_a_window_that_fits(words, limit):
    tokenizer = Tokenizer.learn([" ab abc ca"] * 2, 300, framing="encoder")
    windows = list(Tag(tokenizer, limit, ["O", "B-x"])._windows([words]))
    read = [(w, i) for window in windows for w, i in zip(window.words, window.ids, strict=True) if w >= 0]
    assert read == [(w, tokenizer.encode(" " + word)[1]) for w, word in enumerate(words)]
    assert all(len(window.ids) <= limit for window in windows)


@pytest.mark.filterwarnings("ignore:.*ill-defined")
@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    st.lists(
        st.lists(st.tuples(*[st.sampled_from(["O", "B-a", "I-a", "B-b-c", "I-b-c"])] * 2), min_size=1),
        min_size=1,
    )
)
def test_the_scores_equal_seqevals(pairs):
    truth, found = ([[pair[side] for pair in sentence] for sentence in pairs] for side in (0, 1))
    scores = entity_scores(truth, found)
    for name in ("f1", "precision", "recall"):
        assert scores[name] == pytest.approx(100 * getattr(metrics, f"{name}_score")(truth, found))
