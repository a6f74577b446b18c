"""The report that `evaluate` prints. Labels and texts are users' own, so nothing here reads markup."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

_WIDEST_MATRIX = 30  # labels; --json gives any
_LONGEST_CELL, _LONGEST_ANSWER = 100, 400
_LISTS = {
    "confusions": "The commonest confusions. Add rows that tell these apart, or merge the labels.",
    "mistakes": "The worst mistakes. Look for wrong labels among them.",
    "coverage": "Accuracy against coverage, if the rows below some confidence are left to a person.",
    "reliability": "Calibration: the accuracy at each level of confidence.",
}


def print_scores(scores: dict[str, Any]) -> None:
    numbers = {name: value for name, value in scores.items() if not isinstance(value, dict | list)}
    width = max([10, *map(len, numbers)])
    for name, value in numbers.items():
        interval = scores.get(f"{name}_interval")
        reach = "  (95% interval: {:.1f} to {:.1f})".format(*interval) if interval else ""
        print(f"{name:<{width}} {_shown(value, 4 if name in ('loss', 'rmse') else 2)}{reach}")
    for name, value in scores.items():
        if isinstance(value, dict) and (name != "confusion" or len(value) <= _WIDEST_MATRIX):
            columns = list(dict.fromkeys(key for row in value.values() for key in row))
            corner = "true \\ predicted" if name == "confusion" else "label"
            print()
            _print_table(
                [corner, *columns], [[k, *(row.get(c, 0) for c in columns)] for k, row in value.items()]
            )
    for name, title in _LISTS.items():
        if rows := scores.get(name):
            print(f"\n{title}")
            _print_table(list(rows[0]), [list(row.values()) for row in rows])
    if answers := scores.get("worst_answers"):
        _print_answers(answers)


def _print_answers(answers: Sequence[dict[str, Any]]) -> None:
    """They are too long for a table's row, so each text has a line."""
    print("\nThe worst answers. Look for wrong references among them.")
    for answer in answers:
        print(f"\nLine {answer['line']}")
        for name, value in answer.items():
            if name != "line":
                print(f"  {name:<12} {_shown(value, longest=_LONGEST_ANSWER)}")


def print_side_by_side(scores: dict[str, dict[str, Any]]) -> None:
    """A row for each model, and a column for each number that all of them have."""
    first = next(iter(scores.values()))
    names = [name for name in first if all(isinstance(own.get(name), float) for own in scores.values())]
    _print_table(["model", *names], [[model, *map(own.get, names)] for model, own in scores.items()])


def _print_table(header: list[str], rows: Sequence[list[Any]]) -> None:
    """Numbers stand to the right, and text to the left."""
    from rich.cells import cell_len

    lines = [list(map(_shown, line)) for line in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    are_numbers = [isinstance(cell, int | float) for cell in (rows[0] if rows else header)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = zip(line, gaps, are_numbers, strict=True)
        print("  ".join(gap + cell if is_number else cell + gap for cell, gap, is_number in cells).rstrip())


def _shown(value: object, digits: int = 2, longest: int = _LONGEST_CELL) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}f}" if not 0 < abs(value) < 0.1 ** (digits - 1) else f"{value:.2g}"
    text = ", ".join(value) if isinstance(value, list) else str(value)
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: longest + 1])
    return text if len(text) <= longest else text[: longest - 1] + "…"


def print_both(data: Path, before: dict[str, Any], first: str, after: dict[str, Any], second: str) -> None:
    """Two models' scores on the same data."""
    for name, value in before.items():
        if isinstance(value, float):
            print(f"{name} on {data.name}: {value:.3f} {first}, {after[name]:.3f} {second}")
