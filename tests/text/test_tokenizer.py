import json
import unicodedata
from collections import Counter
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from numbaformer.errors import InputError
from numbaformer.text.demo_sentences import sentence_pairs
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.vocabulary import learn_merges

TEXTS = [text for pair in sentence_pairs()[::7] for text in pair] + ["a </s> b <s> <0x41>"] * 50


@pytest.fixture(scope="module", params=["bpe", "characters"])
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "tokenizer.json"
    Tokenizer.learn(TEXTS, 600, characters=request.param == "characters").save(path)
    return path


@pytest.fixture(scope="module")
def tokenizer(saved):
    return Tokenizer.load(saved)


@settings(deadline=None, derandomize=True, database=None)
@given(text=st.text())
@example(text="你好，世界？")
@example(text="  ▁ 🙂𠀀\t\n x ")
@example(text="a </s> b <s><pad> <0x41>")
def test_any_text_survives_the_round_trip_with_one_end_token(tokenizer, text):
    ids = tokenizer.encode(text)
    assert ids.index(tokenizer.end_id) == len(ids) - 1
    assert tokenizer.start_id not in ids
    assert tokenizer.decode([tokenizer.start_id, *ids]) == unicodedata.normalize("NFC", text)


def test_the_file_alone_gives_the_same_ids_and_text(saved, tokenizer):
    library = tokenizers.Tokenizer.from_file(str(saved))
    library = library.compile() if hasattr(library, "compile") else library
    text = "Why do we work</s>? 为什么？"
    assert library.encode(text).ids == tokenizer.encode(text)
    assert library.decode([tokenizer.start_id, *tokenizer.encode(text), 0]) == text


def test_bpe_learns_words_and_characters_do_not():
    assert len(Tokenizer.learn(TEXTS, 600).encode("Why do we work?")) == 6
    assert len(Tokenizer.learn(TEXTS, 600, characters=True).encode("Why do we work?")) == 16


@pytest.mark.parametrize("size", [20, 300, 400])
def test_the_vocabulary_has_the_size_asked_for(size, caplog):
    assert Tokenizer.learn(TEXTS, size).vocab_size == size
    assert ("<unk>" in caplog.text) == (size == 20)


@settings(deadline=None)
@given(st.dictionaries(st.text("abc", min_size=1, max_size=9), st.integers(1, 5), max_size=12))
def test_merges_equal_those_found_by_recounting_every_time(word_counts):
    words, expected = [(list(word), count) for word, count in word_counts.items()], []
    while True:
        counts = Counter(pair for word, count in words for pair in list(pairwise(word)) * count)
        best = min(counts, key=lambda pair: (-counts[pair], pair), default=None)
        if counts[best] < 2:
            break
        expected.append(best)
        for word, _ in words:
            while best in pairwise(word):
                i = list(pairwise(word)).index(best)
                word[i : i + 2] = ["".join(best)]
    assert learn_merges(word_counts, 1000) == expected


def test_a_foreign_file_is_not_padded_or_cut_and_gains_start_and_end_tokens(tmp_path):
    vocabulary = {word: i for i, word in enumerate(["[UNK]", "a", "b", "</", "s", ">"])}
    specification = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (tmp_path / "foreign.json").write_text(json.dumps(specification), encoding="utf-8")
    Tokenizer.load(tmp_path / "foreign.json").save(tmp_path / "tokenizer.json")
    tokenizer = Tokenizer.load(tmp_path)
    with pytest.raises(InputError, match="the vocabulary has no start token"):
        _ = tokenizer.start_id
    assert tokenizer.vocab_size == 6
    tokenizer = tokenizer.with_tokens("start", "end")
    assert (tokenizer.start_id, tokenizer.end_id, tokenizer.vocab_size) == (6, 7, 8)
    assert tokenizer.encode("a b </s>") == [1, 2, 3, 4, 5]
    assert tokenizer.decode([6, 1, 2, 7]) == "a b"


def test_a_file_that_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("a\nb\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"vocab\.txt is not a tokenizer"):
        Tokenizer.load(tmp_path / "vocab.txt")


def test_the_file_alone_composes_accents(saved):
    library = tokenizers.Tokenizer.from_file(str(saved))
    library = library.compile() if hasattr(library, "compile") else library
    assert library.encode("cafe\u0301").ids == library.encode("café").ids


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_offsets_are_in_the_text_as_it_was_given(tokenizer, form):
    text = unicodedata.normalize(form, "Why café 为什么 😀 한국 work")
    [(ids, offsets)] = tokenizer.encode_with_offsets([text])
    assert ids == tokenizer.encode(text, special_tokens=False)
    pieces = [text[start:end] for start, end in dict.fromkeys(offsets)]
    assert "".join(pieces) == text.replace(" ", "")
    assert unicodedata.normalize(form, "é") in pieces
