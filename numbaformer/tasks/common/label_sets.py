"""The labels that a run learns: its data's, in the light of its base model's or those that it began with.

A run that goes on from a classifier or a tagger keeps that model's labels first, in their order.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from numbaformer.data.labels import (
    MOST_LABELS,
    Labels,
    check_classes,
    choose_labels,
    find_gaps,
    is_gap,
    is_whole,
    label_key,
    labels_in,
)
from numbaformer.data.report import LoadReport
from numbaformer.data.tags import OUTSIDE, Scheme, Sentence
from numbaformer.errors import InputError
from numbaformer.notices import first_few
from numbaformer.recipes.corrections import ENOUGH_EXAMPLES
from numbaformer.tasks.base import Job

# Unrelated sets of labels often share one of these.
_CATCH_ALLS = frozenset({"other", "others", "misc", "none", "neutral", "unknown", "general", "其他", "其它"})


def settle_classes(job: Job, counts: Mapping[str, int], report: LoadReport, names: list[str]) -> set[str]:
    """Fill in the labels' `names` from the training data, and return the spellings that are no label."""
    earlier = _earlier(job, "classify")
    if job.resumed:
        names += job.resumed.labels
        _check_resumable(names, earlier, counts)
        return set()
    exact = job.settings.exact_labels
    gaps = _gaps(counts, earlier, exact)
    if not (counts := {spelling: count for spelling, count in counts.items() if spelling not in gaps}):
        raise InputError("no row of the training data has a label")
    if _goes_on(job, earlier, counts):
        if _unknown(job, earlier, counts):
            recurring = Counter(counts) + Counter(dict.fromkeys(earlier, len(counts)))
            check_classes(recurring, report.columns[-1], exact)
        names += _extended(job, earlier, counts, report)
        return gaps
    check_classes(counts, report.columns[-1], exact)
    names += choose_labels(counts, exact, report.merges)
    if len(names) < 2:
        raise InputError(f"every row has the label {names[0]!r:.60}, and a classifier needs two or more")
    names[:] = Labels(names).in_order_of(earlier)
    return gaps


def settle_several(job: Job, counts: Counter[str], report: LoadReport) -> list[str]:
    earlier = _earlier(job, "classify")
    if job.resumed:
        _check_resumable(job.resumed.labels, earlier, counts)
        return list(job.resumed.labels)
    exact = job.settings.exact_labels
    gaps = _gaps(counts, earlier, exact)
    labelled = {name: count for name, count in counts.items() if name not in gaps}
    if not _gives_several(job):
        _check_can_change_kind(job, earlier, labelled)
    if _gives_several(job) and _goes_on(job, earlier, labelled):
        names = _extended(job, earlier, labelled, report)
    else:
        names = Labels(choose_labels(labelled, exact, report.merges)).in_order_of(earlier)
    if not 2 <= len(names) <= MOST_LABELS:
        raise InputError(f"the data has {len(names):,} label(s), but a classifier needs 2 to {MOST_LABELS:,}")
    return names


def keeps_several(job: Job, cells: Iterable[str]) -> bool:
    """Whether the run goes on from a model of several labels a text, though these cells have one each."""
    if job.resumed:
        return bool(getattr(job.resumed, "multi_label", False))
    if job.base is None or not _gives_several(job):
        return False
    separator = getattr(job.base.task, "label_separator", None)
    labels = (str(label) for cell in cells for label in labels_in(cell, separator))
    counts = Counter(label for label in labels if not is_gap(label))
    return _goes_on(job, _earlier(job, "classify"), counts)


def settle_tags(job: Job, sentences: Iterable[Sentence], report: LoadReport) -> list[str]:
    tags = Counter(tag for _, marks in sentences for _, _, tag in marks if tag != OUTSIDE)
    if not tags:
        raise InputError("every word of the training data is tagged O, so there is nothing to learn")
    counts = Counter[str]()
    for tag, count in tags.items():
        counts[tag[2:]] += count
    earlier = _earlier(job, "tag")
    earlier_tags: list[str] = getattr(job.base.task, "tags", []) if job.base else []
    earlier_kinds = kinds_of(earlier_tags)
    if job.resumed:
        _check_resumable(kinds_of(job.resumed.tags), earlier_kinds, counts)
        return list(job.resumed.labels)
    if _goes_on(job, earlier_kinds, counts):
        kinds = _extended(job, earlier_kinds, counts, report)[len(earlier_kinds) :]
        added = _bio(kinds) if Scheme.of(earlier).is_bio else kinds
        labels = [*earlier, *added]
    else:
        kinds = choose_labels(counts, job.settings.exact_labels, report.merges)
        labels = [OUTSIDE, *_bio(kinds)]
        labels = earlier if set(labels) == set(earlier) else labels
    if len(labels) > MOST_LABELS:
        raise InputError(
            f"the data has {len(kinds):,} types, such as {kinds[0]!r:.60}: check --columns WORD,TAG"
        )
    return labels


def kinds_of(tags: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(tag[2:] for tag in tags if tag != OUTSIDE))


