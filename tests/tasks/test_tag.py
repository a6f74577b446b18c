import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import regex
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval import metrics

import numbaformer as nf
from numbaformer.data.tags import entity_spans, of_words
from numbaformer.tasks.tag import Tag
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.words import WordRule, without_word_cuts, word_spans
from numbaformer.training.metrics import entity_scores
from tests.pretrained.checkpoints import make
from tests.tasks.little_data import SMALL, readme_program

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
    tokenizer = Tokenizer.learn([" ab abc ca"] * 2, 300, template="encoder")
    task = Tag(tokenizer, limit, ["O", "B-x"])
    windows = list(task._windows([words], task._tokens_of([words])))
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
    marked = (
        [entity_spans(of_words(["word"] * len(tags), tags)[1]) for tags in side] for side in (truth, found)
    )
    scores = entity_scores(*marked)
    for name in ("f1", "precision", "recall"):
        assert scores[name] == pytest.approx(100 * getattr(metrics, f"{name}_score")(truth, found))


def test_korean_names_are_found_without_their_particles_and_evaluate_agrees_with_predict(tmp_path):
    data = Path(__file__).parents[1] / "cases/korean.conll"
    pipe = nf.train("tag", data, out=tmp_path, steps=150, layers=1, progress=False)
    [found] = pipe.predict(["지영만 어제 부산에서 걸었다."])
    assert [(each["text"], each["type"]) for each in found] == [("지영", "PER"), ("부산", "LOC")]
    assert pipe.evaluate(data)["f1"] == 100


@pytest.mark.parametrize(
    ("marked", "raw"),
    [
        ("<Helsingi>ssä asuu <Matti>", None),
        ("<ยูน>ไป<กรุงเทพ>เมื่อวาน", None),
        ("<דנה> גרה ב <לונדון>", "דנה גרה בלונדון"),
        ("<민수>는 <서울>에서 산다", None),
    ],
)
def test_predict_can_find_what_the_data_marks_inside_a_word(marked, raw, tmp_path):
    names, text = re.findall("<(.*?)>", marked), re.sub("[<>]", "", marked)
    row = {"text": text, "spans": [[text.index(name), text.index(name) + len(name), "X"] for name in names]}
    pipe = nf.train("tag", [row] * 20, out=tmp_path / "run", steps=200, layers=2, width=32, progress=False)
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    assert [each["text"] for each in nf.load(tmp_path / "onnx").predict([raw or text])[0]] == names
    assert pipe.tokenizer.encode(raw or text, special_tokens=False) == pipe.task.own_ids(raw or text)


PIECES = [*"ab@#_'’s.,:/ \t\u00a0北京한ก😀\ufe0fé", "e\u0301", "https://", "'re", "[SEP]", "</s>", "ssä", "ב"]
RULES = [{"groups_posts": True}, {}, {"unspaced": "北京한ก", "prefixes": "בa", "suffixes": ["ssä", "s"]}]
CLUSTERS = [
    "🇫🇷",
    "👍🏽",
    "👩\u200d👩\u200d👧",
    "1\ufe0f\u20e3",
    "❤\ufe0f",
    "กู",
    "ក្ក",
    "北\U000e0100",
    "!\u0301",
]
CLUSTERS += ["🏴\U000e0067\U000e0062\U000e007f", "क्\u200dष"]
PIECES += [*CLUSTERS, "\u200d", "\u0e39", "🏽", "🇫", "。", "\uff0c"]
RULES += [WordRule.usual()._asdict(), WordRule.usual()._asdict() | RULES[2] | {"unspaced": "北京한ก\u0e39"}]


def sentencepiece_tokenizer():
    """As XLM-R's: it puts ▁ before each word."""
    pieces = ["<unk>", "▁", "▁a", "▁ab", "▁北", *"abs北京人,。'กู"]
    library = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -5.0) for piece in pieces], 0))
    library.normalizer = tokenizers.normalizers.NFKC()
    splitters = tokenizers.pre_tokenizers
    library.pre_tokenizer = splitters.Sequence([splitters.WhitespaceSplit(), splitters.Metaspace()])
    library.decoder = tokenizers.decoders.Metaspace()
    return Tokenizer(json.loads(library.to_str()))


