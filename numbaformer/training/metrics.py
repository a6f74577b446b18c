"""The scores of labels, entities, numbers and rankings, from 0 to 100."""

from collections import Counter
from collections.abc import Collection, Sequence
from heapq import nlargest
from itertools import chain
from operator import eq, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.tags import Mark
from numbaformer.notices import LINES_A_TABLE
from numbaformer.training.paired import BY_ROW, ByRow
from numbaformer.training.statistics import (
    correlation_interval,
    pearson,
    ratio_interval,
    share_interval,
    spearman,
)

SHOWN = 10  # confusions, and mistakes

_MISTAKES_HELD = 1000
_COVERAGES = 1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25
_LARGEST_MATRIX = 100  # labels; beyond that, the confusions that never happen are left out


class Mistakes:
    """The worst of an evaluation's mistakes, by a `measure` such as the model's confidence in them."""

    def __init__(self, measure: str) -> None:
        self._measure, self._found = measure, list[dict[str, Any]]()

    def add(self, row: Any, true: object, predicted: object, how_bad: float) -> None:
        texts, _, line = row
        table, line = divmod(line, LINES_A_TABLE)
        found = {
            "table": table + 1,
            "line": line,
            "true": true,
            "predicted": predicted,
            self._measure: how_bad,
        }
        self._found.append({**found, "text": "\t".join(texts)})
        if len(self._found) > _MISTAKES_HELD:
            self._found = nlargest(SHOWN, self._found, itemgetter(self._measure))

    def worst(self) -> list[dict[str, Any]]:
        """Each says which `table` it is in, unless all are in the first."""
        worst = nlargest(SHOWN, self._found, itemgetter(self._measure))
        if any(each["table"] > 1 for each in worst):
            return worst
        return [{name: value for name, value in each.items() if name != "table"} for each in worst]


def label_scores(truth: Sequence[str], found: Sequence[str], order: Sequence[str] = ()) -> dict[str, Any]:
    """`macro_f1` averages over the labels that occur on either side. `confusion[true][found]` is a count."""
    pairs, wanted, given = Counter(zip(truth, found, strict=True)), Counter(truth), Counter(found)
    names = [name for name in dict.fromkeys([*order, *truth, *found]) if wanted[name] or given[name]]
    each = {name: _scores(pairs[name, name], given[name], wanted[name]) for name in names}
    confusion = {name: dict.fromkeys(names if len(names) <= _LARGEST_MATRIX else (), 0) for name in names}
    for (true, said), count in pairs.items():
        confusion[true][said] = count
    accuracy = 100 * sum(pairs[name, name] for name in names) / len(truth)
    return {
        "accuracy": accuracy,
        "accuracy_interval": share_interval(accuracy, len(truth)),
        "macro_f1": sum(scores["f1"] for scores in each.values()) / len(names),
        "labels": each,
        "confusion": confusion,
        "confusions": _commonest_confusions(confusion),
        BY_ROW: ByRow.mean("accuracy", np.array(list(map(eq, truth, found)))),
    }


def entity_scores(truth: Sequence[Sequence[Mark]], found: Sequence[Sequence[Mark]]) -> dict[str, Any]:
    """From each sentence's entities. One is right only if its type and both its ends are."""
    wanted, given = (
        {(kind, start, end, number) for number, spans in enumerate(side) for start, end, kind in spans}
        for side in (truth, found)
    )
    counts = [Counter(entity[0] for entity in group) for group in (wanted & given, given, wanted)]
    each = {kind: _scores(*(count[kind] for count in counts)) for kind in sorted(counts[1] | counts[2])}
    whole = _scores(*(count.total() for count in counts))
    hits = np.array([len(set(true) & set(said)) for true, said in zip(truth, found, strict=True)])
    either = np.array([len(set(true)) + len(set(said)) for true, said in zip(truth, found, strict=True)])
    return {
        **{name: whole[name] for name in ("f1", "precision", "recall")},
        "labels": each,
        BY_ROW: ByRow.ratio("f1", 2 * hits, either),
    }


