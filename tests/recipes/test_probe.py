"""The linear probe, calibration and the statistics, beside scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge

from numbaformer.recipes.probe import fit_probe
from numbaformer.training import statistics
from numbaformer.training.problem_types import OneLabel, Regression, SeveralLabels

random = np.random.default_rng(0)
X = np.float32(random.normal(1, 1, (200, 12)))
X /= np.linalg.norm(X, axis=1, keepdims=True)
TRUE = 6 * X @ random.normal(size=(12, 4)) + random.normal(size=(200, 4))


def probed(wanted, problem_type):
    weight, bias = fit_probe(X, wanted, problem_type)
    return X @ weight.T + bias


def test_the_probe_is_logistic_or_ridge_regression():
    labels, flags, logistic = (
        (TRUE - TRUE.mean(0)).argmax(1),
        TRUE.mean(0) < TRUE,
        LogisticRegression(C=100, tol=1e-8, max_iter=999),
    )
    found = probed(OneLabel(4).dense(labels), OneLabel(4))
    expected = clone(logistic).set_params(C=50).fit(X, labels).decision_function(X)
    np.testing.assert_allclose(found - found.mean(1, keepdims=True), expected, atol=0.1)
    np.testing.assert_allclose(
        probed(flags, SeveralLabels(4))[:, 1], logistic.fit(X, flags[:, 1]).decision_function(X), atol=0.1
    )
    np.testing.assert_allclose(
        probed(TRUE[:, :1], Regression(1))[:, 0], Ridge(0.5).fit(X, TRUE[:, 0]).predict(X), atol=0.01
    )


def test_calibration_finds_the_temperature_but_a_few_perfect_rows_do_not_make_it_sure():
    logits, problem_type = random.normal(0, 2, (5000, 5)), OneLabel(5)
    wanted = problem_type.dense((logits + random.gumbel(size=logits.shape)).argmax(1))
    assert problem_type.validate(4 * logits, wanted).scale == pytest.approx(0.25, rel=0.05)
    assert 1 < problem_type.validate(logits[:6], problem_type.dense(logits[:6].argmax(1))).scale < 2


def test_a_label_gets_its_own_threshold_only_from_many_rows():
    logits = random.normal(0, 3, (4000, 3))
    wanted = logits + random.logistic(size=logits.shape) > [0, 0, -3]
    many, few = (SeveralLabels(3).validate(logits[:n], wanted[:n]).shift for n in (4000, 12))
    assert many[2] > many[0] + 1.5
    assert np.ptp(few) < 0.5


def test_correlations_and_intervals_are_scipys():
    a, b = TRUE[:, 0].round(), TRUE[:, 0] + TRUE[:, 1]
    assert statistics.spearman(a, b) == pytest.approx(100 * stats.spearmanr(a, b).statistic)
    assert statistics.pearson(a, b) == pytest.approx(100 * stats.pearsonr(a, b).statistic)
    assert statistics.spearman(a, 0 * b + 0.1) == 0
    wilson = stats.binomtest(45, 50).proportion_ci(method="wilson")
    assert statistics.share_interval(90, 50) == pytest.approx(100 * np.array(wilson), abs=0.01)
    right, either = random.integers(0, 3, 400), random.integers(2, 5, 400)
    for ours, sides, measure in [
        (statistics.ratio_interval(right, either), (right, either), lambda x, y: x.sum() / y.sum()),
        (
            statistics.correlation_interval(statistics.spearman(a, b), 200),
            (a, b),
            lambda x, y: stats.spearmanr(x, y).statistic,
        ),
    ]:
        theirs = stats.bootstrap(sides, measure, paired=True, n_resamples=500, rng=0).confidence_interval
        assert ours == pytest.approx(100 * np.array(theirs), abs=2.5)
