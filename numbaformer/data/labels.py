"""Which cells are the same label, which are no label, and which are not classes at all."""

import ast
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from numbaformer.data.names import LANGUAGES, SCORE, matches
from numbaformer.data.numbers import PLAIN
from numbaformer.errors import InputError

MOST_LABELS = 10_000

# What data sets, pandas and spreadsheets write for no value. The doubtful ones are also names of classes.
_GAP = re.compile(r"[-–—?]+|NaN|nan|<NA>|\\N|#N/A|#[A-Z/0]+[!?]")
_DOUBTFUL_GAP = re.compile(r"N/?A|n/a|null|NULL")
_PRINTED = re.compile(r"\[\d+( +\d+)+\]")  # whole numbers, as NumPy prints them
_LONGEST_SCALE = 11  # whole numbers, as from 0 to 10, that may be classes whatever their column is called
_RARE = 0.05  # of the rows
_KEEP_THEM = "--exact-labels takes each label just as it is spelled"


class Labels:
    """A model's labels, and the spellings by which data may refer to them."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._exact = list(names), {name: i for i, name in enumerate(names)}
        self._by_key = _grouped(names)

    def index(self, spelling: str) -> int | None:
        if spelling not in self._exact and len(alike := self._by_key.get(label_key(spelling), [])) == 1:
            spelling = alike[0]
        return self._exact.get(spelling)

    def in_order_of(self, earlier: Sequence[str]) -> list[str]:
        """If a base model has the same labels they keep its order, so that its head goes on learning."""
        indices = list(map(self.index, earlier))
        is_same = len(indices) == len(self.names) and set(indices) == set(range(len(self.names)))
        return [self.names[i or 0] for i in indices] if is_same else self.names

    def check_resumable(self, counts: Mapping[str, int]) -> None:
        """The ids of a run would not show that a label has been renamed."""
        values = set(map(_value, counts))
        if gone := [name for name in self.names if _value(name) not in values]:
            raise InputError(
                f"the run was started with the label {gone[0]!r}, so it cannot resume without it"
            )


def as_list(cell: object) -> list[Any] | None:
    """The list that a cell is, or that it spells in JSON or as Python or NumPy prints it."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(",".join(cell.split()) if _PRINTED.fullmatch(cell) else cell))
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            quoted = re.findall(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", cell)
            return list(ast.literal_eval(f"[{','.join(quoted)}]" if re.match(r"\[\s*['\"]", cell) else cell))
    return None


@lru_cache(maxsize=MOST_LABELS)
def one_label(cell: str) -> str | None:
    """A list of one is that label, and an empty list is none. Several give None."""
    labels = as_list(cell)
    if labels is None:
        return cell
    return None if len(labels) > 1 else "".join(map(str, labels)).strip()


def labels_in(cell: str, separator: str | None) -> list[Any]:
    """The items of a list, or else the parts between separators."""
    parts = as_list(cell)
    if parts is None:
        parts = cell.split(separator.strip() or None) if separator else [cell]
    stripped = (part.strip() if isinstance(part, str) else part for part in parts)
    return [part for part in stripped if part != ""]


def label_key(label: str) -> str:
    """Equal for spellings that differ only in letter case, spaces or a final full stop, and for 1 and 1.0."""
    return _value(re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", label).strip().casefold()))


def typed_label(label: str, kind: str) -> Any:
    """The `int`, `float` or `bool` that a label spells. Any other label stays text."""
    with suppress(ValueError, KeyError):
        if kind == "bool":
            return {"true": True, "false": False}[label.lower()]
        return int(label) if kind == "int" else float(label)
    return label


def is_whole(key: str) -> bool:
    return re.fullmatch(r"-?\d{1,18}", key) is not None


def is_gap(spelling: str) -> bool:
    return bool(_GAP.fullmatch(spelling) or _DOUBTFUL_GAP.fullmatch(spelling))


def choose_labels(counts: Mapping[str, int], exact: bool | None, merges: list[str]) -> list[str]:
    """Each label in its commonest spelling: whole numbers in order, and then words. Notes the `merges`.

    With `exact` None, a rare spelling joins a common one, and two common ones are a question for the user.
    """
    names = []
    for spellings in [[each] for each in counts] if exact else _grouped(counts).values():
        name, *others = sorted(spellings, key=lambda spelling: -counts[spelling])
        names.append(name)
        for other in others:
            is_stray = 2 * counts[other] <= counts[name] and _is_rare(counts[other], counts[name])
            both = f"{name!r} ({counts[name]:,} times) and {other!r} ({counts[other]:,})"
            if exact is None and not is_stray and _value(other) != _value(name):
                raise InputError(
                    f"the labels {both} may be one label or two: --no-exact-labels merges them, and "
                    "--exact-labels keeps them apart"
                )
            merges.append(f"Merged the labels {both}; --exact-labels keeps them apart.")

    def order(name: str) -> tuple[bool, int, str, str]:
        key = label_key(name)
        return not is_whole(key), int(key) if is_whole(key) else 0, key, name

    return sorted(names, key=order)


def find_gaps(counts: Mapping[str, int], exact: bool | None) -> set[str]:
    """The spellings that stand for a missing label."""
    gaps, rows = set(filter(is_gap, counts)), sum(counts.values())
    others = counts.keys() - gaps
    if exact:
        return set()
    if len(others) < 2 or not all(any(map(str.isalnum, label)) for label in others):  # such as + and -
        gaps = {gap for gap in gaps if _GAP.fullmatch(gap) and gap.strip("-–—?")}
    if all(re.fullmatch("[a-z]{2,3}([-_].*)?", label) for label in others) and others & LANGUAGES:
        gaps.discard("nan")  # the language code of Southern Min
    if {"-1", "0", "1", "2"} <= others and others - {"-1"} == set(map(str, range(len(others) - 1))):
        gaps |= {"-1"} if counts["-1"] < _RARE * rows else set()  # as Hugging Face's datasets mark none
    for gap in sorted(filter(_DOUBTFUL_GAP.fullmatch, gaps)):
        if exact is None and not _is_rare(counts[gap], rows):
            raise InputError(
                f"{counts[gap]:,} rows have the label {gap!r}, which may mean that they have none: "
                "--no-exact-labels leaves them out, and --exact-labels makes it a class"
            )
    return gaps


def check_classes(counts: Mapping[str, int], column: str, exact: bool | None) -> None:
    """Refuse what a classifier would learn without complaint, and to no purpose."""
    keys, rows = Counter[str](), sum(counts.values())
    for spelling, count in counts.items():
        keys[label_key(spelling)] += count
    examples = ", ".join(map(repr, list(counts)[:3]))
    if not exact and len(keys) > 2 and all(map(PLAIN.fullmatch, keys)):
        is_scale = len(keys) > _LONGEST_SCALE and matches(SCORE, column)
        if is_scale or not all(map(is_whole, keys)):
            raise InputError(
                f"the labels are {len(keys):,} different numbers, such as {examples:.80}. Predicting a "
                f"number is the task score: use train score. If they are classes, {_KEEP_THEM}"
            )
    singles = sum(count == 1 for count in keys.values())
    if len(keys) > MOST_LABELS or (rows >= 20 and singles > 0.9 * rows):
        raise InputError(
            f"{rows:,} rows have {len(keys):,} different labels, such as {examples:.80}. They must recur, "
            f"and be at most {MOST_LABELS:,}: check --columns, whose last is the label's"
        )
    if not exact and (joined := _joined(keys)):
        spelling = next(each for each in counts if label_key(each) == joined)
        separator = (re.findall("[,;|、+#]", spelling) or [" "])[0]
        raise InputError(
            f"the label {spelling!r:.80} joins other labels. For multi-label classification, give "
            f'--label-separator "{separator}". If it is one class, {_KEEP_THEM}'
        )


def _joined(keys: Mapping[str, int]) -> str | None:
    """A label whose parts are labels too: by themselves, or in other company."""
    for separator in (r"\s*[,;|、+#]\s*", " "):
        parts = {key: set(re.split(separator, key)) - {""} for key in keys}
        uses = Counter(part for own in parts.values() if len(own) == 1 or separator != " " for part in own)
        for key, own in parts.items():
            if len(own) > 1 and all(uses[part] > (separator != " ") for part in own):
                return key
    return None


def _is_rare(count: int, among: int) -> bool:
    return count <= max(2, _RARE * among)


def _grouped(spellings: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for spelling in spellings:
        groups[label_key(spelling)].append(spelling)
    return groups


def _value(label: str) -> str:
    """Equal for what programs, not people, spell in several ways."""
    text = " ".join(label.split())
    is_number = re.fullmatch(r"-?\d{1,15}(\.\d+)?([eE]\+0\d)?", text)
    if is_number and not text.isdecimal() and float(text).is_integer():
        return str(int(float(text)))
    return text.lower() if text.lower() in ("true", "false") else text
