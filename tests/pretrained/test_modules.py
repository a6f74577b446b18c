"""sentence-transformers' folders give its results, or are refused by name."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import numbaformer as nf
from tests.pretrained.checkpoints import assert_close, edit, make
from tests.tasks.little_data import labelled

WHOLE, SIGMOID = "config_sentence_transformers.json", "torch.nn.modules.activation.Sigmoid"
TEXTS, PAIRS = ["a b c", "d e f g h i"], [("a b", "c d e"), ("f", "g")]


def list_modules(folder, *names, **pooling):
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    edit(folder, "1_Pooling/config.json", word_embedding_dimension=24, **pooling)


def assert_same_scores(folder):
    expected, pipe = CrossEncoder(str(folder)).predict(PAIRS), nf.load(folder)
    pipe.to_transformers(back := folder.with_name("back"))
    assert_close(np.array(pipe.predict(PAIRS)), expected)
    assert_close(np.array(nf.load(back).predict(PAIRS)), expected)
    assert_close(CrossEncoder(str(back)).predict(PAIRS), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"sentence_transformers": {"activation_fn": SIGMOID}},
        {"sbert_ce_default_activation_function": SIGMOID},
    ],
)
def test_a_cross_encoders_activation_is_obeyed_and_written_back(changes, tmp_path):
    make(tmp_path / "in", "Bert", "ForSequenceClassification", id2label={0: "x"})
    edit(tmp_path / "in", **changes)
    assert_same_scores(tmp_path / "in")
    edit(tmp_path / "in", sentence_transformers={"activation_fn": "torch.nn.modules.activation.Tanh"})
    with pytest.raises(nf.InputError, match="activation_fn = 'Tanh'"):
        nf.load(tmp_path / "in")


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()], ids=str)
def test_a_cross_encoders_default_prompt_is_obeyed_and_written_back(activation, tmp_path):
    make(tmp_path / "bare", "Bert", "ForSequenceClassification", id2label={0: "x"})
    options = {"prompts": {"rank": "find: "}, "default_prompt_name": "rank", "activation_fn": activation}
    CrossEncoder(str(tmp_path / "bare"), **options).save(str(tmp_path / "in"), create_model_card=False)
    assert_same_scores(tmp_path / "in")


def assert_same_vectors(folder, texts):
    expected, pipe = SentenceTransformer(str(folder)).encode(texts), nf.load(folder)
    pipe.to_transformers(back := folder.with_name("back"))
    assert_close(pipe.embed(texts), expected)
    assert_close(SentenceTransformer(str(back)).encode(texts), expected)


def test_a_prompt_is_left_out_of_the_mean_and_a_text_is_cut_on_the_left(tmp_path):
    make(folder := tmp_path / "in", "Bert", "Model")
    list_modules(folder, "Transformer", "Pooling", pooling_mode_mean_tokens=True, include_prompt=False)
    edit(folder, WHOLE, prompts={"query": "x y: "}, default_prompt_name="query")
    edit(folder, "tokenizer_config.json", truncation_side="left")
    edit(folder, "sentence_bert_config.json", max_seq_length=9)
    assert_same_vectors(folder, TEXTS)


@pytest.mark.parametrize("head", ["Model", "ForCausalLM"])
def test_a_language_model_with_pooling_is_an_embedder_that_trains_and_exports(head, tmp_path):
    make(folder := tmp_path / "in", "Qwen3", head)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    flags = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    list_modules(folder, "Transformer", "Pooling", "Normalize", **flags)
    assert_same_vectors(folder, TEXTS)
    rows = [(text, text[::-1]) for text, _ in labelled(24)]
    for lora in (None, 2):
        run = tmp_path / f"run {lora}"
        pipe = nf.train("embed", rows, out=run, from_=folder, lora=lora, steps=2, lr=0.01)
        assert abs(pipe.embed(TEXTS) - nf.load(folder).embed(TEXTS)).max() > 0.01
        assert_close(nf.load(run).embed(TEXTS), pipe.embed(TEXTS))
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    assert_close(nf.load(tmp_path / "onnx").embed(TEXTS), pipe.embed(TEXTS))


@pytest.mark.parametrize(
    ("head", "modules", "kind", "message"),
    [
        ("Model", ["Transformer", "Dense"], "ColBERT", "ColBERT"),
        ("Model", ["Transformer", "Dense"], None, "Dense"),
        ("ForMaskedLM", ["MLMTransformer", "SpladePooling"], "SparseEncoder", "SparseEncoder"),
        ("ForMaskedLM", ["MLMTransformer", "SpladePooling"], None, "SpladePooling"),
        ("Model", ["Transformer", "Pooling", "Dense"], "CrossEncoder", "Dense"),
    ],
)
def test_a_module_that_we_do_not_have_is_refused_by_name(head, modules, kind, message, tmp_path):
    make(tmp_path, "Bert", head)
    list_modules(tmp_path, *modules)
    edit(tmp_path, WHOLE, model_type=kind)
    with pytest.raises(nf.InputError, match=message):
        nf.load(tmp_path)


def test_a_module_after_the_pooling_does_not_stop_a_classifier_that_starts_there(tmp_path):
    make(base := tmp_path / "in", "Bert", "Model")
    list_modules(base, "Transformer", "Pooling", "Dense")
    assert len(nf.train("classify", labelled(12), out=tmp_path / "run", from_=base, steps=1).task.labels) == 3
    with pytest.raises(nf.InputError, match="Dense"):
        nf.train("embed", labelled(12), out=tmp_path / "other", from_=base, steps=1)


def test_a_classifier_that_averages_says_that_it_is_for_inference(tmp_path, caplog):
    make(base := tmp_path / "in", "MPNet", "Model")
    list_modules(base, "Transformer", "Pooling")
    pipe = nf.train("classify", labelled(30), out=tmp_path / "run", from_=base, steps=2)
    pipe.to_transformers(tmp_path / "out")
    assert "for inference only" in caplog.text
    assert "for inference only" in (tmp_path / "out/README.md").read_text()
    theirs = transformers.pipeline("text-classification", tmp_path / "out", top_k=None)(TEXTS, batch_size=2)
    for ours in (pipe, nf.load(tmp_path / "out")):
        for found, scores in zip(ours.predict_details(TEXTS), theirs, strict=True):
            assert found["probabilities"] == pytest.approx({s["label"]: s["score"] for s in scores}, abs=2e-4)
