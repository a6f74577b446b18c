"""Embeddings and reranking, at the sizes that retrieval libraries send."""

import json
from contextlib import closing

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.server import limits
from numbaformer.server.service import Service
from tests.pretrained.checkpoints import edit, make
from tests.server.clients import codes, post

DOCUMENTS = ["a", "b c", "d e f"]
LONG = "a b c. " * 30 + "d e f. " * 30


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
@pytest.mark.parametrize(("task", "scaled"), [("embed", lambda cosine: (1 + cosine) / 2), ("score", sigmoid)])
def test_relevance_runs_from_0_to_1_beside_the_models_own_score(task, scaled, path, in_process):
    service = in_process(task)
    results = post(service, path, {"query": "b", "documents": DOCUMENTS, "top_n": 2})[1]["results"]
    assert [(each["index"], each["raw_score"]) for each in results] == service.pipe.rank("b", DOCUMENTS, 2)
    assert [each["relevance_score"] for each in results] == pytest.approx(
        [scaled(each["raw_score"]) for each in results]
    )


def test_a_reranker_that_gives_probabilities_gets_no_second_sigmoid(in_process, tmp_path):
    make(tmp_path, "Bert", "ForSequenceClassification", id2label={0: "LABEL_0"})
    edit(
        tmp_path,
        "config.json",
        sentence_transformers={"activation_fn": "torch.nn.modules.activation.Sigmoid"},
    )
    results = post(in_process(tmp_path), "/v2/rerank", {"query": "b", "documents": DOCUMENTS})[1]["results"]
    assert [each["relevance_score"] for each in results] == [each["raw_score"] for each in results]


def test_max_tokens_per_doc_cuts_a_document_and_says_so(in_process):
    body = {"query": "b", "documents": ["d e", "d e f a b"], "max_tokens_per_doc": 2}
    whole, cut = post(in_process("embed"), "/v2/rerank", body)[1]["results"]
    assert (whole["raw_score"], codes(whole), codes(cut)) == (cut["raw_score"], [], ["truncated"])


@pytest.mark.parametrize("task", ["classify", "tag", "chat"])
def test_only_an_embedder_gives_embeddings(task, in_process):
    status, found = post(in_process(task), "/v1/embeddings", {"input": "a"})
    assert (status, found["error"]["param"]) == (400, "model")


def test_a_long_input_is_refused_with_the_settings_to_change_or_is_read_in_passages(folders, in_process):
    error = post(in_process("embed"), "/v1/embeddings", {"input": ["a", LONG]})[1]["error"]
    assert all(words in error["message"] for words in ("input 1", "chunk_size=", "--split-long-inputs"))

    with closing(Service(nf.load(folders / "embed"), "", splits_long_inputs=True)) as service:
        short, long = post(service, "/v1/embeddings", {"input": ["a", LONG]})[1]["data"]
    passages = [LONG[start:end] for start, end in service.pipe.passages(LONG)]
    weights = [len(service.pipe.tokenizer.encode(each)) for each in passages]
    expected = np.average(service.pipe.embed(passages), axis=0, weights=weights)
    np.testing.assert_allclose(long["embedding"], expected, atol=1e-6)
    np.testing.assert_allclose(short["embedding"], service.pipe.embed(["a"])[0], atol=1e-6)


def test_a_body_of_megabytes_is_read_in_parts_and_keeps_its_order(in_process):
    service, texts = in_process("embed"), [" " * 4000 + "a " * (1 + i % 7) for i in range(400)]
    found = post(service, "/v1/embeddings", {"input": texts})[1]["data"]
    np.testing.assert_allclose([each["embedding"] for each in found], service.pipe.embed(texts), atol=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("value", [[], "", 0])
def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(value, encoding, in_process):
    body = json.dumps({"input": "a", "user": [value] * (limits.VALUES + 1)}).encode(encoding)
    status, found = post(in_process("embed"), "/v1/embeddings", body)
    assert (status, "JSON values" in found["error"]["message"]) == (400, encoding == "utf-8")


def test_commas_and_quotes_in_a_text_are_no_values(in_process):
    body = {"input": "a", "user": '\\",[' * limits.VALUES}
    assert post(in_process("embed"), "/v1/embeddings", body)[0] == 200
