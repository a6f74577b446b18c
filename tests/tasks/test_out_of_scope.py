"""`in_scope`, `--reject`, and accuracy against coverage."""

import json

import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import roc_auc_score

import numbaformer as nf
from numbaformer.inference.scope import Scope
from numbaformer.recipes.out_of_scope import scope_of_frozen
from numbaformer.training.metrics import coverage
from tests.pretrained.checkpoints import edit
from tests.tasks.little_data import SMALL, TOPICS, topical, whole_beside_broken

STRANGE = ["1 2 3 4 5", "! ? ! ?", "k k k j", "9 , 8 , 7"]


def rows(count, seed=0):
    random, topics = np.random.default_rng(seed), list(TOPICS)
    words = (" ".join(random.choice(list("uvwxyz"), 3)) for _ in range(count))
    return [
        (f"{text} " + " ".join([TOPICS[topics[i % 3]]] * 4), topics[i % 3]) for i, text in enumerate(words)
    ]


TEXTS = [text for text, _ in rows(200, seed=1)]


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    nf.train("classify", rows(90), from_=encoder, out=(out := tmp_path_factory.mktemp("run")), progress=False)
    return out


def in_scope(pipe, texts):
    return np.array([each["in_scope"] for each in pipe.predict_details(texts)])


def test_the_distance_is_mahalanobis():
    random = np.random.default_rng(0)
    centres, x = random.standard_normal((3, 8), "f") / 3, random.standard_normal((5, 8), "f")
    axes, variances = np.linalg.qr(random.standard_normal((8, 8)))[0], np.array([9, 4, 1, 1, 1, 1, 1, 1])
    scope = Scope(centres, (axes[:, :2] * np.sqrt(1 - 1 / variances[:2])).T.astype("f"))
    differences = (x / np.linalg.norm(x, axis=1, keepdims=True))[:, None] - centres
    inverse = np.linalg.inv(axes * variances @ axes.T)
    expected = np.einsum("rcv,vw,rcw->rc", differences, inverse, differences).min(1)
    np.testing.assert_allclose(scope.distances(x), expected, rtol=1e-4)


def test_nineteen_in_twenty_new_rows_are_kept():
    kept = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        labels = random.integers(4, size=600)
        features = (random.standard_normal((4, 256))[labels] + random.standard_normal((600, 256))).astype("f")
        scope = scope_of_frozen(features[:200], np.eye(4, dtype=bool)[labels[:200]])
        kept.append(np.mean(scope.of(features[200:]) >= 0.5))
    assert 0.935 < np.mean(kept) < 0.975


def test_strange_texts_are_rejected_and_usual_ones_keep_their_labels(folder):
    pipe = nf.load(folder)
    assert pipe.predict(STRANGE, reject="other") == ["other"] * 4
    assert np.mean(np.array(pipe.predict(TEXTS, reject="other")) == pipe.predict(TEXTS)) > 0.88
    rejected, blank = pipe.predict_details([STRANGE[0], ""], reject="other")
    assert rejected["confidence"] == 1 - rejected["in_scope"]
    assert blank["prediction"] == ""


def test_a_long_text_has_a_scope_too(folder):
    usual, strange = in_scope(nf.load(folder), [" ".join(TEXTS[:90:3]), " ".join(STRANGE * 30)])
    assert strange < usual


@pytest.mark.parametrize("int8", [False, True])
def test_the_graph_gives_it_with_none_of_our_code(folder, tmp_path, int8):
    pipe, texts = nf.load(folder), TEXTS[:6] + STRANGE
    nf.export.to_onnx(pipe, tmp_path / "onnx", int8=int8)
    session, found = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx"), []
    for text in texts:
        ids = np.array([pipe.tokenizer.encode(text)])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        found += session.run(["in_scope"], feeds)[0].tolist()
    assert session.get_outputs()[0].name == "logits"
    np.testing.assert_allclose(found, in_scope(pipe, texts), atol=0.15 if int8 else 1e-3)
    np.testing.assert_allclose(in_scope(nf.load(tmp_path / "onnx"), texts), found, atol=1e-3)


