"""Estimators for scikit-learn, whose X is texts. They need no folder, and the `sklearn` extra.

Their parameters are the options of `train`. Once one is fitted, `pipeline_` is its model, to save or export.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer import pipeline
from numbaformer.data.labels import is_gap, label_key
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed
from numbaformer.training.settings import DataOptions, Settings

try:
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        RegressorMixin,
        TransformerMixin,
    )
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d
except ImportError as error:
    raise ImportError("the estimators need scikit-learn: pip install 'numbaformer[sklearn]'") from error

__all__ = ["Classifier", "Embedder", "Regressor"]

_OF_FILES = {each.name for each in fields(DataOptions)} - {"drop_copies"}
_OPTIONS = [each.name for each in fields(Settings) if each.name not in _OF_FILES]
_PLAIN_NAME = re.compile(r"\w+([ ./-]\w+)*")

if TYPE_CHECKING:
    from numbaformer.pipeline.signatures import TrainingOptions as _Parameters

    @dataclass(frozen=True, kw_only=True)
    class _EmbedderParameters(_Parameters):
        fine_tune: bool = False

else:  # scikit-learn wants each as a parameter of __init__, which stores it unchecked
    _declared = [(name, Any, field(default=None)) for name in _OPTIONS]
    _make = partial(make_dataclass, kw_only=True, eq=False, repr=False)
    _Parameters = _make("_Parameters", _declared)
    _EmbedderParameters = _make("_EmbedderParameters", [("fine_tune", bool, False)], bases=(_Parameters,))


class _Estimator(BaseEstimator, _Parameters):
    pipeline_: pipeline.Pipeline

    def __sklearn_is_fitted__(self) -> bool:
        """Otherwise the name `from_` would make it look fitted."""
        return hasattr(self, "pipeline_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        return tags

    def _train(self, task: str, texts: list[Any], name: str, targets: Sequence[Any], **usual: Any) -> None:
        check_consistent_length(texts, targets)
        if not texts:
            raise InputError("X has no texts to fit to")
        is_single = isinstance(texts[0], str)
        table: dict[str, Sequence[Any]] = {"text": texts}
        if not is_single:
            table = dict(zip(("first", "second"), zip(*texts, strict=True), strict=True))
        table[name] = targets
        given = {option: value for option in _OPTIONS if (value := getattr(self, option)) is not None}
        with TemporaryDirectory() as folder:
            self.pipeline_ = pipeline.train(
                task, table, out=folder, columns=list(table), progress=False, **usual | given
            )

    def _details(self, X: Any) -> list[dict[str, Any]]:
        check_is_fitted(self)
        return self.pipeline_.predict_details(_texts(X))


class Classifier(ClassifierMixin, _Estimator):
    """y has a label for each text, or for several labels a text, a column of 0 and 1 for each label."""

    def fit(self, X: Any, y: Any) -> Self:
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self._is_multi_label = type_of_target(y) == "multilabel-indicator"
        usual: dict[str, Any] = {"exact_labels": True, "keep_labels": False}
        if self._is_multi_label:
            self.classes_, self._prior = np.arange(y.shape[1]), y.mean(0)
            self._names = list(map(str, self.classes_))
            labels = [json.dumps([str(i) for i in np.flatnonzero(row)]) for row in y]
            usual["label_separator"] = ","
        else:
            self.classes_, indices = np.unique(column_or_1d(y, warn=True), return_inverse=True)
            self._names, self._prior = _names_of(self.classes_), np.bincount(indices) / len(indices)
            labels = [self._names[i] for i in indices]
        self._train("classify", _texts(X), "label", labels, **usual)
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """`[texts, classes]`. A blank text gets each class's share of the training rows."""
        rows = []
        for result in self._details(X):
            found = result["probabilities"]
            rows.append([found.get(name, 0.0) for name in self._names] if found else self._prior)
        table = np.array(rows, float).reshape(-1, len(self._names))
        return table if self._is_multi_label else table / table.sum(1, keepdims=True)

    def predict(self, X: Any) -> NDArray[Any]:
        probabilities = self.predict_proba(X)
        if self._is_multi_label:
            return (probabilities > 0.5).astype(int)
        return np.asarray(self.classes_[probabilities.argmax(1)])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class Regressor(RegressorMixin, _Estimator):
    def fit(self, X: Any, y: Any) -> Self:
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"), warn=True)
        self._mean = float(y.mean())
        self._train("score", _texts(X), "score", y.tolist())
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """A blank text gets the mean of the training rows."""
        scores = [each["prediction"] for each in self._details(X)]
        return np.array([self._mean if score is None else score for score in scores], float)


class Embedder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator, _EmbedderParameters):
    """`fit` only loads the model, unless it is to `fine_tune` it on the labels in y."""

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.fine_tune:
            if y is None:
                raise InputError("fine_tune needs y: a label for each text")
            check_classification_targets(y)
            indices = np.unique(column_or_1d(y, warn=True), return_inverse=True)[1]
            self._train("embed", _texts(X), "label", [f"class_{i}" for i in indices])
        elif self.from_ is None:
            raise InputError("an Embedder needs from_, such as sentence-transformers/all-MiniLM-L6-v2")
        else:
            running = {name: getattr(self, name) for name in ("device", "precision", "threads")}
            self.pipeline_ = pipeline.load(
                self.from_, **{name: value for name, value in running.items() if value}
            )
        self._n_features_out = self.pipeline_.embed([]).shape[1]
        return self

    def transform(self, X: Any) -> NDArray[np.float32]:
        check_is_fitted(self)
        return self.pipeline_.embed(_texts(X), prefix=self.prefix)


def _texts(X: Any) -> list[Any]:
    """Strings, or pairs of them, from a list, an array, a series, or a frame of one column or two."""
    rows = np.asarray(X, object)
    if rows.ndim == 2 and rows.shape[1] == 1:
        rows = rows[:, 0]
    if rows.ndim != 1 and rows.shape[1:] != (2,):
        raise InputError(
            f"X must be a list of texts, or of pairs of texts, and not of the shape {rows.shape}"
        )
    for place, cell in np.ndenumerate(rows):
        if not isinstance(cell, str):
            raise InputError(f"X[{place[0]}] holds {cell!r:.40}, which is not a text")
    return list(rows) if rows.ndim == 1 else list(map(tuple, rows))


def _names_of(classes: NDArray[Any]) -> list[str]:
    """Their own, from which the model learns too, unless a table's cell could not tell them apart."""
    names = [composed(str(each)) for each in classes]
    are_plain = all(_PLAIN_NAME.fullmatch(name) and not is_gap(name) for name in names)
    if are_plain and len(set(map(label_key, names))) == len(names):
        return names
    return list(map(str, range(len(names))))
