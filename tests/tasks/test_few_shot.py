import json
import logging
import re
import tomllib

import numpy as np
import pytest
import transformers

import numbaformer as nf
from tests.pretrained.checkpoints import make
from tests.tasks.little_data import SMALL, assert_resumes_exactly, labelled


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    nf.train(
        "classify",
        labelled(60),
        out=(folder := tmp_path_factory.mktemp("few")),
        from_=encoder,
        progress=False,
    )
    return folder


def test_few_rows_are_cross_validated_and_then_all_learned(encoder, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    pipe = nf.train(
        "classify", [*labelled(15), ("q q q", "lonely")], out=tmp_path, from_=encoder, progress=False
    )
    used = tomllib.loads((tmp_path / "run.toml").read_text())
    assert (used["folds"], used["probe"], used["epochs"]) == (5, True, 6)
    assert f"On {len(set(labelled(15)))} held-out rows" in caplog.text
    assert pipe.predict(["q q q"]) == ["lonely"]
    assert pipe.evaluate(labelled(60, seed=1))["accuracy"] > 90
    assert nf.load(tmp_path).predict_details(["u c"]) == pipe.predict_details(["u c"])


def test_labels_that_the_text_does_not_tell_get_no_confidence(encoder, tmp_path):
    random = np.random.default_rng(0)
    rows = [
        (" ".join(random.choice(list("abcdefghijklmnop"), 6)), str(random.integers(2))) for _ in range(900)
    ]
    pipe = nf.train("classify", rows[:200], out=tmp_path, from_=encoder, progress=False)
    assert pipe.evaluate(rows[200:])["ece"] < 8


def test_a_poor_probe_is_fine_tuned_though_a_handful_of_rows_cannot_show_the_gain(encoder, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rows = [(text, str(i % 2)) for i, (text, _) in enumerate(labelled(30))]
    nf.train("classify", rows, out=tmp_path, from_=encoder, progress=False)
    assert "Fine-tuning on all the rows" in caplog.text


def test_a_good_probe_is_fine_tuned_where_that_does_no_harm(encoder, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    nf.train("classify", labelled(30), out=tmp_path, from_=encoder, progress=False)
    assert "100.0 with the encoder frozen" in caplog.text
    assert "Fine-tuning on all the rows" in caplog.text


def test_texts_that_are_all_alike_get_even_odds(encoder, tmp_path):
    pipe = nf.train("classify", [("u", "0"), ("u", "1")] * 5, out=tmp_path, from_=encoder, progress=False)
    assert pipe.predict_details(["u"])[0]["confidence"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("rows", "valid"),
    [(60, None), (150, None), (60, labelled(60, seed=1))],
    ids=["handful", "folds", "valid"],
)
def test_fine_tuning_that_does_harm_is_not_kept(encoder, rows, valid, tmp_path):
    pipe = nf.train(
        "classify", labelled(rows), valid=valid, out=tmp_path, from_=encoder, lr=3.0, progress=False
    )
    after = pipe.model.weights()
    for name, values in nf.load(encoder).model.weights().items():
        np.testing.assert_array_equal(after[name], values)
    assert pipe.evaluate(labelled(60, seed=2))["accuracy"] > 90


@pytest.mark.parametrize(("lr", "held_out"), [(3e-3, 100), (1e-9, 200)])
def test_cross_validation_ends_once_fine_tuning_has_clearly_won(encoder, lr, held_out, tmp_path, caplog):
    """One word in thirteen tells the label, so a mean of them all blurs it."""
    caplog.set_level(logging.INFO)
    random, noise = np.random.default_rng(0), list("cdefghijklmnopqrstuvwxyz")
    rows = [
        (" ".join(random.permutation([*random.choice(noise, 12), "ab"[i % 2]])), str(i % 2))
        for i in range(250)
    ]
    nf.train("classify", rows, out=tmp_path, from_=encoder, lr=lr, progress=False)
    assert f"On {held_out} held-out rows" in caplog.text


def test_a_rare_labels_rows_are_never_held_out(encoder, tmp_path):
    rows = [*labelled(6)[:2] * 10, *((f"q {i}", f"rare {i // 2}") for i in range(180))]
    nf.train("classify", rows, out=tmp_path, from_=encoder, steps=1, progress=False)
    first = json.loads((tmp_path / "history.jsonl").read_text())
    assert first["valid_accuracy"] == 100


def test_it_resumes_exactly(encoder, tmp_path, monkeypatch):
    assert_resumes_exactly("classify", labelled(30), tmp_path, monkeypatch, from_=encoder)


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "MPNet", "ModernBert"])
def test_transformers_computes_the_mean_pooled_classifier(family, tmp_path):
    make(tmp_path / "in", family, "Model")
    pipe = nf.train(
        "classify", labelled(30), out=tmp_path / "run", from_=tmp_path / "in", steps=3, progress=False
    )
    pipe.to_transformers(tmp_path / "out")
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    texts = ["u c f", "x y z f and more"]
    theirs = transformers.pipeline("text-classification", tmp_path / "out", top_k=None)(texts)
    for folder in ("run", "out", "onnx"):
        for ours, scores in zip(nf.load(tmp_path / folder).predict_details(texts), theirs, strict=True):
            assert ours["probabilities"] == pytest.approx({s["label"]: s["score"] for s in scores}, abs=2e-4)


def test_evaluation_says_what_to_look_at(run, command):
    rows = [*labelled(30, seed=3), ("\x1b[31m c c c", "fees"), ("c c", "fees"), ("f f", "好")]
    scores = nf.load(run).evaluate(rows)
    assert scores["accuracy_interval"][0] < scores["accuracy"] < scores["accuracy_interval"][1]
    assert scores["confusions"][0] == {"true": "fees", "predicted": "card", "rows": 2}
    assert {31, 32, 33} <= {each["line"] for each in scores["mistakes"]}
    details = nf.load(run).predict_details([text for text, _ in rows])
    gaps = np.array(
        [each["confidence"] - (each["prediction"] == row[1]) for each, row in zip(details, rows, strict=True)]
    )
    bins = np.array([int(10 * each["confidence"] - 1e-9) for each in details])
    assert scores["ece"] == pytest.approx(100 * sum(abs(gaps[bins == i].sum()) for i in range(10)) / 33)

    with open("test.tsv", "w", encoding="utf-8") as file:
        file.writelines(f"{text}\t{label}\n" for text, label in rows)
    printed = command("evaluate", run, "test.tsv").output
    assert all(
        part in printed for part in ("95% interval", "commonest confusions", "\\x1b[31m c", "Calibration")
    )
    for picture in ("confusion", "reliability"):
        assert command("plot", picture, run, "test.tsv", "--out", f"{picture}.png").status == 0
    cells = [text.get_text() for text in nf.plots.confusion(scores).axes[0].texts]
    assert sum(map(int, cells)) == 33
    curve = nf.plots.reliability(scores).axes[0].lines[1]
    assert list(curve.get_ydata()) == [each["accuracy"] for each in scores["reliability"]]


def test_a_model_of_ones_own_keeps_the_head_that_it_learned(tmp_path):
    class Doubled(nf.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return 2 * self.inner(x)

    def build(config, labels):
        model = nf.Classifier(config, labels)
        model.head = Doubled(model.head)
        return model

    pipe = nf.train(
        "classify", labelled(60), valid=labelled(30, 1), out=tmp_path, model=build, steps=60, **SMALL
    )
    assert pipe.evaluate(labelled(30, 2))["accuracy"] > 90


def test_a_run_that_diverges_leaves_no_model_in_the_way(encoder, tmp_path):
    options = {"valid": labelled(30, 1), "out": tmp_path, "from_": encoder, "progress": False}
    with pytest.raises(nf.InputError, match="try an --lr below"):
        nf.train("classify", labelled(60), lr=1e30, **options)
    nf.train("classify", labelled(60), **options)


def make_embedder(folder, family="Bert"):
    make(folder, family, "Model")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    (folder / "modules.json").write_text(
        json.dumps([{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules])
    )
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


def test_an_embedder_learns_to_compare_a_few_pairs_and_resumes_exactly(tmp_path, monkeypatch, caplog):
    """Some texts are longer than the model reads."""
    caplog.set_level(logging.INFO, "numbaformer")
    rows = [(text, text[::-1] * (1 + 9 * (i % 4)), label) for i, (text, label) in enumerate(labelled(30))]
    assert_resumes_exactly("classify", rows, tmp_path, monkeypatch, from_=make_embedder(tmp_path / "in"))
    assert "Learning to compare" in caplog.text


@pytest.mark.parametrize("family", ["Bert", "Roberta", "MPNet"])
def test_transformers_computes_the_classifier_of_a_few_pairs(family, tmp_path):
    rows, base = (
        [(text, text[::-1], label) for text, label in labelled(15)],
        make_embedder(tmp_path / "in", family),
    )
    pipe = nf.train("classify", rows, out=tmp_path / "run", from_=base, progress=False)
    assert tomllib.loads((tmp_path / "run/run.toml").read_text())["probe"]
    pipe.to_transformers(tmp_path / "out")
    classifier = transformers.pipeline("text-classification", tmp_path / "out", top_k=None)
    theirs = {each["label"]: each["score"] for each in classifier({"text": "u c", "text_pair": "f f x"})}
    assert pipe.predict_details([("u c", "f f x")])[0]["probabilities"] == pytest.approx(theirs, abs=2e-4)


@pytest.mark.parametrize("options", [{"steps": 2}, {"probe": False}])
def test_a_budget_or_no_probe_leaves_out_the_comparing(options, tmp_path, caplog):
    caplog.set_level(logging.INFO, "numbaformer")
    rows = [(text, text[::-1], label) for text, label in labelled(15)]
    nf.train(
        "classify",
        rows,
        out=tmp_path / "run",
        from_=make_embedder(tmp_path / "in"),
        progress=False,
        **options,
    )
    assert "Learning to compare" not in caplog.text


def test_pairs_get_no_probe_on_a_base_that_is_no_embedder(encoder, tmp_path):
    rows = [(text, text[::-1], label) for text, label in labelled(15)]
    nf.train("classify", rows, out=tmp_path, from_=encoder, progress=False)
    used = tomllib.loads((tmp_path / "run.toml").read_text())
    assert (used["probe"], used["folds"]) == (False, 5)


@pytest.mark.parametrize(
    ("rows", "options", "expected"), [(15, {}, 9), (15, {"max_length": 20}, 20), (1100, {}, None)]
)
def test_few_rows_are_read_at_the_length_that_the_base_was_trained_on(rows, options, expected, tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    (tmp_path / "in/tokenizer_config.json").write_text('{"model_max_length": 9}')
    texts = [(f"{text} {i}", label) for i, (text, label) in enumerate(labelled(rows))]
    pipe = nf.train(
        "classify", texts, out=tmp_path / "run", from_=tmp_path / "in", steps=1, progress=False, **options
    )
    assert pipe.task.max_length == (expected or pipe.model.config.max_length)


@pytest.mark.parametrize("copies", [1, 3])
def test_rows_that_only_name_their_labels_give_no_estimate(copies, encoder, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    names = ["lost_card", "high_fees", "new_pin"]
    rows = [(name.replace("_", " "), name) for name in names] * copies
    pipe = nf.train("classify", rows, out=tmp_path, from_=encoder, progress=False)
    assert "no estimate" in caplog.text
    assert "accuracy" not in caplog.text
    assert pipe.predict([text for text, _ in rows[:3]]) == names


def test_copies_of_a_held_out_row_are_not_learned(encoder, tmp_path, caplog):
    """The labels are random, so only a leak could score well."""
    caplog.set_level(logging.INFO)
    random = np.random.default_rng(0)
    rows = [(" ".join(random.choice(list("abcdefghijklmnop"), 4)), str(i % 2)) for i in range(16)]
    nf.train("classify", rows * 4, out=tmp_path, from_=encoder, progress=False)
    assert float(re.search(r"On 16 held-out rows, accuracy is ([\d.]+)", caplog.text)[1]) < 80