@pytest.mark.parametrize("rule", RULES, ids=["posts", "stored", "stored and learned", "usual", "learned"])
@pytest.mark.parametrize("family", ["own", "characters", "Bert", "Roberta", "sentencepiece"])
def test_a_taggers_tokenizer_file_gives_a_whole_text_the_ids_of_its_words(rule, family, tmp_path):
    if family in ("Bert", "Roberta"):
        make(tmp_path, family, "Model")
        tokenizer = nf.load(tmp_path).tokenizer
    elif family == "sentencepiece":
        tokenizer = sentencepiece_tokenizer()
    else:
        tokenizer = Tokenizer.learn(
            [" ab a北京 北京, 's"] * 3, 400, characters=family != "own", template="encoder"
        )
    task, random = Tag(tokenizer, 64, ["O", "B-x"], rule), np.random.default_rng(0)
    texts = ["".join(random.choice(PIECES, random.integers(9))) for _ in range(1500)]
    found = Tokenizer(json.loads(task.tokenizer.to_json())).encode_batch(texts, special_tokens=False)
    assert {text: task.own_ids(text) for text in texts} == dict(zip(texts, found, strict=True))
    assert without_word_cuts(task.tokenizer).encode_batch(texts) == tokenizer.encode_batch(texts)


def test_transformers_gets_a_tuned_robertas_native_ids_and_tags(tmp_path):
    make(tmp_path / "in", "Roberta", "Model")
    pipe = nf.train(
        "tag", list(sentences(20)), out=tmp_path / "run", from_=tmp_path / "in", steps=2, progress=False
    )
    pipe.to_transformers(tmp_path / "out")
    text = "a,a's (Ada)"
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text)["input_ids"]
    assert ids == pipe.inspect(text).ids
    assert nf.load(tmp_path / "out").predict([text]) == pipe.predict([text])


def test_no_word_splits_a_grapheme_cluster(tmp_path):
    rows = [{"text": "Ada met Bo", "spans": [[0, 3, "X"]]}] * 20
    pattern = nf.train("tag", rows, out=tmp_path, steps=1, **SMALL).task.describe()["word_pattern"]
    for cluster in CLUSTERS:
        text = f"to {cluster} Paris, {cluster}{cluster}a,{cluster}"
        edges = {edge for span in word_spans(text, pattern) for edge in span}
        assert edges <= {0, *(found.end() for found in regex.finditer(r"\X", text))}
        assert {3, 3 + len(cluster)} <= edges


@pytest.mark.parametrize("rule", [RULES[0], RULES[1], RULES[3]], ids=["posts", "stored", "usual"])
def test_no_entity_ends_inside_a_cluster_and_the_readme_program_agrees_at_any_length(rule, tmp_path):
    make(tmp_path / "in", "Roberta", "ForTokenClassification")
    pipe = nf.load(tmp_path / "in")
    pipe.task = replace(pipe.task, word_rule=rule)
    text = " a ".join(CLUSTERS * 2)
    [found] = pipe.predict([text])
    edges = {entity[edge] for entity in found for edge in ("start", "end")}
    assert len(edges) > 4
    assert edges <= {0, *(each.end() for each in regex.finditer(r"\X", text))}
    assert readme_program(pipe, tmp_path / "onnx")(text) == [
        {key: value for key, value in entity.items() if key != "confidence"} for entity in found
    ]


def test_a_sentencepiece_vocabulary_gets_no_space_between_chinese_characters(tmp_path):
    sentencepiece_tokenizer().save(tmp_path / "tokenizer.json")
    rows = [{"text": "北京人 ab", "spans": [[0, 2, "X"]]}] * 20
    pipe = nf.train(
        "tag", rows, out=tmp_path / "run", tokenizer=str(tmp_path / "tokenizer.json"), steps=1, **SMALL
    )
    assert pipe.inspect("北京人\uff0c北京 ab").tokens == [*"北京人,北京", "ab"]
    stored = replace(pipe.task, word_rule={})
    assert len(stored.own_ids("北京人")) == 5
