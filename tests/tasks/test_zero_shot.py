"""Classifying by the labels' names, beside transformers' pipeline and sentence-transformers."""

import json

import numpy as np
import pandas
import pytest
import transformers
from sentence_transformers import SentenceTransformer

import numbaformer as nf
from tests.pretrained.checkpoints import make

TEXTS = ["my card", "a fee", "hello"]
LABELS = ["lost_card", "fee", "hi"]


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    labels = {0: "contradiction", 1: "neutral", 2: "ENTAILMENT"}
    folder = tmp_path_factory.mktemp("nli")
    indices = {label: i for i, label in labels.items()}
    make(
        folder,
        "Bert",
        "ForSequenceClassification",
        id2label=labels,
        label2id=indices,
        max_position_embeddings=96,
    )
    return folder


def probabilities(found):
    return np.array([list(each["probabilities"].values()) for each in found])


def test_an_embedder_gives_the_nearest_name_or_description(encoder):
    labels = {"lost_card": "", "fee": "a charge", "hi": ""}
    theirs = SentenceTransformer(str(encoder), device="cpu")
    cosines = theirs.similarity(theirs.encode(TEXTS), theirs.encode(["lost card", "a charge", "hi"]))
    found = nf.load(encoder).predict_details(TEXTS, labels=labels)
    np.testing.assert_allclose(probabilities(found), (20 * cosines).softmax(1), atol=1e-4)
    assert [each["prediction"] for each in found] == [LABELS[i] for i in cosines.argmax(1)]


def test_a_model_of_entailment_agrees_with_transformers(nli):
    theirs = transformers.pipeline("zero-shot-classification", str(nli), device="cpu")
    names = ["lost card", "fee", "hi"]
    expected = [dict(zip(each["labels"], each["scores"], strict=True)) for each in theirs(TEXTS, names)]
    found = nf.load(nli).predict_details(TEXTS, labels=LABELS)
    np.testing.assert_allclose(
        probabilities(found), [list(map(each.get, names)) for each in expected], atol=1e-5
    )


@pytest.mark.parametrize("model", ["encoder", "nli"])
def test_a_blank_text_gets_no_label_and_a_long_one_a_notice(model, request):
    blank, long = nf.load(request.getfixturevalue(model)).predict_details([" ", "a " * 500], labels=LABELS)
    assert blank["prediction"] == ""
    assert [notice["code"] for notice in long["notices"]] == ["truncated"]


def test_the_commands_label_a_table_and_evaluate_it(encoder, command):
    pandas.DataFrame({"id": [1, 2, 3], "text": TEXTS}).to_csv("tickets.csv", index=False)
    done = command("predict --labels lost_card,fee,hi --out labelled.csv", encoder, "tickets.csv")
    assert done.status == 0, done.errors
    table = pandas.read_csv("labelled.csv")
    assert list(table.prediction) == nf.load(encoder).predict(TEXTS, labels=LABELS)
    done = command(
        "evaluate --labels lost_card,fee,hi --columns text,prediction --json", encoder, "labelled.csv"
    )
    assert json.loads(done.output)["accuracy"] == 100


def test_an_export_classifies_as_its_embedder_does(encoder, tmp_path):
    nf.export.to_onnx(pipe := nf.load(encoder), tmp_path / "onnx")
    found = [each.predict_details(TEXTS, labels=LABELS) for each in (pipe, nf.load(tmp_path / "onnx"))]
    np.testing.assert_allclose(*map(probabilities, found), atol=1e-3)


def test_what_cannot_be_classified_by_names_is_refused(encoder, nli, tmp_path):
    make(tmp_path, "Bert", "ForSequenceClassification")
    with pytest.raises(nf.InputError, match=r"needs a sentence embedder.*its own labels"):
        nf.load(tmp_path).predict(TEXTS, labels=LABELS)
    with pytest.raises(nf.InputError, match=r"cannot spell the label '退款'.*multilingual"):
        nf.load(encoder).predict(TEXTS, labels=["fee", "退款"])
    with pytest.raises(nf.InputError, match="half of the model's"):
        nf.load(nli).predict(TEXTS, labels={"fee": "a " * 60, "hi": ""})


def test_a_published_model_of_entailment_agrees_with_transformers(request):
    if not request.config.getoption("--downloads"):
        pytest.skip("it needs --downloads")
    name, names = "cross-encoder/nli-MiniLM2-L6-H768", ["lost card", "refund", "login"]
    theirs = transformers.pipeline("zero-shot-classification", name, device="cpu")(
        "I want my money back", names
    )
    [found] = nf.load(name).predict_details(["I want my money back"], labels=names)
    assert found["probabilities"] == pytest.approx(
        dict(zip(theirs["labels"], theirs["scores"], strict=True)), abs=1e-4
    )
    assert found["prediction"] == "refund"