def starts_with(labels: Sequence[str], earlier: Sequence[str]) -> bool:
    """Whether the first labels are the `earlier` ones, however the data spells them."""
    return list(map(label_key, labels[: len(earlier)])) == list(map(label_key, earlier))


def _bio(kinds: Iterable[str]) -> list[str]:
    return [f"{prefix}-{kind}" for kind in kinds for prefix in "BI"]


def _earlier(job: Job, task: str) -> list[str]:
    """The base model's labels, if it was trained for this task."""
    return job.base.task.label_names if job.base and job.base.task.name == task else []


def _gives_several(job: Job) -> bool:
    return job.base is not None and bool(getattr(job.base.task, "multi_label", False))


def _gaps(counts: Mapping[str, int], earlier: Sequence[str], exact: bool | None) -> set[str]:
    """A label of the base model is no gap, even if it is spelled as one."""
    classes = set(filter(is_gap, earlier))
    others = {spelling: count for spelling, count in counts.items() if spelling not in classes}
    return find_gaps(others, exact).difference(earlier)


def _known(job: Job, earlier: Sequence[str], counts: Mapping[str, int]) -> dict[str, str]:
    """For each spelling in the data that means one of the `earlier` labels, that label."""
    if job.settings.exact_labels:
        return {label: label for label in earlier if label in counts}
    labels = Labels(earlier)
    indices = {spelling: labels.index(spelling) for spelling in counts}
    return {spelling: earlier[index] for spelling, index in indices.items() if index is not None}


def _unknown(job: Job, earlier: Sequence[str], counts: Mapping[str, int]) -> dict[str, int]:
    known = _known(job, earlier, counts)
    return {spelling: count for spelling, count in counts.items() if spelling not in known}


def _goes_on(job: Job, earlier: Sequence[str], counts: Mapping[str, int]) -> bool:
    """Whether the data corrects or extends the `earlier` labels. Otherwise it is a new job."""
    if job.base is None or not earlier or job.is_own_model:
        if job.settings.keep_labels:
            raise InputError("keep_labels needs --from a model of this task, and no model= of yours")
        return False
    if job.settings.keep_labels is not None:
        return job.settings.keep_labels
    shared = set(map(label_key, _known(job, earlier, counts).values()))
    new = set(map(label_key, _unknown(job, earlier, counts)))
    if not shared:
        return len(new) == 1
    if not new and len(shared) == len(set(map(label_key, earlier))):
        return True
    if _is_a_numbering(shared | new):
        doubt = "which may be numbered anew"
    elif new and (shared <= _CATCH_ALLS or len(shared) < min(len(new), len(earlier))):
        doubt = f"of which it has only {_listed(shared)}"
    else:
        return True
    raise InputError(
        f"{job.base.name} has the labels {_listed(earlier)}, and the data has {_listed(shared | new)}, "
        f"{doubt}. --keep-labels corrects that model and adds to its labels, and --no-keep-labels "
        "trains a new head for the data's labels alone"
    )


def _is_a_numbering(keys: set[str]) -> bool:
    """Whether these are 0, 1, … or 1, 2, …, as any set of labels may be."""
    if len(keys) < 2 or not all(map(is_whole, keys)):
        return False
    numbers = sorted(map(int, keys))
    return numbers[0] in (-1, 0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1


def _extended(job: Job, earlier: Sequence[str], counts: Mapping[str, int], report: LoadReport) -> list[str]:
    """The `earlier` labels, and then the new ones. Corrections are all learned, so none is held out."""
    examples = Counter[str]()
    for spelling, label in _known(job, earlier, counts).items():
        examples[label] += counts[spelling]
    if job.settings.rehearse is None:
        job.loader.holds_out = all(examples[label] >= ENOUGH_EXAMPLES for label in earlier)
    new = choose_labels(_unknown(job, earlier, counts), job.settings.exact_labels, report.merges)
    if not new and len(examples) == len(earlier) and job.loader.holds_out:  # so the data's spellings serve
        return Labels(choose_labels(counts, job.settings.exact_labels, report.merges)).in_order_of(earlier)
    return [*earlier, *new]


def _check_can_change_kind(job: Job, earlier: Sequence[str], counts: Mapping[str, int]) -> None:
    """The head of a model that gives one label cannot give several, so its labels cannot be kept."""
    shared = set(_known(job, earlier, counts).values())
    would_lose = 0 < len(shared) < len(earlier) and job.settings.keep_labels is None
    if would_lose or job.settings.keep_labels:
        raise InputError(
            "the data gives a text several labels, but the model of --from does not, so its labels cannot "
            "be kept: --no-keep-labels trains a new head for the data's labels alone"
        )


def _check_resumable(labels: Sequence[str], earlier: Sequence[str], counts: Mapping[str, int]) -> None:
    inherited = set(earlier)
    Labels([label for label in labels if label not in inherited]).check_resumable(counts)


def _listed(labels: Iterable[str]) -> str:
    return first_few([f"{name:.40}" for name in sorted(labels)], 6)