def test_evaluate_counts_a_rejected_stranger_as_right(folder, command):
    data = [*rows(60, seed=2), *((text, "weather") for text in [*STRANGE, TEXTS[0]])]
    with open("rows.csv", "w", encoding="utf-8") as file:
        file.writelines(f'"{text}",{label}\n' for text, label in [("text", "label"), *data])
    scores = json.loads(command("evaluate --json --reject other", folder, "rows.csv").output)
    found, is_known = in_scope(nf.load(folder), [text for text, _ in data]), np.arange(65) < 60
    assert scores["labels"]["other"]["recall"] == scores["out_of_scope_rejected"] == 80
    assert scores["in_scope_kept"] == pytest.approx(100 * np.mean(found[:60] >= 0.5))
    assert scores["scope_auroc"] == pytest.approx(100 * roc_auc_score(is_known, found), abs=0.5)
    assert "Accuracy against coverage" in command("evaluate", folder, "rows.csv").output


def test_coverage_leaves_out_the_least_sure():
    curve = coverage(np.arange(1, 11) / 10, np.arange(10) >= 2)
    assert [round(each["coverage"]) for each in curve] == [100, 90, 80, 70, 60, 50, 30]
    assert curve[0] == {"coverage": 100, "accuracy": 80, "least_confidence": 10}
    assert curve[2] == {"coverage": 80, "accuracy": 100, "least_confidence": 30}


@pytest.mark.parametrize(
    "options", [{"lora": 2, "epochs": 2}, {"valid": rows(30, 3)}, {"labels": list(TOPICS)}]
)
def test_other_runs_store_the_scope_that_they_return(options, encoder, tmp_path):
    pipe = nf.train("classify", rows(45), from_=encoder, out=tmp_path, progress=False, **options)
    assert in_scope(pipe, STRANGE).max() < 0.5 < np.median(in_scope(pipe, TEXTS))
    np.testing.assert_allclose(in_scope(nf.load(tmp_path), TEXTS), in_scope(pipe, TEXTS), atol=1e-3)


def test_a_text_of_several_labels_gets_the_name_alone(tmp_path):
    pipe = nf.train("classify", topical(300), out=tmp_path, steps=100, **SMALL)
    pipe = nf.Pipeline(type(pipe.task)(**stricter(pipe.task)), pipe.engine)
    assert pipe.predict(["u v c"], reject="other") == [["other"]]


def stricter(task):
    fields = task.describe()["task_config"]
    return {**fields, "tokenizer": task.tokenizer, "scope": {**fields["scope"], "limit": -1.0}}


def test_a_correction_brings_its_texts_into_scope(folder, tmp_path):
    added = [(f"1 2 3 {i} {i}", "numbers") for i in range(6)]
    pipe = nf.train("classify", added, from_=folder, out=tmp_path, progress=False)
    assert pipe.predict(["1 2 3 4 4"], reject="other") == ["numbers"]
    assert (in_scope(pipe, TEXTS) >= in_scope(nf.load(folder), TEXTS) - 1e-3).all()


def test_a_resumed_run_finds_the_same_scope_and_an_unfinished_one_has_none(encoder, tmp_path, monkeypatch):
    whole = whole_beside_broken("classify", rows(45), tmp_path, monkeypatch, from_=encoder, epochs=2)
    resumed = nf.train("classify", rows(45), out=tmp_path / "broken", resume=True, progress=False)
    assert resumed.task.scope == whole.task.scope is not None

    monkeypatch.setattr("numbaformer.training.fit.Fit.run", lambda *_: None)
    nf.train("classify", rows(45), out=tmp_path / "broken", resume=True, epochs=3, progress=False)
    with pytest.raises(nf.InputError, match="reject needs"):
        nf.load(tmp_path / "broken").predict(TEXTS, reject="other")


def test_a_damaged_scope_is_named(folder, tmp_path):
    pipe = nf.load(folder)
    pipe.save(tmp_path)
    edit(tmp_path, task_config={**pipe.task.describe()["task_config"], "scope": {"width": 3}})
    with pytest.raises(nf.InputError, match=r"scope in config\.json is damaged"):
        nf.load(tmp_path).predict_details(TEXTS)
