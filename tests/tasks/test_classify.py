import json
from functools import partial

import numpy as np
import pytest
import transformers

import numbaformer as nf
from tests.pretrained.checkpoints import assert_close, make
from tests.tasks.little_data import SMALL, labelled, whole_beside_broken

random = np.random.default_rng(0)


def reviews(count):
    moods = {"Good": ["fine", "great", "好"], "bad": ["awful", "poor", "差"]}
    filler = ["the", "film", "was", "so", "very", "a", "plot"]
    labels = random.choice(list(moods), count).tolist()
    return [(" ".join([*random.choice(filler, 4), random.choice(moods[label])]), label) for label in labels]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify") / "run"
    nf.train("classify", reviews(300), out=folder, epochs=4, max_length=24, **SMALL)
    return folder


def test_it_learns_and_gives_labels_as_spelled_with_probabilities(run):
    pipe = nf.load(run)
    assert pipe.predict(["the plot was great", "", "so\tvery 差"]) == ["Good", "", "bad"]
    [found] = pipe.predict_details(["a very poor film"])
    assert sum(found["probabilities"].values()) == pytest.approx(1)
    assert found["confidence"] == found["probabilities"]["bad"]
    assert pipe.embed(["a film", "so"]).shape == (2, 32)
    assert "valid_accuracy" in json.loads((run / "history.jsonl").read_text().splitlines()[-1])


def test_evaluation_counts_an_unknown_label_as_wrong_and_says_so(run, caplog):
    rows = [("great", " good"), ("poor", "BAD"), ("fine", "bad"), ("awful", "meh"), ("so", "")]
    rows = [(f"the film was very {word}", label) for word, label in rows]
    scores = nf.load(run).evaluate(rows)
    assert (scores["accuracy"], scores["macro_f1"]) == (50, pytest.approx((50 + 200 / 3) / 3))
    assert scores["confusion"]["bad"] == {"bad": 1, "Good": 1, "meh": 0}
    assert scores["labels"]["Good"] == {
        "precision": 50,
        "recall": 100,
        "f1": pytest.approx(200 / 3),
        "support": 1,
    }
    assert "does not know the label(s) meh" in caplog.text
    assert "line 5 of the evaluation data: there is no label" in caplog.text


def test_the_export_agrees_on_short_and_long_texts(run, tmp_path):
    nf.export.to_onnx(nf.load(run), tmp_path / "onnx")
    texts = ["so great", "the " * 40 + "poor", "差"]
    native, exported = (nf.load(folder).predict_details(texts) for folder in (run, tmp_path / "onnx"))
    assert [each["confidence"] for each in exported] == pytest.approx([each["confidence"] for each in native])


def test_a_pairs_order_is_learned(tmp_path):
    rows = [("x", "y y", "forward"), ("y y", "x", "back"), ("x y", "y", "odd")] * 30
    pipe = nf.train("classify", rows, out=tmp_path, steps=300, columns="1,2,3", **SMALL)
    assert pipe.predict(["x\ty y", ("y y", "x"), ["x y", "y"]]) == ["forward", "back", "odd"]
    with pytest.raises(nf.InputError, match=r"line 2 has 1 field.*one tab"):
        pipe.predict(["x\ty", "x y"])


def test_balance_makes_a_rare_label_count(tmp_path):
    rows = [("x", "common")] * 60 + [("y", "common")] * 30 + [("y", "rare")] * 10
    for balance, expected in ((False, "common"), (True, "rare")):
        pipe = nf.train(
            "classify", rows, valid=rows, out=tmp_path / expected, epochs=20, balance=balance, **SMALL
        )
        assert pipe.predict(["x", "y"]) == ["common", expected]


def test_a_label_first_seen_in_validation_is_reported(tmp_path, caplog):
    nf.train("classify", reviews(20), valid=[*reviews(2), ("so so", "meh")], out=tmp_path, steps=1, **SMALL)
    assert "line 3 of the validation data: training has no label meh" in caplog.text


