"""Scores of the answers that a model writes, as text and, where JSON is expected, field by field."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbaformer.text.json_style import parsed
from numbaformer.training.paired import BY_ROW, ByRow

_WORST = 10  # answers that are shown


class Answer(NamedTuple):
    line: int
    prompt: str  # the message before it
    expected: str
    written: str


class _Field(NamedTuple):
    path: tuple[str, ...]  # of keys. A list adds nothing to it, so its order does not count
    value: Any
    is_boolean: bool  # since True == 1 in Python


class _Fields(NamedTuple):
    """Those of one answer that should be JSON."""

    expected: Counter[_Field]
    written: Counter[_Field]
    is_valid: bool

    @property
    def matched(self) -> int:
        """On both sides together, as `total` is."""
        return 2 * (self.expected & self.written).total()

    @property
    def total(self) -> int:
        return self.expected.total() + self.written.total()

    def wrong(self) -> list[str]:
        unmatched = (self.expected - self.written) + (self.written - self.expected)
        return list(dict.fromkeys(".".join(each.path) for each in unmatched))


def score_answers(answers: Sequence[Answer]) -> dict[str, Any]:
    """`valid_json` and `field_f1` are over the answers whose reference is a JSON object or array."""
    from sacrebleu.metrics import CHRF

    chrf, fields = CHRF(), list(map(_compared, answers))
    are_exact = np.array(list(map(_is_exact, answers, fields)))
    written, expected = [each.written for each in answers], [each.expected for each in answers]
    scores: dict[str, Any] = {
        "exact_match": 100 * float(are_exact.mean()),
        "chrf": float(chrf.corpus_score(written, [expected]).score),
        BY_ROW: ByRow.mean("exact_match", are_exact),
    }
    if of_json := [each for each in fields if each]:
        matched, totals = np.array([(each.matched, each.total) for each in of_json]).T
        scores["valid_json"] = 100 * float(np.mean([each.is_valid for each in of_json]))
        # Where no answer has a field, on either side, those that are JSON are right.
        scores["field_f1"] = (
            100 * float(matched.sum() / totals.sum()) if totals.any() else scores["valid_json"]
        )
        scores[BY_ROW] = ByRow.ratio("field_f1", matched, totals)

    def quality(row: int) -> float:
        if own := fields[row]:
            return 100 * own.matched / max(1, own.total)
        return float(chrf.sentence_score(written[row], [expected[row]]).score)

    scores["worst_answers"] = []
    for row in sorted(np.flatnonzero(~are_exact).tolist(), key=quality)[:_WORST]:
        shown = answers[row]._asdict()
        if (own := fields[row]) and own.is_valid:
            shown["wrong_fields"] = own.wrong()
        scores["worst_answers"].append(shown)
    return scores


def _is_exact(answer: Answer, fields: _Fields | None) -> bool:
    """JSON may differ in its spacing and in the order of its keys."""
    if fields is None:
        return answer.written.strip() == answer.expected.strip()
    return parsed(answer.written) == parsed(answer.expected) and fields.expected == fields.written


def _compared(answer: Answer) -> _Fields | None:
    if (expected := parsed(answer.expected)) is None:
        return None
    written = parsed(answer.written)
    return _Fields(Counter(_fields(expected, ())), Counter(_fields(written, ())), written is not None)


def _fields(value: Any, path: tuple[str, ...]) -> Iterator[_Field]:
    """Each string, number and boolean. A null is no field, as if its key were left out."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _fields(part, (*path, key))
    elif isinstance(value, list):
        for part in value:
            yield from _fields(part, path)
    elif value is not None:
        yield _Field(path, value, isinstance(value, bool))