def _scores(right: int, given: int, wanted: int) -> dict[str, Any]:
    return {
        "precision": 100 * right / max(1, given),
        "recall": 100 * right / max(1, wanted),
        "f1": 200 * right / max(1, given + wanted),
        "support": wanted,
    }


def reliability(confidences: NDArray[Any], are_right: NDArray[np.bool_]) -> dict[str, Any]:
    """The expected calibration error over ten equal bins, and the bins that hold any prediction."""
    bins = np.clip(np.ceil(confidences * 10).astype(int) - 1, 0, 9)
    counts, sure, right = (np.bincount(bins, each, 10) for each in (None, confidences, are_right))
    curve = [
        {"confidence": 100 * float(sure[i]) / n, "accuracy": 100 * float(right[i]) / n, "rows": n}
        for i, n in enumerate(counts.tolist())
        if n
    ]
    return {"ece": 100 * float(abs(sure - right).sum()) / max(1, len(bins)), "reliability": curve}


def coverage(confidences: NDArray[Any], are_right: NDArray[np.bool_]) -> list[dict[str, Any]]:
    """The accuracy if only the surest rows are answered: all of them, nine in ten, and so on."""
    ordered, curve = np.sort(confidences), {}
    for share in _COVERAGES:
        least = ordered[int((1 - share) * len(ordered) + 1e-9)]
        is_answered = confidences >= least
        curve[int(is_answered.sum())] = {
            "coverage": 100 * float(is_answered.mean()),
            "accuracy": 100 * float(are_right[is_answered].mean()),
            "least_confidence": 100 * float(least),
        }
    return list(curve.values())


def _commonest_confusions(confusion: dict[str, dict[str, int]]) -> list[dict[str, Any]]:
    wrong = [
        {"true": true, "predicted": said, "rows": count}
        for true, row in confusion.items()
        for said, count in row.items()
        if count and said != true
    ]
    return nlargest(SHOWN, wrong, itemgetter("rows"))


def multi_label_scores(
    truth: Sequence[Collection[str]], found: Sequence[Collection[str]], order: Sequence[str]
) -> dict[str, Any]:
    """`macro_f1` averages over the labels that occur on either side."""
    shared = [set(true).intersection(said) for true, said in zip(truth, found, strict=True)]
    right, given, wanted = (Counter(chain.from_iterable(side)) for side in (shared, found, truth))
    names = [name for name in dict.fromkeys([*order, *wanted]) if wanted[name] or given[name]]
    each = {name: _scores(right[name], given[name], wanted[name]) for name in names}
    hits, true, said = (np.array(list(map(len, side))) for side in (shared, truth, found))
    return {
        "micro_f1": _scores(right.total(), given.total(), wanted.total())["f1"],
        "micro_f1_interval": ratio_interval(2 * hits, true + said),
        "macro_f1": sum(scores["f1"] for scores in each.values()) / max(1, len(names)),
        "exact_match": 100 * float(np.mean(2 * hits == true + said)),
        "labels": each,
        BY_ROW: ByRow.ratio("micro_f1", 2 * hits, true + said),
    }


def correlations(truth: NDArray[Any], found: NDArray[Any]) -> dict[str, Any]:
    ranked = spearman(truth, found)
    interval = correlation_interval(ranked, len(truth))
    return {
        "spearman": ranked,
        "spearman_interval": interval,
        "pearson": pearson(truth, found),
        BY_ROW: ByRow("spearman", len(truth), lambda rows: spearman(truth[rows], found[rows])),
    }


def retrieval_scores(ranks: NDArray[np.int64]) -> dict[str, Any]:
    """From the place, counted from 1, of each query's first right answer."""
    first = 100 * float(np.mean(ranks == 1))
    return {
        "recall_at_1": first,
        "recall_at_1_interval": share_interval(first, len(ranks)),
        "recall_at_10": 100 * float(np.mean(ranks <= 10)),
        "mrr": 100 * float(np.mean(1 / ranks)),
        BY_ROW: ByRow.mean("recall_at_1", ranks == 1),
    }
