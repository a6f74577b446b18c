"""A reranker on an embedder's pairs."""

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.data.keywords import Keywords
from numbaformer.tasks.common.reranking import Rivals, queries_of
from tests.pretrained.checkpoints import make
from tests.tasks.little_data import assert_resumes_exactly


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    make(
        folder := tmp_path_factory.mktemp("reranker"), "Bert", "ForSequenceClassification", id2label={0: "x"}
    )
    return folder


def triplets(count, first=0):
    """A match has a g where a negative has a b."""
    return [
        {"query": f"q {i}", "positive": f"g g {i}", "negative": f"b b {i}"}
        for i in range(first, first + count)
    ]


def test_keywords_find_the_documents_with_the_rarest_shared_words():
    keywords = Keywords(["the card is lost", "the fee is high", "the sky", "我的卡丢了"])
    assert keywords.search("Is the FEE due?", 2) == [1, 0]
    assert keywords.search("卡丢了abc", 5) == [3]
    assert keywords.search("!", 5) == []


def test_no_match_of_a_query_is_its_rival_and_its_own_negatives_come_first():
    rows = [
        (("a b", "a b c", "x"), None, 1),
        (("d", "a d", "y"), None, 2),
        (("a b", "a b e", "a b e"), None, 3),
    ]
    queries = queries_of(rows, "training")
    assert Rivals(queries).of(queries[0], 9) == ["x", "a d", "y"]


def test_evaluate_ranks_each_match_among_the_files_answers(reranker):
    rows = [{"question": f"q {i}", "answer": f"a {i} {i * i}"} for i in range(12)]
    pipe, answers = nf.load(reranker), [row["answer"] for row in rows]
    ranks = np.array(
        [1 + [j for j, _ in pipe.rank(row["question"], answers)].index(i) for i, row in enumerate(rows)]
    )
    scores = pipe.evaluate(rows)
    assert (scores["mrr"], scores["candidates"]) == pytest.approx((100 * np.mean(1 / ranks), 12))


def test_training_puts_the_match_above_its_negative(reranker, tmp_path):
    nf.train("score", triplets(40), from_=reranker, out=tmp_path, lr=3e-3, epochs=4, progress=False)
    pipe = nf.load(tmp_path)
    assert all(pipe.rank(row["query"], [row["negative"], row["positive"]])[0][0] for row in triplets(20, 50))
    assert "valid_mrr" in (tmp_path / "history.jsonl").read_text()


def test_it_resumes_exactly(reranker, tmp_path, monkeypatch):
    assert_resumes_exactly("score", triplets(20), tmp_path, monkeypatch, from_=reranker, epochs=1)


def test_scores_and_matches_do_not_mix(reranker, tmp_path):
    scored = [{"sentence1": f"q {i}", "sentence2": f"g {i}", "score": i % 3} for i in range(9)]
    for data, valid in ((scored, triplets(9)), (triplets(9), scored)):
        with pytest.raises(nf.InputError, match="pairs that match"):
            nf.train("score", data, valid=valid, from_=reranker, out=tmp_path / "run")
