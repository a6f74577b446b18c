import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import numbaformer as nf
from numbaformer.models.matching import Match
from tests.pretrained.checkpoints import assert_close
from tests.tasks.little_data import assert_resumes_exactly, labelled, noise, readme_program

LETTERS, DIGITS = "abcdefghij", "0123456789"


def triplets(count, seed=0):
    """A letter goes with the digit of its place."""
    random = np.random.default_rng(seed)

    def text(symbols, i):
        return " ".join([symbols[i % 10]] * 2 + noise(random, 3))

    return [(text(LETTERS, i), text(DIGITS, i), text(DIGITS, i + 1 + i // 10 % 9)) for i in range(count)]


KINDS = {
    "pairs": lambda n, seed: [row[:2] for row in triplets(n, seed)],
    "triplets": triplets,
    "scored": lambda n, seed: [
        (a, c if i % 3 else b, 1 if i % 3 else 4.5) for i, (a, b, c) in enumerate(triplets(n, seed))
    ],
    "labelled": lambda n, seed: [
        (row[i // 10 % 2], f"class_{i % 10}") for i, row in enumerate(triplets(n, seed))
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_teaches_it(kind, encoder, tmp_path):
    pipe = nf.train(
        "embed", KINDS[kind](300, 0), out=tmp_path, from_=encoder, lr=1e-2, epochs=8, progress=False
    )
    test, name = KINDS[kind](30 if kind == "scored" else 20, 1), "spearman" if kind == "scored" else "mrr"
    assert pipe.evaluate(test)[name] > nf.load(encoder).evaluate(test)[name] + 20


def test_sentence_transformers_and_onnx_give_its_vectors_with_its_prompts(encoder, tmp_path, command):
    SentenceTransformer(
        str(encoder), prompts={"query": "q: ", "document": "d: "}, default_prompt_name="query"
    ).save("in")
    pipe = nf.train("embed", triplets(40), out="run", from_="in", steps=3, progress=False)
    pipe.to_transformers("out")
    nf.export.to_onnx(pipe, "onnx")
    theirs, texts = SentenceTransformer("out"), ["a b", "好 1", "2 2 x"]
    for ours in map(nf.load, ("run", "out", "onnx")):
        assert_close(ours.embed(texts), theirs.encode(texts))
        assert_close(ours.embed(texts, prompt="document"), theirs.encode(texts, prompt_name="document"))
        assert_close(ours.embed(texts, prefix="x "), theirs.encode(texts, prompt="x "))
        expected = theirs.similarity(theirs.encode_query(["a"]), theirs.encode_document(texts))[0]
        assert ours.rank("a", texts, top_k=2) == [
            (i, pytest.approx(expected[i].item(), abs=1e-5))
            for i in expected.argsort(descending=True)[:2].tolist()
        ]
    assert_close(
        np.array(eval(command("embed run --prompt document", stdin="a b").output)),
        theirs.encode("d: a b", prompt=""),
    )
    assert pipe.rank("a", []) == []
    with pytest.raises(nf.InputError, match=r"no prompt 'passage'; it has (query, document|document, query)"):
        pipe.embed(texts, prompt="passage")


def loss_of(pipe, rows, **fields):
    pipe.model.sentence_pooling = pipe.task.pooler
    ids = [pipe.tokenizer.encode_batch(row) for row in rows]
    return float(
        pipe.model.loss(nf.Run(), [row[0] for row in ids], [Match(*row[1:], **fields) for row in ids])
    )


def test_the_loss_is_sentence_transformers_and_no_duplicate_is_a_negative(encoder):
    pipe, theirs, rows = nf.load(encoder), SentenceTransformer(str(encoder)).eval(), triplets(6)
    with torch.no_grad():
        expected = MultipleNegativesRankingLoss(theirs)(
            [theirs.preprocess(list(c)) for c in zip(*rows, strict=True)], None
        )
    assert loss_of(pipe, rows) == pytest.approx(expected.item(), rel=1e-4)
    assert loss_of(pipe, rows * 2) == pytest.approx(expected.item(), rel=1e-4)
    for rows in ([("a", "1"), ("b", "1")], [("a", "1"), ("a", "2")], [("a", "b"), ("b", "a")]):
        assert loss_of(pipe, rows) == pytest.approx(0, abs=1e-6)
    assert loss_of(pipe, [("a", "1"), ("b", "2")], label=0) == pytest.approx(0, abs=1e-6)


def test_retrieval_is_scored_among_the_distinct_answers(encoder):
    pipe, rows = nf.load(encoder), [row[:2] for row in triplets(25)]
    ranked = [[i for i, _ in pipe.rank(query, [answer for _, answer in rows])] for query, _ in rows]
    ranks = np.array([order.index(i) + 1 for i, order in enumerate(ranked)])
    scores = pipe.evaluate([("Answer", "Question"), *(row[::-1] for row in rows * 2)])
    assert [scores[name] / 100 for name in ("recall_at_1", "recall_at_10", "mrr")] == pytest.approx(
        [np.mean(ranks == 1), np.mean(ranks <= 10), np.mean(1 / ranks)]
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*KINDS["pairs"](30, 0), ("a", "")], "row 31 of .* has no text in the column 2"),
        ([*triplets(30), ("a", "b", "b")], "row 31 of .* same text"),
        ([*KINDS["scored"](30, 0), ("a", "b", "close")], "row 31 of .* not a number"),
        ([(a, b, "yes" if i % 2 else "no") for i, (a, b, _) in enumerate(triplets(30))], "pairs with labels"),
        ([("text", "label"), *((text, "same") for text, _ in labelled(30))], "the same label"),
    ],
)
def test_bad_data_is_named(rows, message, encoder, tmp_path):
    with pytest.raises(nf.InputError, match=message):
        nf.train("embed", rows, out=tmp_path, from_=encoder, progress=False)


@pytest.mark.parametrize("kind", ["labelled", "scored"])
def test_it_resumes_exactly(kind, encoder, tmp_path, monkeypatch):
    assert_resumes_exactly("embed", KINDS[kind](70, 0), tmp_path, monkeypatch, from_=encoder)


def with_fields(folder, **fields):
    pipe = nf.load(folder)
    pipe.task = replace(pipe.task, **fields)
    return pipe


@pytest.mark.parametrize(("pooling", "mode", "side"), [("mean", "mean", "left"), ("first", "cls", "right")])
def test_a_prompt_that_is_not_pooled_and_the_truncation_side_are_obeyed(
    pooling, mode, side, encoder, tmp_path
):
    prompts, texts = {"query": "q: ", "document": "a doc: "}, ["a b", "c d " * 40 + "z"]
    theirs = SentenceTransformer(str(encoder), prompts=prompts, default_prompt_name="query").eval()
    theirs[1].include_prompt, theirs[1].pooling_mode, theirs.tokenizer.truncation_side = False, mode, side
    fields = {"prompts": prompts, "default_prompt": "query", "pooling": pooling, "truncation_side": side}
    pipe = with_fields(encoder, include_prompt=False, **fields)
    program = readme_program(pipe, tmp_path / "onnx")
    assert_close(np.array(list(map(program, texts))), theirs.encode(texts))
    for ours in (pipe, nf.load(tmp_path / "onnx")):
        assert_close(ours.embed(texts), theirs.encode(texts))
        assert_close(ours.embed(texts, prompt="document"), theirs.encode_document(texts))

    rows = [row[:2] for row in triplets(8)]
    ranks = [[i for i, _ in pipe.rank(query, [each for _, each in rows])] for query, _ in rows]
    mrr = np.mean([1 / (order.index(i) + 1) for i, order in enumerate(ranks)])
    assert pipe.evaluate(rows)["mrr"] == pytest.approx(100 * mrr)

    pipe.save(tmp_path / "saved")
    nf.train("embed", rows, valid=rows, out=tmp_path / "run", from_=tmp_path / "saved", steps=1, lr=1e-9)
    sides = list(zip(zip(*rows, strict=True), prompts.values(), strict=True))
    with torch.no_grad():
        batches = [theirs.preprocess(list(texts), prompt=prompt) for texts, prompt in sides]
        expected = MultipleNegativesRankingLoss(theirs)(batches, None).item()
    last = json.loads((tmp_path / "run" / "history.jsonl").read_text().splitlines()[-1])
    assert last["valid_loss"] == pytest.approx(expected, rel=1e-4)


def test_rank_gives_documents_no_prompt_if_theirs_is_empty_and_takes_prefixes(encoder, tmp_path):
    plain, texts = nf.load(encoder), ["a b", "c"]
    pipe = with_fields(encoder, prompts={"query": "q: ", "document": ""}, default_prompt="query")
    assert pipe.rank("x", texts) == plain.rank("q: x", texts)
    prefixed = plain.rank("e: x", [f"p: {text}" for text in texts])
    assert pipe.rank("x", texts, query_prefix="e: ", document_prefix="p: ") == prefixed

    pipe.save(tmp_path / "stored")  # as a version wrote it that trained documents with the default prompt
    config = json.loads((tmp_path / "stored/config.json").read_text())
    del config["task_config"]["default_fills_in"]
    (tmp_path / "stored/config.json").write_text(json.dumps(config))
    assert nf.load(tmp_path / "stored").rank("x", texts) == plain.rank("q: x", [f"q: {t}" for t in texts])


def test_embeddings_that_are_not_numbers_are_an_error(encoder):
    pipe = nf.load(encoder)
    table = pipe.model.parameters()["embedding.table"]
    table.assign(np.full(table.shape, np.nan, np.float32))
    with pytest.raises(nf.InputError, match="not numbers"):
        pipe.embed(["a"])
