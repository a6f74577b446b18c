"""What befell a text reaches the client, on every path."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.pretrained.checkpoints import make
from tests.server.clients import codes, post

THAI, LONG = "ภาษาไทย", "a b " * 99


@pytest.mark.parametrize(
    ("task", "text", "options", "expected"),
    [
        ("classify", THAI, {}, ["unknown_text"]),
        ("classify", LONG, {}, []),
        ("classify", LONG, {"truncate": True}, ["truncated"]),
        ("embed", LONG, {}, ["truncated"]),
        ("embed", THAI, {}, ["unknown_text"]),
        ("lm", "a", {"max_new_tokens": 60, "min_new_tokens": 60}, ["context", "length"]),
    ],
    ids=lambda value: f"{value!a:.12}",
)
def test_each_result_of_predict_has_its_own(task, text, options, expected, in_process):
    [result] = post(in_process(task), "/predict", {"texts": [text], **options})[1]["results"]
    assert sorted(codes(result)) == expected


@pytest.mark.parametrize(("text", "code"), [(THAI, "unknown_text"), ("a " * 49, "context_length_exceeded")])
def test_embeddings_refuse_a_text_that_the_model_cannot_read_whole(text, code, in_process):
    status, found = post(in_process("embed"), "/v1/embeddings", {"input": ["a", text]})
    assert (status, found["error"]["code"], found["error"]["param"]) == (400, code, "input")
    assert "input 1" in found["error"]["message"]


@pytest.mark.parametrize(("task", "options"), [("embed", {}), ("score", {"truncate": True})])
def test_rerank_says_which_document_was_cut_or_not_understood(task, options, in_process):
    _, found = post(in_process(task), "/v1/rerank", {"query": "a", "documents": ["b", LONG, THAI], **options})
    assert {each["index"]: codes(each) for each in found["results"]} == {
        0: [],
        1: ["truncated"],
        2: ["unknown_text"],
    }
    assert codes(found) == ["truncated", "unknown_text"]


def test_a_long_query_ranks_its_documents_as_the_pipeline_does(in_process):
    service, query, documents = in_process("embed"), "a b " * 50_000, list("abcde")
    _, found = post(service, "/v1/rerank", {"query": query, "documents": documents})
    scores = {each["index"]: each["raw_score"] for each in found["results"]}
    assert scores == pytest.approx(dict(service.pipe.rank(query, documents)))
    assert codes(found) == ["truncated"]
    assert post(service, "/v1/rerank", {"query": "a", "documents": []})[1]["results"] == []


def test_a_nan_is_an_error_in_any_encoding(tmp_path, in_process):
    make(tmp_path, "Bert", "Model")
    weights = load_file(tmp_path / "model.safetensors")
    weights["embeddings.LayerNorm.weight"][0] = np.nan
    save_file(weights, tmp_path / "model.safetensors")
    service = in_process(tmp_path)
    for path, body in [
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/embeddings", {"input": "a", "encoding_format": "base64"}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
        ("/predict", {"texts": ["a"]}),
        ("/attention", {"text": "a"}),
    ]:
        _, found = post(service, path, body)
        assert "not numbers" in found["error"]["message"]