def test_frozen_layers_stay_and_the_result_loads_in_transformers(tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    options = {"from": tmp_path / "in", "freeze": 1, "steps": 5, "progress": False}
    pipe = nf.train("classify", reviews(40), out=tmp_path / "run", **options)
    after = pipe.model.weights()
    for name, values in nf.load(tmp_path / "in").model.weights().items():
        assert np.array_equal(values, after[name]) != ("blocks.1" in name), name

    nf.load(tmp_path / "run").to_transformers(tmp_path / "out")
    [theirs] = transformers.pipeline("text-classification", tmp_path / "out", top_k=None)(["so Poor, 好"])
    ours = pipe.predict_details(["so Poor, 好"])[0]["probabilities"]
    assert_close(
        np.array([ours[each["label"]] for each in theirs]), np.array([each["score"] for each in theirs])
    )


def test_training_on_from_a_classifier_keeps_its_head_only_for_the_same_labels(run, tmp_path):
    before, options = (
        nf.load(run).model.head.weight.numpy(),
        {"from_": run, "steps": 1, "lr": 1e-9, "progress": False},
    )
    same = nf.train("classify", reviews(20), out=tmp_path / "same", **options)
    other = nf.train(
        "classify", [(t, label * 2) for t, label in reviews(20)], out=tmp_path / "other", **options
    )
    assert np.allclose(same.model.head.weight.numpy(), before, atol=1e-6)
    assert not np.allclose(other.model.head.weight.numpy(), before, atol=1e-2)


def test_a_run_may_resume_with_its_updates_cut_into_other_batches(tmp_path, monkeypatch):
    rows, options = labelled(60), {**SMALL, "steps": 12, "save_every": 4, "batch_size": 8}
    whole = whole_beside_broken("classify", rows, tmp_path, monkeypatch, **options)
    resume = partial(nf.train, "classify", rows, out=tmp_path / "broken", resume=True, progress=False)
    with pytest.raises(nf.InputError, match="has batch_size = 8"):
        resume(batch_size=2)
    run, ids = nf.Run(), [[5, 9, 7]]
    resumed, unbroken = (
        each.model(run.tokens(ids)).numpy() for each in (resume(batch_size=2, accumulate=4), whole)
    )
    np.testing.assert_allclose(resumed, unbroken, atol=1e-5)


def test_fine_tuning_resumes_bit_for_bit(run, tmp_path, monkeypatch):
    rows, options = reviews(60), {"from_": run, "freeze": 1, "steps": 12, "save_every": 4, "progress": False}
    whole = nf.train("classify", rows, out=tmp_path / "whole", **options)
    accumulate = nf.Trainer.accumulate
    with monkeypatch.context() as patch:
        patch.setattr(
            nf.Trainer, "accumulate", lambda t, *b: accumulate(t, *b) if t.optimiser.steps < 6 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            nf.train("classify", rows, out=tmp_path / "broken", **options)
    resumed = nf.train("classify", rows, out=tmp_path / "broken", resume=True, progress=False)
    np.testing.assert_equal(resumed.model.weights(), whole.model.weights())


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("lm", {}, "is a Classifier, but lm needs a language model"),
        ("translate", {}, "needs a translator"),
        ("classify", {"width": 8}, "width cannot be set with --from"),
        ("classify", {"max_length": 25}, "reads at most 24 tokens"),
        ("classify", {"freeze": 2}, "at most the model's 1 layers"),
        ("classify", {"from_": None, "freeze": 1}, "needs --from"),
        ("mlm", {"balance": True}, "does not apply to mlm"),
    ],
)
def test_a_start_that_does_not_suit_is_refused(run, task, options, message, tmp_path):
    with pytest.raises(nf.InputError, match=message):
        nf.train(task, reviews(20), out=tmp_path / "run", **{"from_": run, **options})
    assert not (tmp_path / "run").exists()
