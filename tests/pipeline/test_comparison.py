import json

import numpy as np
import pytest
from sacrebleu import corpus_bleu
from scipy.stats import bootstrap

import numbaformer as nf
from numbaformer.tasks.translate import score
from numbaformer.training import metrics
from numbaformer.training.paired import BY_ROW, ByRow, paired_difference
from tests.tasks.little_data import SMALL, labelled, rated


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, steps in (("good", 80), ("poor", 1)):
        nf.train("classify", labelled(90), out=folder / name, steps=steps, **SMALL)
    return str(folder / "good"), str(folder / "poor")


def test_the_command_says_which_model_is_better(command, models, tmp_path):
    good, poor = models
    (tmp_path / "test.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in labelled(60, 2)), "utf-8")
    nf.load(good).save("copy")
    done = command("evaluate", good, "test.tsv", "--against", poor, "--against", "copy")
    *table, worse, same = done.output.splitlines()
    assert [line.split()[0] for line in table] == ["model", good, poor, "copy"]
    assert worse.endswith("on 60 rows): worse")
    assert same.endswith("+0.00 to +0.00, on 60 rows): within chance")

    found = json.loads(command("evaluate", poor, "test.tsv", "--against", good, "--json").output)
    difference = found[good].pop("difference")
    assert found == {
        name: json.loads(command("evaluate", name, "test.tsv", "--json").output) for name in models
    }
    assert difference["points"] == pytest.approx(found[good]["accuracy"] - found[poor]["accuracy"])
    assert "named twice" in command("evaluate", good, "test.tsv", "--against", good).errors


def test_rows_that_can_be_read_only_once_reach_every_model(models):
    assert nf.compare(models, iter(labelled(30, 2)))[1]["difference"]["rows"] == 30


def test_models_that_cannot_be_compared_are_refused(models, tmp_path):
    scorer = nf.train("score", rated(40), out=tmp_path, steps=1, **SMALL)
    with pytest.raises(nf.InputError, match="classify and score"):
        nf.compare([models[0], scorer], labelled(30))
    with pytest.raises(nf.InputError, match="a list of models"):
        nf.compare(models[0], labelled(30))
    with pytest.raises(nf.InputError, match="f1 on 3 rows, and the other f1 on 4"):
        paired_difference(ByRow.mean("f1", np.ones(3)), ByRow.mean("f1", np.ones(4)))


def test_the_interval_is_scipys_paired_one():
    random = np.random.default_rng(0)
    first = random.random(800) < 0.7
    second = first ^ (random.random(800) < 0.05)
    found = paired_difference(ByRow.mean("accuracy", first), ByRow.mean("accuracy", second))
    expected = bootstrap(
        (first, second),
        lambda a, b: 100 * (b.mean() - a.mean()),
        n_resamples=2000,
        paired=True,
        method="percentile",
        rng=0,
    )
    assert found["interval"] == pytest.approx(expected.confidence_interval, abs=0.3)


@pytest.mark.parametrize(
    ("measure", "truth", "found"),
    [
        (metrics.label_scores, "abab", "abba"),
        (lambda *sides: metrics.multi_label_scores(*sides, "ab"), ["ab", "", "a", "b"], ["a", "b", "a", ""]),
        (
            metrics.entity_scores,
            [[(0, 1, "a"), (2, 3, "b")], [], [], []],
            [[(0, 1, "a")], [], [(0, 1, "a")], []],
        ),
        (lambda *sides: metrics.correlations(*map(np.array, sides)), [1, 2, 3, 4], [2, 1, 5, 3]),
        (lambda ranks, _: metrics.retrieval_scores(np.array(ranks)), [1, 4, 2, 1], "none"),
    ],
)
def test_a_metric_of_some_rows_is_that_of_those_rows_alone(measure, truth, found):
    rows, by_row = [0, 0, 2, 3], measure(truth, found)[BY_ROW]
    expected = measure([truth[i] for i in rows], [found[i] for i in rows])[by_row.metric]
    assert by_row.score(np.array(rows)) == pytest.approx(expected)


def test_bleu_of_some_rows_is_sacrebleus():
    written = ["the cat sat on a mat today", "a dog", "we all work at home now"]
    references = ["the cat sat on the mat", "a big dog barks", "we all work at the office now"]
    expected = corpus_bleu([written[i] for i in (2, 2, 1)], [[references[i] for i in (2, 2, 1)]]).score
    assert score(written, references)[BY_ROW].score(np.array([2, 2, 1])) == pytest.approx(expected)
