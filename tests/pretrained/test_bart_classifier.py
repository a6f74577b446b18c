"""BART's classifier, whose decoder reads the text again, beside transformers' own."""

import numpy as np
import pytest
import torch
import transformers

import numbaformer as nf
from tests.pretrained.checkpoints import assert_close, assert_same_both_ways, make, outputs
from tests.tasks.little_data import labelled

END = 2
random = np.random.default_rng(0)
BATCH = [[0, *random.integers(5, 100, 46).tolist(), END], [0, 7, 8, END, END, 9, END], [0, END]]
NLI = {0: "contradiction", 1: "neutral", 2: "entailment"}


@pytest.fixture
def theirs(tmp_path):
    labels = {"id2label": NLI, "label2id": {name: i for i, name in NLI.items()}}
    return make(tmp_path / "in", "Bart", "ForSequenceClassification", decoder_layers=3, **labels)


def test_logits_and_gradients_match_transformers(theirs, tmp_path):
    assert_same_both_ways(nf.load(tmp_path / "in").model, theirs, BATCH)


def test_zero_shot_matches_transformers_pipeline(theirs, tmp_path):
    texts, labels = ["a card was lost", "a cord was cost"], ["card", "money"]
    classify = transformers.pipeline("zero-shot-classification", str(tmp_path / "in"))
    pipe = nf.load(tmp_path / "in")
    for text in texts:
        expected = classify(text, labels, hypothesis_template="This example is {}.")
        [found] = pipe.predict_details([text], labels=labels)
        assert found["prediction"] == expected["labels"][0]
        assert found["confidence"] == pytest.approx(expected["scores"][0], abs=1e-4)


def test_texts_of_one_length_get_their_own_logits_one_at_a_time(theirs, tmp_path):
    engine = nf.load(tmp_path / "in").engine
    for ids in ([0, 7, 8, END], [0, 30, 31, END], [0, 50, 9, END]):
        assert_close(engine.logits([ids]), outputs(theirs, [ids]))


def test_its_attention_is_the_encoders(theirs, tmp_path):
    found = nf.load(tmp_path / "in").inspect("a card")
    theirs.set_attn_implementation("eager")
    expected = theirs(torch.tensor([found.ids]), output_attentions=True).encoder_attentions
    assert found.cross == found.decoder == []
    for layer, weights in zip(found.encoder, expected, strict=True):
        assert_close(layer.weights, weights[0])


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=str)
def test_a_tuned_one_is_saved_and_exported_both_ways(theirs, tmp_path, options):
    rows, run = labelled(24), tmp_path / "run"
    nf.train("classify", rows, out=run, from_=tmp_path / "in", steps=3, progress=False, **options)
    pipe = nf.load(run)
    expected = pipe.engine.logits(BATCH)

    nf.export.to_onnx(pipe, tmp_path / "onnx")
    assert_close(nf.load(tmp_path / "onnx").engine.logits(BATCH), expected)
    pipe.to_transformers(tmp_path / "out")
    again = transformers.BartForSequenceClassification.from_pretrained(tmp_path / "out")
    assert_close(outputs(again, BATCH).detach().numpy(), expected)
