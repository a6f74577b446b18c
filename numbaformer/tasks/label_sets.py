"""The labels that a run learns: its data's, in the light of its base model's or those that it began with."""

from collections import Counter
from collections.abc import Iterable, Mapping

from numbaformer.data.labels import MOST_LABELS, Labels, check_classes, choose_labels, find_gaps
from numbaformer.data.report import LoadReport
from numbaformer.data.tags import OUTSIDE, Sentence
from numbaformer.errors import InputError
from numbaformer.tasks.base import Job


def settle_classes(job: Job, counts: Mapping[str, int], report: LoadReport, names: list[str]) -> set[str]:
    """Fill in the labels' `names` from the training data, and return the spellings that are no label."""
    if job.resumed:
        names += job.resumed.labels
        Labels(names).check_resumable(counts)
        return set()
    exact = job.settings.exact_labels
    gaps = find_gaps(counts, exact)
    if not (counts := {spelling: count for spelling, count in counts.items() if spelling not in gaps}):
        raise InputError("no row of the training data has a label")
    check_classes(counts, report.columns[-1], exact)
    names += choose_labels(counts, exact, report.merges)
    if len(names) < 2:
        raise InputError(f"every row has the label {names[0]!r:.60}, and a classifier needs two or more")
    names[:] = Labels(names).in_order_of(job.base.task.label_names if job.base else [])
    return gaps


def settle_several(job: Job, counts: Counter[str], report: LoadReport) -> list[str]:
    if job.resumed:
        Labels(job.resumed.labels).check_resumable(counts)
        return list(job.resumed.labels)
    exact = job.settings.exact_labels
    gaps = find_gaps(counts, exact)
    names = choose_labels({name: n for name, n in counts.items() if name not in gaps}, exact, report.merges)
    if not 2 <= len(names) <= MOST_LABELS:
        raise InputError(f"the data has {len(names):,} label(s), but a classifier needs 2 to {MOST_LABELS:,}")
    return Labels(names).in_order_of(job.base.task.label_names if job.base else [])


def settle_tags(job: Job, sentences: Iterable[Sentence], report: LoadReport) -> list[str]:
    """Labels that the base model has too keep its order, so that its head goes on learning."""
    counts = Counter(tag[2:] for _, marks in sentences for _, _, tag in marks if tag != OUTSIDE)
    if not counts:
        raise InputError("every word of the training data is tagged O, so there is nothing to learn")
    earlier = job.base.task.label_names if job.base else []
    if job.resumed:
        if job.resumed.labels != earlier:
            Labels(kinds_of(job.resumed.labels)).check_resumable(counts)
        return list(job.resumed.labels)
    kinds = choose_labels(counts, job.settings.exact_labels, report.merges)
    labels = [OUTSIDE, *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")]
    if len(labels) > MOST_LABELS:
        raise InputError(
            f"the data has {len(kinds):,} types, such as {kinds[0]!r:.60}: check --columns WORD,TAG"
        )
    return list(earlier) if set(labels) <= set(earlier) else labels


def kinds_of(tags: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(tag[2:] for tag in tags if tag != OUTSIDE))
