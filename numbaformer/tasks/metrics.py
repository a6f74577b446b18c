"""Precision, recall and F1, from 0 to 100, of labels and of entities."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from numbaformer.data.tags import Mark

_LARGEST_MATRIX = 100  # labels; beyond that, the confusions that never happen are left out


def label_scores(truth: Sequence[str], found: Sequence[str], order: Sequence[str] = ()) -> dict[str, Any]:
    """`macro_f1` averages over the labels that occur on either side. `confusion[true][found]` is a count."""
    pairs, wanted, given = Counter(zip(truth, found, strict=True)), Counter(truth), Counter(found)
    names = [name for name in dict.fromkeys([*order, *truth, *found]) if wanted[name] or given[name]]
    each = {name: _scores(pairs[name, name], given[name], wanted[name]) for name in names}
    confusion = {name: dict.fromkeys(names if len(names) <= _LARGEST_MATRIX else (), 0) for name in names}
    for (true, said), count in pairs.items():
        confusion[true][said] = count
    return {
        "accuracy": 100 * sum(pairs[name, name] for name in names) / len(truth),
        "macro_f1": sum(scores["f1"] for scores in each.values()) / len(names),
        "labels": each,
        "confusion": confusion,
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
    return {**{name: whole[name] for name in ("f1", "precision", "recall")}, "labels": each}


def _scores(right: int, given: int, wanted: int) -> dict[str, Any]:
    return {
        "precision": 100 * right / max(1, given),
        "recall": 100 * right / max(1, wanted),
        "f1": 200 * right / max(1, given + wanted),
        "support": wanted,
    }
