"""The option `reject`: a name for the texts that fit none of a classifier's labels."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from numbaformer.errors import InputError
from numbaformer.inference.scope import IN_SCOPE
from numbaformer.tasks.base import Prediction
from numbaformer.training.statistics import area_under_roc


def checked_name(reject: object, has_scope: bool) -> str | None:
    if reject is None:
        return None
    if isinstance(reject, bool) or not isinstance(reject, str | Integral) or not str(reject).strip():
        raise InputError(f"reject must be a name for the texts that fit no label, not {reject!r:.40}")
    if not has_scope:
        raise InputError(
            "reject needs to know the model's training data, and this model does not: train classify "
            "records that when a run ends, if it has five rows or more to hold out"
        )
    return str(reject)


def is_rejected(result: Prediction) -> bool:
    return bool(result.get(IN_SCOPE, 1.0) < 0.5)


def rejected_as(name: str | None, result: Prediction) -> Prediction:
    """The labels keep their probabilities, which are what they would be if the text were in scope."""
    if name is None or not is_rejected(result):
        return result
    prediction = [name] if isinstance(result["prediction"], list) else name
    return {**result, "prediction": prediction, "confidence": 1 - result[IN_SCOPE]}


def scope_scores(in_scope: Sequence[float], has_known_label: Sequence[bool]) -> dict[str, Any]:
    """How well the rows whose label the model knows are told from the others."""
    scores, is_known = np.array(in_scope), np.array(has_known_label, bool)
    found = {}
    if is_known.any():
        found["in_scope_kept"] = 100 * float(np.mean(scores[is_known] >= 0.5))
    if not is_known.all():
        found["out_of_scope_rejected"] = 100 * float(np.mean(scores[~is_known] < 0.5))
    if len(found) == 2:
        found["scope_auroc"] = area_under_roc(scores, is_known)
    return found
