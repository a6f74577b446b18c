"""`train classify --labels`."""

import logging
from pathlib import Path

import numpy as np
import pandas
import pytest

import numbaformer as nf
from numbaformer.recipes.pseudo_labels import fit_with_guesses
from tests.tasks.little_data import assert_resumes_exactly, labelled

LABELS = {"card": "c c", "fees": "f f", "好": ""}
TEST = labelled(60, seed=1)


def blanked(rows, kept):
    return [{"text": text, "label": label if i < kept else ""} for i, (text, label) in enumerate(rows)]


def distinct(count):
    return [(f"{text} {i}", label) for i, (text, label) in enumerate(labelled(count))]


def train(data, encoder, out, **options):
    return nf.train("classify", data, labels=LABELS, from_=encoder, out=out, **options)


def clusters(random, count):
    """Features round four centres, their labels, and names that lie far from those centres."""
    centres, labels = random.standard_normal((4, 32)), random.integers(4, size=count)
    features = centres[labels] + random.standard_normal((count, 32))
    return features.astype("f"), labels, (centres + 1.5 * random.standard_normal((4, 32))).astype("f")


def test_unlabelled_texts_mend_what_the_names_get_wrong():
    features, labels, names = clusters(np.random.default_rng(0), 600)
    by_names = (features @ (names / np.linalg.norm(names, axis=1, keepdims=True)).T).argmax(1)
    head = fit_with_guesses(names, features[:0], np.zeros((0, 4)), features[:400])
    assert np.mean(by_names == labels) < 0.93
    assert np.mean(head.logits(features[400:]).argmax(1) == labels[400:]) > 0.97


def test_labels_that_cut_across_the_clusters_are_not_given_up_for_them():
    random = np.random.default_rng(0)
    topics, labels = random.integers(2, size=(2, 800))
    features = (0.3 * random.standard_normal((800, 16))).astype("f")
    features[:, 0] += 2 * (2 * topics - 1)
    features[:, 1] += 0.5 * (2 * labels - 1)
    names = np.zeros((2, 16), "f")
    names[:, :2] = [[-0.1, -1], [0.1, 1]]
    head = fit_with_guesses(names, features[:0], np.zeros((0, 2)), features)
    assert np.mean(head.logits(features).argmax(1) == labels) > 0.8


@pytest.mark.parametrize("form", ["list", "lines", "csv", "blank column", "xlsx"])
def test_it_learns_from_texts_alone_and_claims_no_accuracy(form, encoder, command, caplog, capsys):
    texts = [text for text, _ in labelled(90)]
    table = pandas.DataFrame({"id": range(90), "text": texts})
    if form == "lines":
        Path(data := "texts.txt").write_text("\n".join(texts), "utf-8")
    elif form == "xlsx":
        table.to_excel(data := "texts.xlsx", index=False)
    elif form != "list":
        (table if form == "csv" else table.assign(label="")).to_csv(data := "texts.csv", index=False)
    with caplog.at_level(logging.INFO):
        train(texts if form == "list" else data, encoder, "run")
    told = caplog.text + "".join(capsys.readouterr())
    assert "0 rows with a label and 90 without" in told
    assert "accuracy" not in told
    assert nf.load("run").evaluate(TEST)["accuracy"] > 90


def test_labelled_rows_overrule_misleading_names_and_give_an_estimate(encoder, tmp_path, caplog):
    swapped = {"card": "f f", "fees": "c c", "好": ""}
    with caplog.at_level(logging.INFO):
        pipe = nf.train("classify", blanked(distinct(150), 60), labels=swapped, from_=encoder, out=tmp_path)
    assert pipe.evaluate(TEST)["accuracy"] > 90
    assert "held-out rows, accuracy is" in caplog.text


def test_the_labelled_rows_may_be_a_table_of_their_own(encoder, command):
    rows = pandas.DataFrame(labelled(60), columns=["text", "category"])
    rows[:9].to_csv("few.csv", index=False)
    rows[9:].text.to_csv("many.csv", index=False)
    Path("labels.txt").write_text("card: c c\nfees: f f\n好\n", "utf-8")
    done = command("train classify few.csv many.csv --labels labels.txt --out run --from", encoder)
    assert "9 rows with a label and 51 without" in done.errors


@pytest.mark.parametrize("options", [{}, {"valid": TEST}, {"folds": 1}])
def test_enough_labelled_rows_are_fine_tuned_on(options, encoder, tmp_path):
    pipe = train(blanked(distinct(300), 220), encoder, tmp_path, epochs=1, progress=False, **options)
    assert (tmp_path / "history.jsonl").read_text()
    assert pipe.evaluate([(f"{text} 123", label) for text, label in TEST])["accuracy"] > 90


def test_a_run_that_fine_tunes_on_guesses_resumes_exactly(encoder, tmp_path, monkeypatch):
    rows = blanked(labelled(90), 6)
    assert_resumes_exactly("classify", rows, tmp_path, monkeypatch, labels=LABELS, from_=encoder, epochs=1)
    with pytest.raises(nf.InputError, match="other data"):
        nf.train("classify", rows[:-1], out=tmp_path / "broken", resume=True)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (blanked([*labelled(9), ("u", "crad")], 10), {}, "row 10 .* 'crad', which is not one of --labels"),
        (blanked([("u v", "high"), ("v u", "low")], 2), {}, "holds other labels.*--columns text"),
        (blanked(labelled(9), 0), {"from_": None}, "needs --from"),
        (blanked(labelled(9), 0), {"probe": False}, "--no-probe"),
        (
            blanked(labelled(9), 0),
            {"valid": blanked(labelled(9), 0)},
            "no row of the validation data has a label",
        ),
        (blanked(labelled(9), 0), {"labels": ["fees", "退款"]}, "cannot spell"),
    ],
)
def test_bad_input_is_refused(rows, options, cause, encoder, tmp_path):
    with pytest.raises(nf.InputError, match=cause):
        nf.train("classify", rows, out=tmp_path / "run", **{"labels": LABELS, "from_": encoder, **options})
    assert not (tmp_path / "run").exists()
