"""The estimators, under scikit-learn's own checks and in its tools."""

import pickle

import numpy as np
import pandas
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import numbaformer as nf
from numbaformer.sklearn import Classifier, Embedder, Regressor
from tests.tasks.conftest import encoder  # noqa: F401
from tests.tasks.little_data import labelled, rated, topical

SMALL = {"width": 32, "heads": 2, "ffn_width": 64, "layers": 1, "steps": 80}
TEXTS, LABELS = map(list, zip(*labelled(45), strict=True))
# `check_estimator` passes over an estimator of texts, since most checks make up numbers. These make none.
CHECKS = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_get_params_invariance",
    "check_set_params",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_mixin_order",
    "check_valid_tag_types",
    "check_estimator_tags_renamed",
]


@pytest.fixture
def base(request):
    return request.getfixturevalue("encoder")


@pytest.mark.parametrize("kind", [Classifier, Regressor, Embedder])
@pytest.mark.filterwarnings("ignore:Can't test estimator")
def test_they_pass_scikit_learns_checks(kind):
    estimator_checks.check_estimator(kind(from_="a/b"))
    for name in CHECKS:
        getattr(estimator_checks, name)(kind.__name__, kind(from_="a/b"))
    with pytest.raises(NotFittedError):
        getattr(kind(from_="a/b"), "transform" if kind is Embedder else "predict")(["a"])


@pytest.mark.parametrize(
    "names", [["card", "fees", "好"], [7, -1, 0], ["[a, b]", "N/A", ""], ["A", "a", "a."]]
)
def test_any_labels_come_back_as_they_were_given(names, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y = np.array(names * 15)
    fitted = Classifier(from_=base, folds=1, epochs=1).fit(pandas.Series(TEXTS), y)
    assert fitted.predict(TEXTS).tolist() == y.tolist()
    np.testing.assert_allclose(fitted.predict_proba([" "]), [[1 / 3] * 3])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_a_fitted_one_pickles_and_saves_though_its_folder_is_gone(options, base, tmp_path):
    fitted = Classifier(from_=base, folds=1, epochs=1, **options).fit(TEXTS, LABELS)
    np.testing.assert_equal(
        pickle.loads(pickle.dumps(fitted)).predict_proba(TEXTS), fitted.predict_proba(TEXTS)
    )
    fitted.pipeline_.save(tmp_path)
    assert nf.load(tmp_path).predict(TEXTS) == fitted.predict(TEXTS).tolist()
    assert not hasattr(clone(fitted), "pipeline_")


def test_a_search_finds_the_better_option():
    search = GridSearchCV(Classifier(**SMALL), {"lr": [1e-9, 3e-3]}, cv=2, refit=False).fit(TEXTS, LABELS)
    assert search.best_params_ == {"lr": 3e-3}


def test_several_labels_and_pairs():
    texts, topics = zip(*topical(200), strict=True)
    y = np.array([[name in own for name in ("card", "fees")] for own in topics], int)
    frame = pandas.DataFrame({"a": "u", "b": texts})
    assert Classifier(**SMALL | {"steps": 200}).fit(frame, y).score(frame, y) > 0.9


def test_a_regressor_keeps_the_scale():
    texts, y = zip(*rated(200), strict=True)
    assert Regressor(**SMALL).fit(texts, y).score(texts, y) > 0.8


def test_an_embedder_is_a_step_of_a_pipeline_and_tunes_only_if_asked(base):
    steps = make_pipeline(Embedder(from_=base), LogisticRegression()).fit(TEXTS, LABELS)
    assert steps.score(TEXTS, LABELS) > 0.9
    np.testing.assert_equal(steps[0].transform(TEXTS), nf.load(base).embed(TEXTS))
    tuned = Embedder(from_=base, fine_tune=True, epochs=1).set_output(transform="pandas").fit(TEXTS, LABELS)
    assert not np.allclose(tuned.transform(TEXTS), steps[0].transform(TEXTS))


@pytest.mark.parametrize(
    ("texts", "y", "cause"),
    [
        (["a", None], [0, 1], r"X\[1\] holds None"),
        (["a", "b"], [0.5, 1.5], "continuous"),
        (["a"], [0, 1], "inconsistent"),
    ],
)
def test_bad_input_is_a_value_error(texts, y, cause):
    with pytest.raises(ValueError, match=cause):
        Classifier().fit(texts, y)
