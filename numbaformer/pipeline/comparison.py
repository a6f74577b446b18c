"""Several models, scored on the same rows."""

from collections.abc import Iterable, Iterator
from typing import Any

from numbaformer.data.sources import Data
from numbaformer.errors import InputError
from numbaformer.files import FilePath
from numbaformer.pipeline.loading import load
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.training.paired import BY_ROW, paired_difference


def compare(models: Iterable[Pipeline | FilePath], data: Data, **options: Any) -> list[dict[str, Any]]:
    """What `evaluate` gives for each model. The options are those of `evaluate`.

    After the first model, `difference` has how many `points` of the task's main `metric` each gains on the
    first, with a paired 95% `interval`.
    """
    if isinstance(models, str | Pipeline):
        raise InputError("compare takes a list of models, not one")
    rows: Any = list(data) if isinstance(data, Iterator) else data  # since each model reads them
    tasks, scores = [], []
    for model in models:
        pipe = model if isinstance(model, Pipeline) else load(model)
        tasks.append(pipe.task.name)
        if tasks[-1] != tasks[0]:
            raise InputError(f"the models must have one task, but theirs are {tasks[0]} and {tasks[-1]}")
        scores.append(pipe.scores_by_row(rows, **options))
    return with_differences(scores)


def with_differences(scores: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From each model's `scores_by_row`."""
    by_row = [each.pop(BY_ROW, None) for each in scores]
    for own, rows in zip(scores[1:], by_row[1:], strict=True):
        if by_row[0] and rows:
            own["difference"] = paired_difference(by_row[0], rows)
    return scores


def in_words(difference: dict[str, Any]) -> str:
    low, high = difference["interval"]
    verdict = "better" if low > 0 else "worse" if high < 0 else "within chance"
    return (
        f"{difference['metric']} {difference['points']:+.2f} (paired 95% interval: {low:+.2f} to "
        f"{high:+.2f}, on {difference['rows']:,} rows): {verdict}"
    )
