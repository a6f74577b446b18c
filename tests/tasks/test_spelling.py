"""Training on text that a checkpoint's vocabulary cannot spell."""

import numpy as np
import pytest

import numbaformer as nf
from tests.pretrained.checkpoints import edit, make
from tests.pretrained.test_translators import generated
from tests.tasks.little_data import assert_resumes_exactly

T5 = "T5", "ForConditionalGeneration"
PAIRS = [("we work", "we {\n\twe  work\n}"), ("a cat", "a <cat> , 2²")]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))


def tuned(folder, pairs, **options):
    options = {"steps": 1, "valid": pairs[:2], "progress": False, **options}
    return nf.train("translate", pairs, out=folder / "run", from_=folder / "in", **options)


@pytest.mark.parametrize(
    "changes", [{}, {"vocab_size": 82, "tie_word_embeddings": False}], ids=["spare rows", "a full table"]
)
def test_t5_learns_to_write_braces_and_white_space_in_every_form(changes, tmp_path):
    make(tmp_path / "in", *T5, **changes)
    known = nf.load(tmp_path / "in").tokenizer
    pipe = tuned(tmp_path, PAIRS * 8, steps=150, lr=1e-2, dropout=0.0)
    assert pipe.tokenizer.encode("the <extra_id_1> cat") == known.encode("the <extra_id_1> cat")
    assert pipe.model.config.vocab_size == (pipe.tokenizer.vocab_size if changes else 270)
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    pipe.to_transformers(tmp_path / "out")
    for folder in ("run", "onnx", "out"):
        assert nf.load(tmp_path / folder).predict(SOURCES) == TARGETS
    assert generated(tmp_path / "out", SOURCES, max_new_tokens=30) == TARGETS


def test_marian_learns_what_its_normalizer_would_fold_and_keeps_meant_spaces(tmp_path):
    make(tmp_path / "in", "Marian", "MTModel")
    edit(tmp_path / "in", "tokenizer_config.json", clean_up_tokenization_spaces=True)
    pairs = [("we work", "我们｛我们｝ , ²"), ("I work", "我们\n我们")]
    pipe = tuned(tmp_path, pairs * 8, steps=150, lr=1e-2, dropout=0.0)
    assert nf.load(tmp_path / "run").predict(["we work", "I work"]) == [target for _, target in pairs]
    pipe.to_transformers(tmp_path / "out")
    assert "｛我们｝" in generated(tmp_path / "out", ["we work"], max_new_tokens=30)[0]


def test_a_grown_vocabulary_resumes_and_grows_again(tmp_path, monkeypatch):
    make(tmp_path / "base", *T5, vocab_size=82)
    assert_resumes_exactly("translate", PAIRS * 8, tmp_path, monkeypatch, from_=tmp_path / "base", steps=8)
    (tmp_path / "whole").rename(tmp_path / "in")
    tokenizer = tuned(tmp_path, [("a", "we work [\n\nwell]")] * 4).tokenizer
    for text in (*TARGETS, "we work [\n\nwell]"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_stray_double_space_or_an_odd_source_gets_no_token(tmp_path):
    make(tmp_path / "in", *T5)
    pairs = [("we work", "a cat")] * 30 + [("we work ☃", "a  cat")]
    assert tuned(tmp_path, pairs).tokenizer.to_json() == nf.load(tmp_path / "in").tokenizer.to_json()


@pytest.mark.parametrize("changes", [{}, {"vocab_size": 82, "tie_word_embeddings": False}], ids=str)
def test_an_adapter_holds_the_rows_of_its_new_tokens(changes, tmp_path):
    make(tmp_path / "in", *T5, **changes)
    pipe = tuned(tmp_path, PAIRS * 4, steps=3, lora=2, lr=1e-2)
    loaded = nf.load(tmp_path / "run")
    assert loaded.tokenizer.decode(loaded.tokenizer.encode(TARGETS[0])) == TARGETS[0]
    np.testing.assert_equal(loaded.model.weights(), pipe.model.weights())


def test_an_adapter_stays_small_if_only_a_few_targets_need_a_new_token(tmp_path, caplog):
    make(tmp_path / "in", *T5)
    pipe = tuned(tmp_path, [("we work", "a cat")] * 30 + [("we", "a {")], lora=2)
    assert pipe.tokenizer.vocab_size == nf.load(tmp_path / "in").tokenizer.vocab_size
    assert "cannot write '{'" in caplog.text


@pytest.mark.parametrize("side", ["sources", "targets"])
def test_a_translator_is_refused_a_side_in_a_script_that_it_lacks(side, tmp_path):
    make(tmp_path / "in", *T5)
    pair = "the rooms of this hotel are far too small for us", "这家酒店的房间太小了"
    with pytest.raises(nf.InputError, match=f"100% of the letters in the training {side} are unknown"):
        tuned(tmp_path, [pair if side == "targets" else pair[::-1]] * 4)


def test_a_chat_model_is_refused_answers_that_it_cannot_spell(tmp_path):
    shape = {"width": 16, "heads": 2, "ffn_width": 16, "layers": 1, "vocab_size": 30}
    nf.train("lm", [("we work",)] * 99, out=tmp_path / "in", steps=1, progress=False, **shape)
    with pytest.raises(nf.InputError, match="letters in the training answers are unknown"):
        nf.train("chat", [("we work " * 5, "工作")] * 4, out=tmp_path / "run", from_=tmp_path / "in")


def test_a_multilingual_model_is_not_advised_to_be_one(tmp_path):
    make(tmp_path / "in", "Bert", "Model", vocab_size=120_000)
    with (tmp_path / "in/vocab.txt").open("a", encoding="utf-8") as file:
        file.writelines(f"word{i}\n" for i in range(119_000))
    rows = [("ᚠᚢᚦ ᚨᚱᚲ", "bad"), ("ᚷᚹᚺ", "good")] * 10
    with pytest.raises(nf.InputError, match="--from a model that can spell them"):
        nf.train("classify", rows, out=tmp_path / "run", from_=tmp_path / "in")
